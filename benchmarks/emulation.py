"""Accuracy of `pmm.sample_emulated` with its defaults and 10,000 simulations.

By default this runs the seven sbibm tasks. ``wood`` compares with long `SyntheticMetropolis` runs
on the Ricker model and the blowflies, and ``calibration`` is simulation-based calibration.
"""

import argparse
import time

import arviz as az
import numpy as np
import pymc as pm
from scipy import stats
from threadpoolctl import threadpool_limits

import pymc_moments as pmm
from benchmarks import sbibm_tasks
from examples import blowfly, ricker

BUDGET = 10_000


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
    print(
        "| model | parameter | chain | its ESS | emulated | gap in sd | simulations, chain : ours |"
    )
    print("|---|---|---|---|---|---|---|")
    for name, example in {"ricker": ricker, "blowfly": blowfly}.items():
        common = {"random_seed": options.seed, "progressbar": False}
        with example.build_model():
            step = pmm.SyntheticMetropolis()
            chain = pm.sample(step=step, cores=1, chains=2, quiet=True, **common)
            emulated = pmm.sample_emulated(4000, n_simulations=BUDGET, **common)
        # Tuning and the pilot are left out of the chain's cost.
        counts = next(v for key, v in chain.sample_stats.items() if key.endswith("_n_simulations"))
        ratio = float(counts.sum()) / BUDGET
        for variable, exact in chain.posterior.items():
            ours, size = emulated.posterior[variable], float(az.ess(chain)[variable])
            cells = [f"{float(x.mean()):.3g} ± {float(x.std()):.2g}" for x in (exact, ours)]
            gap = float((ours.mean() - exact.mean()) / exact.std())
            print(
                f"| {name} | {variable} | {cells[0]} | {size:.0f} | {cells[1]} | {gap:+.2f} "
                f"| {ratio:.0f} (target ≥ 100) |",
                flush=True,
            )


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
    ranks = calibration_ranks(options.data_sets, 1000, np.random.default_rng(options.seed))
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
    parser.add_argument("--data-sets", type=int, default=100, help="for calibration")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with threadpool_limits(1):
        parts[options.part](options)


if __name__ == "__main__":
    main()
