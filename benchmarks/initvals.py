"""What a start from `smm` saves: tuning in pm.sample, and simulations in importance sampling.

Run ``python -m benchmarks.initvals``, or name some of the parts: ``nuts``, ``steps``,
``importance``. Figures are means over seeds, and times are CPU seconds on one thread.
"""

import logging
import sys
import time
import warnings

import numpy as np
import pymc as pm
from threadpoolctl import threadpool_limits

import pymc_moments as pmm
from benchmarks.models import MA2, RICKER
from examples import influenza

SEEDS = (1, 2, 3)
TUNE = 1000


def decay_model():
    """Build a decay curve whose parameters are far from their wide priors' centres."""
    hours = np.linspace(0, 50, 100)
    level = np.random.default_rng(0).normal(40 + 300 * np.exp(-0.08 * hours), 2)
    with pm.Model() as model:
        floor, height = pm.Normal("floor", 0, 200), pm.Normal("height", 0, 500)
        curve = floor + height * pm.math.exp(-pm.HalfNormal("rate", 1) * hours)
        pm.Normal("level", curve, pm.HalfNormal("noise", 20), observed=level)
    return model


def count_model():
    """Build a Poisson regression with standardised regressors, which NUTS finds easy."""
    rng = np.random.default_rng(0)
    X = np.c_[np.ones(200), rng.normal(size=(200, 3))]
    with pm.Model() as model:
        rate = pm.math.exp((X * pm.Normal("b", 0, 2, shape=4)).sum(axis=1))
        pm.Poisson("y", rate, observed=rng.poisson(np.exp(X @ [1, 0.5, -0.3, 0.2])))
    return model


def estimates(model):
    """Return a fit for each seed, and the CPU time of the last, when all is compiled."""
    fits = []
    for seed in SEEDS:
        start = time.process_time()
        fits.append(pmm.smm(model=model, random_seed=seed, progressbar=False))
    return fits, time.process_time() - start


def tuning(model, seed, initvals, work, tune, **options):
    """Return the work in tuning, and the draws before the chain first reaches the bulk."""
    idata = pm.sample(
        200,
        tune=tune,
        chains=1,
        model=model,
        initvals=initvals,
        random_seed=seed,
        discard_tuned_samples=False,
        progressbar=False,
        compute_convergence_checks=False,
        **options,
    )
    warmup, kept = (
        np.column_stack([idata[group][rv.name][0] for rv in model.free_RVs])
        for group in ("warmup_posterior", "posterior")
    )
    in_bulk = (np.abs(warmup - kept.mean(axis=0)) < 4 * kept.std(axis=0)).all(axis=1)
    return float(idata["warmup_sample_stats"][work].sum()), np.append(in_bulk, True).argmax()


def compare_tuning(models, work, unit, tune, **options):
    print(f"| model | smm, s | {unit} in {tune} tuning draws: default start | from smm | saved |"
          " draws to reach the bulk: default start | from smm |")  # fmt: skip
    print("|---" * 7 + "|")
    for name, model in models.items():
        fits, seconds = estimates(model)
        plain, started = (
            np.mean(
                [
                    tuning(model, seed, start, work, tune, **options)
                    for seed, start in zip(SEEDS, starts, strict=True)
                ],
                axis=0,
            )
            for starts in ([None] * len(SEEDS), [fit.initvals for fit in fits])
        )
        print(
            f"| {name} | {seconds:.1f} | {plain[0]:,.0f} | {started[0]:,.0f} | "
            f"{1 - started[0] / plain[0]:.0%} | {plain[1]:.0f} | {started[1]:.0f} |",
            flush=True,
        )


def nuts():
    models = {"decay curve": decay_model(), "Poisson regression": count_model()}
    compare_tuning(models, "n_steps", "gradients", TUNE, nuts_sampler="pymc")


def steps():
    models = {"influenza, ABC": influenza.build_model(), "Ricker, synthetic": RICKER.model()}
    compare_tuning(models, "n_simulations", "simulations", TUNE // 5)
    print("\nThe pilot run comes on top. It never sees initvals, so it costs the same either way.")


def importance():
    print("| model | simulations for 300 effective draws: prior | smm and proposal | ratio |")
    print("|---" * 4 + "|")
    for name, model in {"influenza": influenza.build_model(), "MA(2)": MA2.model()}.items():
        costs = []
        for seed, fit in zip(SEEDS, estimates(model)[0], strict=True):
            options = {"model": model, "random_seed": seed, "progressbar": False}
            runs = [
                pmm.sample_abc(300, method="importance", proposal=proposal, **options)
                for proposal in (None, fit)
            ]
            costs.append(
                [*(run.attrs["n_simulations"] for run in runs), fit.details["simulations"]]
            )
        prior, proposed, fitting = np.mean(costs, axis=0)
        print(
            f"| {name} | {prior:,.0f} | {fitting:,.0f} + {proposed:,.0f} | "
            f"{prior / (fitting + proposed):.1f}× |",
            flush=True,
        )


def main():
    parts = {part.__name__: part for part in (nuts, steps, importance)}
    logging.getLogger("pymc").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", pmm.MomentsWarning)
    with threadpool_limits(1):
        for name in sys.argv[1:] or parts:
            parts[name]()
            print()


if __name__ == "__main__":
    main()
