"""Shrinkage against the plain synthetic likelihood, on a moving average with 50 statistics.

Run ``python -m benchmarks.shrinkage``, with ``--quick`` for one seed. Both estimators have their
defaults, and every simulation counts, the pilot run's too. Errors are against the exact posterior.
The second series is that of An, South and Drovandi's R package BSL, and is left out if absent.
"""

import argparse
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from threadpoolctl import threadpool_limits

import pymc_moments as pmm
from benchmarks.contest import SEEDS, Draws, columns, timed
from benchmarks.models import MA2_SERIES
from benchmarks.references import exact_moving_average_likelihood

PUBLISHED = Path(__file__).parents[2] / "shared" / "data" / "ma2" / "ma2.csv"
TARGET = 3


def invertible(theta1, theta2):
    return abs(theta1) < 1 + theta2


def exact_moments(case):
    """Return the posterior's means and standard deviations, from a grid."""
    axes = [np.arange(lower + 0.02, upper, 0.04) for lower, upper in case.bounds.values()]
    points = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
    points = points[invertible(*points.T)]
    weights = exact_moving_average_likelihood(case, None, points)
    mean = np.average(points, axis=0, weights=weights)
    return mean, np.sqrt(np.average((points - mean) ** 2, axis=0, weights=weights))


def fit(case, estimator, seed):
    with pm.Model():
        params = case.priors()
        pm.Potential("invertible", pm.math.switch(invertible(*params), 0, -np.inf))
        pmm.SyntheticLikelihood(
            "y", case.simulator, *params, observed=case.observed, estimator=estimator
        )
        step = pmm.SyntheticMetropolis(pilot_seed=seed)
        idata = pm.sample(step=step, chains=2, cores=1, random_seed=seed, quiet=True)
    return idata, step.n_pilot_simulations


def measure(case, estimator, seed, mean, sd):
    seconds, (idata, pilot) = timed(fit, case, estimator, seed)
    draws, last = Draws.of_chains(columns(idata.posterior, case)), idata.sample_stats.isel(draw=-1)
    total = pilot + int((last["total_simulations"] - pilot).sum())
    return {
        "n_sim": int(last["synthetic_n_sim"][0]),
        "penalty": float(last["synthetic_penalty"][0]) if estimator == "shrinkage" else 0.0,
        "pilot": pilot / total,
        "cost": total / draws.ess,
        "rate": draws.ess / seconds,
        "mean": np.abs((draws.values.mean(axis=0) - mean) / sd).max(),
        "sd": np.abs(draws.values.std(axis=0) / sd - 1).max(),
    }


def cases():
    case = replace(MA2_SERIES, bounds={"theta1": (-2, 2), "theta2": (-1, 1)})
    yield "simulated", case
    if PUBLISHED.exists():
        yield "BSL", replace(case, observed=pd.read_csv(PUBLISHED).iloc[:, -1].to_numpy())


def main(seeds):
    print(
        "| series | estimator | n_sim | penalty | pilot's share | simulations per ESS "
        "| saving (target) | ESS/s | error of mean, in sd | error of sd |"
    )
    print("|---" * 10 + "|")
    for name, case in cases():
        exact, costs = exact_moments(case), []
        # The plain estimator's target hardly depends on the seed, and it is slow.
        for estimator, chosen in [("gaussian", seeds[:1]), ("shrinkage", seeds)]:
            row = pd.DataFrame(measure(case, estimator, seed, *exact) for seed in chosen).median()
            costs.append(row["cost"])
            saving = f"{costs[0] / costs[1]:.1f}× ({TARGET}×)" if costs[1:] else ""
            print(
                f"| {name} | {estimator} | {row['n_sim']:.0f} | {row['penalty']:.2f} "
                f"| {row['pilot']:.0%} | {row['cost']:,.0f} | {saving} | {row['rate']:,.0f} "
                f"| {row['mean']:.2f} | {row['sd']:.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one seed instead of three")
    logging.disable(logging.WARNING)
    with threadpool_limits(1):
        main(SEEDS[:1] if parser.parse_args().quick else SEEDS)
