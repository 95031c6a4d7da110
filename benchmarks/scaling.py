"""Each function that simulates, with each form of simulator, and with ten times the problem.

The model is a vector of normal means, with data of several rows whose column means are the
statistics. Cells hold CPU seconds and the growth of peak memory, with default settings. A cold call
runs in a new process whose numba and PyTensor caches are empty.
"""

import argparse
import logging
import multiprocessing
import os
import resource
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numba
import numpy as np
import pymc as pm

import pymc_moments as pmm


def plain(rng, theta, rows, columns):
    noise = rng.standard_normal((rows, columns))
    noise[:, : len(theta)] += theta
    return noise


@pmm.batched
def batched(rng, theta, rows, columns):
    noise = rng.standard_normal((len(theta), rows[0], columns[0]))
    noise[:, :, : theta.shape[1]] += theta[:, None]
    return noise


def means(data):
    return data.sum(axis=0) / len(data)


FORMS = {
    "batched": (batched, pmm.batched(lambda data: np.einsum("nrc->nc", data) / data.shape[1])),
    "numba": (numba.njit(plain), numba.njit(means)),
    "plain": (plain, means),
}
SEED = {"random_seed": 1}
QUIET = {"progressbar": False, **SEED}
CHAINS = {"chains": 2, "cores": 1, "compute_convergence_checks": False, **QUIET}


def table(effort):
    return pmm.reference_table(100_000 * effort, **QUIET)


def population(effort):
    return table(effort).sample(1000 * effort, **SEED)


def log_likelihood(effort):
    point = {"theta": np.ones(pm.modelcontext(None).initial_point()["theta"].shape)}
    return pmm.log_likelihood(point, n_repeats=100 * effort, **SEED)


def compare(effort):
    models = dict.fromkeys("ab", pm.modelcontext(None))
    return pmm.compare_abc(models, draws=2000 * effort, **QUIET)


# The likelihood, the call, and what makes the call's argument if that is not the effort itself.
METHODS = {
    "pm.sample, ABC": (pmm.ABC, lambda k: pm.sample(1000 * k, **CHAINS)),
    "pm.sample, synthetic": (pmm.SyntheticLikelihood, lambda k: pm.sample(1000 * k, **CHAINS)),
    "pm.sample_prior_predictive": (pmm.ABC, lambda k: pm.sample_prior_predictive(500 * k, **SEED)),
    "log_likelihood": (pmm.SyntheticLikelihood, log_likelihood),
    "sample_abc": (pmm.ABC, lambda k: pmm.sample_abc(1000 * k, **QUIET)),
    "sample_abc, rejection": (
        pmm.ABC,
        lambda k: pmm.sample_abc(1000 * k, method="rejection", **QUIET),
    ),
    "compare_abc": (pmm.ABC, compare),
    "reference_table": (pmm.ABC, table),
    "ReferenceTable.sample": (pmm.ABC, lambda made: made.sample(adjust="linear", **SEED), table),
    "smm": (pmm.ABC, lambda k: pmm.smm(**QUIET)),
    "sample_emulated": (
        pmm.SyntheticLikelihood,
        lambda k: pmm.sample_emulated(n_simulations=10_000 * k, **QUIET),
    ),
    "select_statistics": (
        pmm.ABC,
        lambda k: pmm.select_statistics(n_simulations=20_000 * k, **QUIET),
    ),
    "learn_summary": (pmm.ABC, lambda k: pmm.learn_summary(n_simulations=50_000 * k, **QUIET)),
    "diagnose": (pmm.ABC, lambda fit: pmm.diagnose(fit, **SEED), population),
    "checks.calibration": (pmm.ABC, lambda made: pmm.checks.calibration(made, **SEED), table),
}
# Ten times the parameters need ten times the statistics too.
CASES = {
    "batched": {},
    "numba": {"form": "numba"},
    "plain": {"form": "plain"},
    "statistics × 10": {"columns": 10},
    "and parameters × 10": {"columns": 10, "parameters": 10},
    "rows × 10": {"rows": 100},
    "draws or simulations × 10": {"effort": 10},
}


def usage():
    return np.array(
        [time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]
    )


def measure(name, form="batched", parameters=1, columns=1, rows=10, effort=1):
    """Return the CPU seconds of one call, and the MB by which it raised the peak memory."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", pmm.MomentsWarning)
    (kind, call, *preparation), (simulator, summary) = METHODS[name], FORMS[form]
    data = plain(np.random.default_rng(0), np.ones(parameters), rows, columns)
    with pm.Model():
        theta = pm.Normal("theta", 0, 3, shape=parameters)
        kind("y", simulator, theta, rows, columns, summary=summary, observed=data)
        argument = preparation[0](effort) if preparation else effort
        before = usage()
        call(argument)
    return usage() - before


def in_child(start_method, name, **case):
    """Measure in a process of its own, since peak memory never falls."""
    with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as pool:
        return pool.submit(measure, name, **case).result()


def cold(name):
    with tempfile.TemporaryDirectory() as folder:
        caches = {"NUMBA_CACHE_DIR": folder, "PYTENSOR_FLAGS": f"base_compiledir={folder}"}
        with mock.patch.dict(os.environ, caches):
            return in_child("spawn", name)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the rows that contain one of these")
    words = parser.parse_args().words or [""]
    measure("reference_table")
    print(f"Compiling the numba simulator takes {measure('reference_table', 'numba')[0]:.1f} s.\n")
    print(f"| CPU s (MB) | cold | {' | '.join(CASES)} |\n|{'---|' * (len(CASES) + 2)}")
    for name in (name for name in METHODS if any(word in name for word in words)):
        measure(name)
        cells = ("{:.1f} ({:.0f})".format(*in_child("fork", name, **c)) for c in CASES.values())
        print(f"| `{name}` | {cold(name):.1f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
