"""Learned and selected summaries of an MA(2) series, judged against its exact posterior.

Every summary runs rejection ABC on the same simulations, none of which it was trained on, for
several observed series. Errors are averaged over those series and the two parameters.
"""

import argparse
import time

import numpy as np
from scipy import linalg

import pymc_moments as pmm
from benchmarks.models import MA2, lagged_products

N_SERIES, N_KEPT = 10, 200
CANDIDATES = pmm.summaries.autocovariances(15) + pmm.summaries.quantiles(np.linspace(0, 1, 15))


def exact_posteriors(series, size=70):
    """Return the (series, parameters) means and standard deviations, from a grid."""
    cells = (np.arange(size) + 0.5) / size
    axes = [low + (high - low) * cells for low, high in MA2.bounds.values()]
    grid = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
    log_density = []
    for a, b in grid:
        bands = np.outer([1 + a**2 + b**2, a + a * b, b], np.ones(series.shape[1]))
        factor = linalg.cholesky_banded(bands, lower=True)
        squares = (series.T * linalg.cho_solve_banded((factor, True), series.T)).sum(axis=0)
        log_density.append(-squares / 2 - np.log(factor[0]).sum())
    weights = np.exp(log_density - np.max(log_density, axis=0)).T
    weights /= weights.sum(axis=1, keepdims=True)
    mean = weights @ grid
    return mean, np.sqrt(weights @ grid**2 - mean**2)


def errors(summary, reference, series, exact):
    """Return the error of the means, in exact standard deviations, and the ratio of the sds."""
    statistics = summary(reference.statistics.to_numpy())
    table = pmm.ReferenceTable(reference.parameters, statistics)
    draws = []
    for observed in summary(series):
        fit = table.sample(N_KEPT, observed=observed, keep=N_KEPT / len(table), random_seed=1)
        draws.append(fit.posterior.to_dataset().to_dataarray().values[:, 0])
    mean, sd = exact
    error = np.sqrt(np.mean(((np.mean(draws, axis=2) - mean) / sd) ** 2))
    return error, np.exp(np.mean(np.log(np.std(draws, axis=2) / sd)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use 4 series and a smaller table")
    quick = parser.parse_args().quick
    options = {"random_seed": 1, "progressbar": False}
    raw, candidates = (MA2.using(MA2.simulator, s).model() for s in (None, CANDIDATES))
    truth = np.tile(MA2.truth, (4 if quick else N_SERIES, 1))
    series = MA2.simulator(np.random.default_rng(0), *truth.T)
    exact = exact_posteriors(series)
    rows = 50_000 if quick else 200_000
    reference = pmm.reference_table(rows, model=raw, random_seed=2, progressbar=False)
    makers = {
        "the raw series": lambda: np.asarray,
        "network on the raw series": lambda: pmm.learn_summary(model=raw, **options),
        "31 candidates": lambda: CANDIDATES,
        "selected from them": lambda: pmm.select_statistics(model=candidates, **options).summary,
        "linear on them": lambda: pmm.learn_summary(method="linear", model=candidates, **options),
        "network on them": lambda: pmm.learn_summary(model=candidates, **options),
        "3 autocovariances, from theory": lambda: lagged_products,
    }
    print("| summary | statistics | error of the mean, in sd | sd / exact sd | CPU s to make |")
    print("|---|---|---|---|---|")
    for name, make in makers.items():
        start = time.process_time()
        summary = make()
        seconds = time.process_time() - start
        error, ratio = errors(summary, reference, series, exact)
        size = summary(series).shape[1]
        print(f"| {name} | {size} | {error:.2f} | {ratio:.2f} | {seconds:.1f} |", flush=True)
    print("\nTarget: learned summaries beat the raw series in both errors.")


if __name__ == "__main__":
    main()
