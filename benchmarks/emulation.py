"""Accuracy of `pmm.sample_emulated` with its defaults and 10,000 simulations.

By default this runs the seven sbibm tasks. ``wood`` compares with plain synthetic likelihood: the
stored reference for the Ricker model, and a `SyntheticMetropolis` chain for the blowflies, which
takes long unless ``--chain`` names a saved one. ``calibration`` is simulation-based calibration.
"""

import argparse
import json
import time

import arviz as az
import numpy as np
import pymc as pm
import xarray as xr
from scipy import stats
from threadpoolctl import threadpool_limits

import pymc_moments as pmm
from benchmarks import references, sbibm_tasks
from benchmarks.models import RICKER
from examples import blowfly

BUDGET = 10_000
CALIBRATION_BUDGET = 600


def sbibm(options):
    print(
        "| task | C2ST | best published: mean (target) | this observation | CPU s (target < 60) |"
    )
    print("|---|---|---|---|---|")
    for task in options.tasks:
        model = sbibm_tasks.build_model(task, options.observation)
        start = time.process_time()
        idata = pmm.sample_emulated(
            2000, n_simulations=BUDGET, model=model, random_seed=options.seed, progressbar=False
        )
        seconds = time.process_time() - start
        score = sbibm_tasks.score(task, idata, options.observation)
        mean, single = (
            sbibm_tasks.published(task, "best", BUDGET, one) for one in (None, options.observation)
        )
        print(f"| {task} | {score:.3f} | {mean:.3f} | {single:.3f} | {seconds:.0f} |", flush=True)


def wood(options):
    print("| model | parameter | reference | its ESS | emulated | gap in sd | ratio of sds |")
    print("|---|---|---|---|---|---|---|")
    costs = {name: CASES[name](options) for name in options.models}
    for name, cost in costs.items():
        print(f"\nThe {name} reference took {cost / BUDGET:.0f}× the simulations (target ≥ 100).")


def ricker(options):
    """Compare with the stored synthetic-likelihood posterior, and return its simulations."""
    means, covariance = references.reference(RICKER)
    size = json.loads(references.PATH.read_text())[RICKER.name]["ess"]
    rows = zip(RICKER.bounds, means, np.sqrt(np.diag(covariance)), strict=True)
    compare("ricker", RICKER.model(), [(*row, size) for row in rows], options.seed)
    # Each effective draw took at least one estimate, of 1,000 simulations.
    return 1000 * size


def blowflies(options):
    """Compare with a `SyntheticMetropolis` chain, and return its simulations after tuning."""
    if options.chain:
        chain = xr.load_datatree(options.chain)
    else:
        model = blowfly.build_model()
        chain = pm.sample(chains=2, cores=1, quiet=True, model=model, random_seed=options.seed)
    sizes = az.ess(chain)
    rows = [
        (name, float(draws.mean()), float(draws.std()), float(sizes[name]))
        for name, draws in chain.posterior.items()
    ]
    model = blowfly.build_model(chain.observed_data["adults"].to_series())
    compare("blowfly", model, rows, options.seed)
    return sum(int(v.sum()) for k, v in chain.sample_stats.items() if k.endswith("n_simulations"))


def compare(case, model, rows, seed):
    """Print the emulated posterior beside rows of name, mean, standard deviation and ESS."""
    idata = pmm.sample_emulated(
        4000, n_simulations=BUDGET, model=model, random_seed=seed, progressbar=False
    )
    for name, mean, sd, size in rows:
        draws = idata.posterior[name].to_numpy()
        print(
            f"| {case} | {name} | {mean:.3g} ± {sd:.2g} | {size:.0f} "
            f"| {draws.mean():.3g} ± {draws.std():.2g} | {(draws.mean() - mean) / sd:+.2f} "
            f"| {draws.std() / sd:.2f} |",
            flush=True,
        )


CASES = {"ricker": ricker, "blowfly": blowflies}


@pmm.batched
def clumped_counts(rng, mean, shape):
    """Count parasites on 30 hosts, which gives skewed statistics with many ties."""
    return rng.negative_binomial(shape[:, None], (shape / (shape + mean))[:, None], (len(mean), 30))


@pmm.batched
def count_statistics(counts):
    return np.column_stack([counts.mean(axis=1), counts.var(axis=1), (counts == 0).sum(axis=1)])


def calibration_ranks(n_data_sets, n_simulations, rng):
    """Return the posterior quantile of each true parameter, for data sets drawn from the prior."""
    ranks = []
    for _ in range(n_data_sets):
        truth = {"mean": rng.lognormal(1, 0.7, 1), "shape": rng.lognormal(0, 0.7, 1)}
        data = clumped_counts(rng, *truth.values())[0]
        with pm.Model():
            params = pm.LogNormal("mean", 1, 0.7), pm.LogNormal("shape", 0, 0.7)
            pmm.ABC("counts", clumped_counts, *params, summary=count_statistics, observed=data)
            idata = pmm.sample_emulated(
                n_simulations=n_simulations, random_seed=rng, progressbar=False
            )
        ranks.append([float((idata.posterior[name] < truth[name][0]).mean()) for name in truth])
    return np.array(ranks)


def uniformity(ranks):
    """Return p-values for the ranks, and for their distances from the middle, which test width."""
    return [stats.kstest(values, "uniform").pvalue for values in (ranks, np.abs(2 * ranks - 1))]


def calibration(options):
    rng = np.random.default_rng(options.seed)
    ranks = calibration_ranks(options.data_sets, CALIBRATION_BUDGET, rng)
    print("| parameter | KS p (target > 0.01) | folded KS p | in the 50% interval | in the 90% |")
    print("|---|---|---|---|---|")
    for name, column in zip(("mean", "shape"), ranks.T, strict=True):
        shares = [(np.abs(2 * column - 1) < level).mean() for level in (0.5, 0.9)]
        print(f"| {name} | {' | '.join(f'{x:.2f}' for x in (*uniformity(column), *shares))} |")


def main():
    parts = {"sbibm": sbibm, "wood": wood, "calibration": calibration}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, default="sbibm")
    parser.add_argument("--tasks", nargs="+", choices=sbibm_tasks.TASKS, default=sbibm_tasks.TASKS)
    parser.add_argument("--observation", type=int, choices=(1, 2), default=1)
    parser.add_argument("--models", nargs="+", choices=CASES, default=CASES, help="for wood")
    parser.add_argument("--chain", help="for wood: a netCDF file of the blowfly example's result")
    parser.add_argument("--data-sets", type=int, default=40, help="for calibration")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with threadpool_limits(1):
        parts[options.part](options)


if __name__ == "__main__":
    main()
