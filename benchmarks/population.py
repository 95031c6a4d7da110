"""Accuracy and growth of `pmm.sample_abc`. Its speed beside ELFI is in `benchmarks.abc_mcmc`."""

import argparse
import time
import tracemalloc

import pymc_moments as pmm
from benchmarks import sbibm_tasks
from benchmarks.models import G_AND_K, MA2


def accuracy(tasks, observation, seed):
    print("| task | C2ST, adjusted SMC at 10,000 | published SMC-ABC at 100,000 | weighted ESS |")
    print("|---|---|---|---|")
    for task in tasks:
        idata = pmm.sample_abc(
            2000,
            n_simulations=10_000,
            adjust="linear",
            model=sbibm_tasks.build_model(task, observation),
            random_seed=seed,
            progressbar=False,
        )
        score = sbibm_tasks.score(task, idata, observation)
        target = sbibm_tasks.published(task, "SMC-ABC", 100_000)
        size = idata.attrs["weighted_ess"]
        print(f"| {task} | {score:.3f} | {target:.3f} | {size:.0f} |", flush=True)


def growth(seed):
    print("\n| call | simulations | CPU s | peak memory, MB |")
    print("|---|---|---|---|")
    calls = [(G_AND_K, {"draws": draws}) for draws in (100, 1000, 10_000, 100_000)]
    calls += [(MA2, {"method": "rejection", "n_simulations": n}) for n in (10**6, 10**7)]
    calls += [(G_AND_K, {"n_simulations": 10**7})]
    for case, options in calls:
        model = case.model()
        start = time.process_time()
        idata = pmm.sample_abc(model=model, random_seed=seed, progressbar=False, **options)
        seconds = time.process_time() - start
        # Tracing slows a run down, so memory gets one of its own.
        tracemalloc.start()
        pmm.sample_abc(model=model, random_seed=seed, progressbar=False, **options)
        peak = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        call = ", ".join(f"{name}={value!r}" for name, value in options.items())
        spent = idata.attrs["n_simulations"]
        print(f"| {case.name}, {call} | {spent:,} | {seconds:.1f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="task names, or 'growth'; by default all")
    parser.add_argument("--observation", type=int, default=1, choices=(1, 2))
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    parts = arguments.parts or [*sbibm_tasks.TASKS, "growth"]
    if tasks := [part for part in parts if part != "growth"]:
        accuracy(tasks, arguments.observation, arguments.seed)
    if "growth" in parts:
        growth(arguments.seed)
