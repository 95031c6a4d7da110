"""Speed-up on two cores, efficiency on 4 and 16 workers, and the overheads that end scaling.

Run ``python -m benchmarks.parallel`` on a quiet machine; all times are wall time. Whole calls are
timed, with pilot runs and tuning, after one warm-up call that compiles the model. Efficiency is the
time that the simulations alone take one after another, over the workers times the call's time.
"""

import argparse
import logging
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from functools import partial
from unittest import mock

import numpy as np
import pymc as pm
from distributed import Client, LocalCluster

import pymc_moments as pmm
from pymc_moments.model.problem import Problem
from pymc_moments.simulation.blocks import Block, Job
from pymc_moments.simulation.pools import pool_of
from pymc_moments.simulation.simulation import Simulation

CHAINS = {"cores": 1, "random_seed": 1, "quiet": True, "compute_convergence_checks": False}


def instant(rng, mu):
    return rng.normal(mu, 0.2)


def working(rng, mu):
    """Keep a core busy for 5 ms of its own time."""
    end = time.thread_time() + 0.005
    while time.thread_time() < end:
        sum(range(200))
    return rng.normal(mu, 0.2)


def sleeping(seconds, rng, mu):
    time.sleep(seconds)
    return rng.normal(mu, 0.2)


def toy(simulator, kind=pmm.ABC, observed=1.0, **options):
    with pm.Model() as model:
        kind(
            "y",
            simulator,
            pm.Normal("mu", 0, 3, shape=np.shape(observed)),
            observed=observed,
            **options,
        )
    return model


def smc(simulator, executor, **options):
    """Like the next two, return the draws and the number of simulations."""
    model = toy(simulator, epsilon=0.1)
    idata = pmm.sample_abc(
        executor=executor, model=model, random_seed=1, progressbar=False, **options
    )
    return idata.posterior["mu"].values, idata.attrs["n_simulations"]


def one_chain(step, draws):
    idata = pm.sample(draws, tune=100, chains=1, step=step, model=step.model, **CHAINS)
    return idata.posterior["mu"].values, int(idata.sample_stats["total_simulations"].max())


def abc_metropolis(simulator, executor):
    return one_chain(pmm.ABCMetropolis(executor=executor, model=toy(simulator, epsilon=0.1)), 800)


def synthetic_metropolis(simulator, executor):
    model = toy(simulator, pmm.SyntheticLikelihood, n_sim=20)
    return one_chain(pmm.SyntheticMetropolis(executor=executor, model=model), 100)


def dask_cluster(threads):
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=threads,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )
    with Client(cluster) as client:
        client.run(pmm.batched, print)  # so that the workers have imported the package
    return cluster


def timed(function, *args, **kwargs):
    began = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - began, result


def print_header(*titles):
    print("\n| " + " | ".join(titles) + " |\n|" + "---|" * len(titles))


def two_cores(pool, client):
    print_header("SMC, 4,000 simulations of 5 ms", "seconds", "speed-up", "target", "same draws")
    smc(instant, pool, n_simulations=4000)
    serial, (expected, _) = timed(smc, working, None, n_simulations=4000)
    print(f"| no executor | {serial:.1f} | | | |")
    rows = {
        "ProcessPoolExecutor(2)": pool,
        "Dask, 2 processes": client,
        "executor=2, with starting its processes": 2,
    }
    for name, executor in rows.items():
        seconds, (draws, _) = timed(smc, working, executor, n_simulations=4000)
        target, same = "" if executor == 2 else "1.8×", np.array_equal(draws, expected)
        print(f"| {name} | {seconds:.1f} | {serial / seconds:.2f}× | {target} | {same} |")


def efficiency(client):
    print_header("method", "workers", "sleep", "simulations", "efficiency", "target", "same draws")
    methods = {
        "SMC": smc,
        "ABCMetropolis": abc_metropolis,
        "SyntheticMetropolis": synthetic_metropolis,
    }
    with ThreadPoolExecutor(4) as few, ThreadPoolExecutor(16) as many:
        # Each worker's share takes as long in every row.
        rows = [
            ("4 threads", few, 4, 0.005),
            ("16 threads", many, 16, 0.02),
            ("Dask, 2 × 8 threads", client, 16, 0.02),
        ]
        for name, method in methods.items():
            expected, _ = method(instant, None)
            for label, executor, n_workers, sleep in rows:
                seconds, (draws, count) = timed(method, partial(sleeping, sleep), executor)
                share, same = count * sleep / n_workers / seconds, np.array_equal(draws, expected)
                figures = f"{sleep * 1e3:.0f} ms | {count:,} | {share:.0%} | 80% | {same}"
                print(f"| {name} | {label} | {figures} |")


