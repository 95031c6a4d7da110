"""Each simulator method with each form of simulator, and with ten times the problem.

The model is a vector of normal means, with data of several rows whose column means are the
statistics. Times are CPU seconds with default settings. A method's first call is the cold one.
"""

import argparse
import logging
import time
import warnings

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
QUIET = {"random_seed": 1, "progressbar": False}
CHAINS = {"chains": 2, "cores": 1, "compute_convergence_checks": False, **QUIET}
METHODS = {
    "pm.sample, ABC": (pmm.ABC, lambda draws: pm.sample(draws, **CHAINS)),
    "pm.sample, synthetic": (pmm.SyntheticLikelihood, lambda draws: pm.sample(draws, **CHAINS)),
    "sample_abc": (pmm.ABC, lambda draws: pmm.sample_abc(draws, **QUIET)),
    "reference_table": (pmm.ABC, lambda draws: pmm.reference_table(100 * draws, **QUIET)),
    "smm": (pmm.ABC, lambda draws: pmm.smm(random_seed=1)),
}
# Ten times the parameters need ten times the statistics too.
CASES = {
    "cold": {},
    "batched": {},
    "numba": {"form": "numba"},
    "plain": {"form": "plain"},
    "statistics × 10": {"columns": 10},
    "and parameters × 10": {"columns": 10, "parameters": 10},
    "rows × 10": {"rows": 100},
    "draws × 10": {"draws": 10_000},
}


def seconds(kind, fit, form="batched", parameters=1, columns=1, rows=10, draws=1000):
    simulator, summary = FORMS[form]
    data = plain(np.random.default_rng(0), np.ones(parameters), rows, columns)
    start = time.process_time()
    with pm.Model():
        theta = pm.Normal("theta", 0, 3, shape=parameters)
        kind("y", simulator, theta, rows, columns, summary=summary, observed=data)
        fit(draws)
    return time.process_time() - start


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", pmm.MomentsWarning)
    print(f"| CPU s | {' | '.join(CASES)} |\n|{'---|' * (len(CASES) + 1)}")
    for name, method in METHODS.items():
        cells = (f"{seconds(*method, **case):.1f}" for case in CASES.values())
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
