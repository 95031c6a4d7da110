"""The optional extra: how it loads, and that it leaves PyMC alone."""

import inspect
import subprocess
import sys

import pytest

import pymc_moments as pmm
from pymc_moments import generative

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


@pytest.mark.parametrize("missing", ["jax", "optax"])
@pytest.mark.parametrize("name", generative.__all__)
def test_a_call_without_the_extra_says_what_to_install(monkeypatch, missing, name):
    monkeypatch.setitem(sys.modules, missing, None)
    function = getattr(generative, name)  # Through pmm, the stand-in would stay cached.
    with pytest.raises(ImportError, match=rf'{name} needs JAX.*pip install "\.\[jax\]"'):
        function([1, 2, 3])


def test_every_name_resolves_and_no_other_does():
    for name in generative.__all__:
        assert inspect.getmodule(getattr(pmm, name)) is not generative
    assert not hasattr(pmm, "synthesise")
    assert not hasattr(generative, "synthesise")