def overheads(executor):
    """Return the seconds that a lone task takes to come back, and that each of many tasks adds."""
    pool, simulation = pool_of(executor), Problem(toy(instant)).likelihoods[0].simulation
    job = Job((simulation.functions, simulation.layout), ("mu",), True)
    submit = partial(pool.submit, job, [Block([np.zeros(1)], 0, 0, 1, 1, False)])
    round_trip = np.median(timeit.repeat(lambda: submit().result(), number=1, repeat=50))
    return round_trip, timed(lambda: wait([submit() for _ in range(300)]))[0] / 300


def batches(function):
    """Return the size of each batch of a run with a free simulator, and the sampler's own time."""
    sizes, simulating, run = [], [], Simulation.run

    def record(self, params, rows, key, repeats=1, stored=None):
        seconds, statistics = timed(run, self, params, rows, key, repeats, stored)
        sizes.append(rows * repeats)
        simulating.append(seconds)
        return statistics

    with mock.patch.object(Simulation, "run", record):
        seconds, _ = timed(function)
    return np.array(sizes), seconds - sum(simulating)


def most_workers(sizes, own_time, each, round_trip, per_task):
    """Return the most workers that the manual's formula keeps 80% busy."""
    workers = np.unique(np.geomspace(1, 1e5, 300).astype(int))[:, None]
    waves = np.ceil(sizes / workers) * each + round_trip + np.minimum(sizes, workers) * per_task
    busy = sizes.sum() * each / workers[:, 0] / (own_time + waves.sum(axis=1))
    return int(workers[busy >= 0.8].max(initial=1))


def limits(executors):
    print_header("executor", "round trip", "each further task")
    measured = {name: overheads(executor) for name, executor in executors.items()}
    for name, (round_trip, per_task) in measured.items():
        print(f"| {name} | {round_trip * 1e3:.2f} ms | {per_task * 1e3:.2f} ms |")
    with tempfile.TemporaryDirectory() as folder:
        extra = timed(smc, instant, None, store=folder)[0] - timed(smc, instant, None)[0]
    print(f"\nA store adds {extra:.2f} s to an SMC run.")

    print("\nWorked out from these: the most Dask workers that stay 80% busy, with two parameters.")
    print_header("defaults of", "simulations", "batches", "own time", "5 ms", "1 s", "1 min")
    abc, synthetic = (
        toy(pmm.batched(instant), kind, np.ones(2)) for kind in (pmm.ABC, pmm.SyntheticLikelihood)
    )
    runs = {
        "SMC": partial(pmm.sample_abc, model=abc, random_seed=1, progressbar=False),
        "ABCMetropolis, 2 chains in turn": partial(pm.sample, model=abc, chains=2, **CHAINS),
        "SyntheticMetropolis, 2 chains in turn": partial(
            pm.sample, model=synthetic, chains=2, **CHAINS
        ),
    }
    for name, function in runs.items():
        function()
        sizes, own_time = batches(function)
        most = [f"{most_workers(sizes, own_time, t, *measured['Dask']):,}" for t in (0.005, 1, 60)]
        print(
            f"| {name} | {sizes.sum():,} | {len(sizes):,} | {own_time:.1f} s | {' | '.join(most)} |"
        )


def main():
    parts = ("cores", "efficiency", "limits")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    logging.getLogger("pymc").setLevel(logging.ERROR)
    with ProcessPoolExecutor(2) as pool:
        pool.submit(int).result()  # forks before Dask starts its threads
        if only != "efficiency":
            with (
                dask_cluster(1) as cluster,
                Client(cluster) as client,
                ThreadPoolExecutor(2) as threads,
            ):
                if only != "limits":
                    two_cores(pool, client)
                if only != "cores":
                    limits({"threads": threads, "processes": pool, "Dask": client})
    if only in (None, "efficiency"):
        with dask_cluster(8) as cluster, Client(cluster) as client:
            efficiency(client)


if __name__ == "__main__":
    main()
