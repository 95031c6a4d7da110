"""The optional extra: how it loads, and that it leaves PyMC alone."""

import subprocess
import sys

import pytest

import pymc_moments as pmm

SESSION = """
import sys
import warnings
import numpy as np
import pymc as pm
import pymc_moments as pmm

noise = np.random.default_rng(0).normal(size=(40, 50))
pmm.image_statistics(noise)
pmm.sound_statistics(noise.ravel(), 2000)
print("loaded JAX:", "jaxlib" in sys.modules, flush=True)

import jax

def sample():
    idata = pm.sample(50, tune=50, chains=2, cores=2, step=step, model=model, random_seed=1,
                      progressbar=False, compute_convergence_checks=False)
    return idata.posterior["mu"].values

if __name__ == "__main__":
    with pm.Model() as model:
        pm.Normal("mu")
        step = pm.Metropolis()
    with warnings.catch_warnings(record=True, action="always") as caught:
        before, settings = sample(), dict(jax.config.values)
    assert not any("JAX" in str(w.message) for w in caught), "the statistics started JAX"
    assert pmm.synthesize(noise, lambda x: (x**4).mean(), progressbar=False).converged
    assert {name: jax.config.values[name] for name in settings} == settings
    np.testing.assert_array_equal(sample(), before)
"""


@pytest.fixture(scope="module")
def fresh_process():
    command = [sys.executable, "-c", SESSION]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def test_synthesis_leaves_parallel_sampling_unchanged(fresh_process):
    assert fresh_process.returncode == 0, fresh_process.stderr


def test_importing_the_package_does_not_load_jax(fresh_process):
    assert "loaded JAX: False" in fresh_process.stdout


WITHOUT_THE_EXTRA = """
import sys
import numpy as np
import pymc_moments as pmm

def call(*functions):
    for function in functions:
        try:
            function([1, 2, 3])
        except ImportError as error:
            print(error)

sys.modules["jax"] = sys.modules["optax"] = None
pmm.cochleagram(np.arange(1000) % 7, 1000)
call(pmm.fit_generator, pmm.FittedGenerator.load)
call(pmm.synthesize, pmm.synthesize_image, pmm.synthesize_sound)
del sys.modules["jax"]
call(pmm.fit_generator, pmm.synthesize)
"""


def test_a_call_without_the_extra_says_what_to_install():
    run = subprocess.run([sys.executable, "-c", WITHOUT_THE_EXTRA], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count('Install them by running pip install ".[jax]"') == 7


def test_a_misspelt_name_gets_no_stand_in():
    assert not hasattr(pmm, "synthesise")
