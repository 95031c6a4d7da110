"""The same draws on every executor, whatever happens to its workers."""

import gc
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import msprime
import numba
import numpy as np
import pytest
from distributed import Client, LocalCluster

import pymc_moments as pmm
from examples import coalescent
from pymc_moments import summaries
from pymc_moments.simulation.functions import UserFunctions
from pymc_moments.simulation.simulation import Simulation
from tests import toys

MU = np.linspace(-1, 1, 300)


def forked(n_workers):
    return ProcessPoolExecutor(n_workers, mp_context=multiprocessing.get_context("fork"))


def simulation(simulator, executor=None, summary=np.mean, names=("mu",), catch=()):
    functions = UserFunctions.checked(simulator, summary, names, catch, toys.DATA.shape)
    return Simulation(functions, *functions.observe(toys.DATA), toys.DATA.size, executor)


def run(simulator, executor=None, repeats=1, **options):
    return simulation(simulator, executor, **options).run([MU], len(MU), 7, repeats)


def toy(simulator=None, **options):
    # A lambda travels by value, like a function in a notebook.
    simulator = simulator or (lambda rng, mu: rng.normal(mu, 1, 25))
    return toys.toy(simulator, np.mean, **({"epsilon": 0.3} | options))


def draws(model, **options):
    return toys.sample_abc(model, 200, **options).posterior["mu"].values


def workers_alive():
    return [child for child in multiprocessing.active_children() if "Loky" in child.name]


@pytest.fixture(scope="module")
def expected():
    return draws(toy())


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "silence_logs": 50}
    with (
        LocalCluster(
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            **options,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


class Immediate(Executor):
    """An executor that tells nothing about itself."""

    def submit(self, function, *args):
        future = Future()
        future.set_result(function(*args))
        return future


SIMULATORS = {
    "plain": lambda rng, mu: rng.normal(mu, 1, 25),
    "spawning": lambda rng, mu: rng.spawn(2)[1].normal(mu, 1, 25),
    "half words": lambda rng, mu: mu + rng.random(25, dtype=np.float32),
    "failing": lambda rng, mu: rng.normal(mu, 1, 25) * (np.nan if rng.random() < 0.2 else 1),
    "batched": pmm.batched(lambda rng, mu: rng.normal(mu, 1, (25, len(mu))).T),
    "small blocks": pmm.batched(lambda rng, mu: rng.normal(mu, 1, (25, len(mu))).T, block_size=7),
}


@pytest.mark.parametrize("kind", SIMULATORS)
@pytest.mark.parametrize("repeats", [1, 3])
def test_statistics_ignore_the_executor_and_its_size(kind, repeats):
    serial = run(SIMULATORS[kind], repeats=repeats)
    assert len(np.unique(serial - MU[:, None, None])) > 0.7 * serial.size
    for executor in (ThreadPoolExecutor(1), ThreadPoolExecutor(7), forked(2), Immediate()):
        with executor:
            np.testing.assert_array_equal(run(SIMULATORS[kind], executor, repeats), serial)


@pytest.mark.slow
def test_compiled_simulators_and_ready_made_summaries_ignore_the_executor():
    simulator = numba.njit(lambda rng, mu: rng.normal(mu, 1.0, 25))
    summary = (
        summaries.moments(4)
        + summaries.autocorrelations(2)
        + summaries.autoregression(2)
        + summaries.spectral_bands(2)
        + summaries.mmd_features(toys.DATA)
        + summaries.ordered_differences(toys.DATA)
        + summaries.energy_distance(toys.DATA)
    )
    serial = run(simulator, summary=summary)
    for executor in (ThreadPoolExecutor(5), forked(2)):
        with executor:
            np.testing.assert_array_equal(run(simulator, executor, summary=summary), serial)


def test_a_notebook_function_that_calls_msprime_travels():
    def simulate(rng, mu):
        return (
            msprime.sim_ancestry(2, random_seed=rng.integers(1, 2**32)).first().total_branch_length
        )

    with forked(1) as pool:
        np.testing.assert_array_equal(run(simulate, pool), run(simulate))


@pytest.mark.slow
def test_the_coalescent_example_finds_the_truth_and_resumes(tmp_path):
    idata = coalescent.main(tmp_path, 2500)
    for name, value in coalescent.TRUTH.items():
        lower, upper = np.quantile(idata.posterior[name], [0.005, 0.995])
        assert lower < value < upper
    assert (idata.posterior["growth"] > 1).mean() > 0.95
    assert coalescent.main(tmp_path, 2500).posterior["growth"].equals(idata.posterior["growth"])


def test_global_generator_gives_the_same_statistics_in_processes():
    def simulate(rng, mu):
        return np.random.normal(mu, 1, 25)  # noqa: NPY002

    with forked(2) as pool, pytest.warns(pmm.MomentsWarning, match="rng, unused") as caught:
        np.testing.assert_array_equal(run(simulate, pool), run(simulate))
    assert [warning.category for warning in caught].count(pmm.MomentsWarning) == 2


def test_forked_workers_never_share_global_numbers():
    def simulate(rng, mu):
        rng.random()
        time.sleep(1e-4)
        return np.random.random(25)  # noqa: NPY002

    with forked(2) as pool:
        mixed = simulation(simulate, pool)
        found = [mixed.run([MU], len(MU), key) for key in (1, 2)]
    assert len(np.unique(found)) == 2 * len(MU)


def test_slow_simulations_are_waited_for(expected):
    def simulate(rng, mu):
        time.sleep(0.002 * (mu > 1))
        return rng.normal(mu, 1, 25)

    with ThreadPoolExecutor(16) as pool:
        np.testing.assert_array_equal(draws(toy(simulate), executor=pool), expected)


def test_all_workers_run_at_once():
    everyone = threading.Barrier(16)

    def simulate(rng, mu):
        if mu < MU[16]:
            everyone.wait(20)
        return rng.normal(mu, 1, 25)

    with ThreadPoolExecutor(16) as pool:
        assert np.isfinite(run(simulate, pool)).all()


def test_block_size_bounds_a_batch():
    sizes = []

    @pmm.batched(block_size=8)
    def simulate(rng, mu):
        sizes.append(len(mu))
        return rng.normal(mu[:, None], 1, (len(mu), 25))

    run(simulate)
    assert (max(sizes), sum(sizes)) == (8, len(MU))
    with pytest.raises(ValueError, match="block_size must be a whole number"):
        pmm.batched(block_size=0)(simulate)


def test_neither_data_sets_nor_copies_of_constants_travel():
    sent, table = [], np.arange(200_000.0)

    class Weighing(ProcessPoolExecutor):
        def submit(self, function, *args):
            future = super().submit(function, *args)
            sent.append((len(multiprocessing.reduction.ForkingPickler.dumps(args)), future))
            return future

    def simulate(rng, mu, covariate):
        time.sleep(0.001)
        return rng.normal(mu + table[1] + covariate[0], 1, 10_000)

    params = [MU, np.broadcast_to(np.zeros(1000), (len(MU), 1000))]
    with Weighing(2, mp_context=multiprocessing.get_context("fork")) as pool:
        remote = simulation(simulate, pool, names=("mu", "covariate"))
        remote.run(params, len(MU), 1)
        sent.clear()
        found = remote.run(params, len(MU), 2)
    np.testing.assert_allclose(found.ravel(), MU + 1, atol=0.05)
    assert max(size for size, _ in sent) < 20_000
    assert sum(r.statistics.size for _, future in sent for r in future.result()) == len(MU)


def test_errors_on_workers_show_the_parameters_or_are_caught():
    def simulate(rng, mu):
        return rng.normal(mu, 1 if mu < 1 else -1, 25)

    with forked(2) as pool:
        with pytest.raises(pmm.SimulationError, match=r"mu=1\.0 raised ValueError"):
            run(simulate, pool)
        assert np.isnan(run(simulate, pool, catch=ValueError)).sum() == 1


def test_what_cannot_be_pickled_runs_on_threads_only():
    lock = threading.Lock()

    def simulate(rng, mu):
        with lock:
            return rng.normal(mu, 1, 25)

    with forked(1) as pool, pytest.raises(TypeError, match="use a ThreadPoolExecutor"):
        run(simulate, pool)
    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_array_equal(run(simulate, pool), run(simulate))


@pytest.mark.parametrize("executor", ["threads", 0, 1.5, True, ThreadPoolExecutor, map])
def test_unknown_executors_are_refused(executor):
    with pytest.raises((TypeError, ValueError), match="executor"):
        draws(toy(), executor=executor)


def dying_once(flag):
    """Make a simulator that kills its worker the first time that it meets a rare value."""

    def simulate(rng, mu):
        if 0.95 < mu < 0.96 and not os.path.exists(flag):
            Path(flag).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return rng.normal(mu, 1, 25)

    return simulate


def test_a_broken_pool_of_the_user_names_the_remedy(tmp_path):
    with forked(2) as pool, pytest.raises(pmm.SimulationError, match=r"worker died.*'processes'"):
        run(dying_once(tmp_path / "died"), pool)


def test_own_processes_survive_a_crash_and_are_not_left_behind(tmp_path, expected):
    found = draws(toy(dying_once(tmp_path / "died")), executor=1)
    assert (tmp_path / "died").exists()
    np.testing.assert_array_equal(found, expected)
    assert not workers_alive()


@pytest.mark.slow
def test_own_processes_find_the_parameters_that_kill_them():
    def simulate(rng, mu):
        if mu == MU[200]:
            os.kill(os.getpid(), signal.SIGKILL)
        return rng.normal(mu, 1, 25)

    doomed = simulation(simulate, "processes")
    with pytest.raises(pmm.SimulationError, match=f"mu={MU[200]} kills its worker"):
        doomed.run([MU], len(MU), 7)
    doomed.workers.release()


def test_dask_gives_the_same_draws_when_a_worker_is_killed(client, tmp_path, expected):
    before = set(client.run(os.getpid).values())
    found = draws(toy(dying_once(tmp_path / "died")), executor=client)
    np.testing.assert_array_equal(found, expected)
    client.wait_for_workers(2)
    assert len(before - set(client.run(os.getpid).values())) == 1


def chains(model, step, executor=None, **options):
    with model:
        step = step(executor=executor, pilot_simulations=10_000)
    return toys.sample(model, 10, tune=10, step=step, **options).posterior["mu"].values


@pytest.fixture(scope="module")
def expected_chains():
    return chains(toy(), pmm.ABCMetropolis)


def test_forked_chains_share_a_process_pool(expected_chains):
    with forked(2) as pool:
        found = chains(toy(), pmm.ABCMetropolis, pool, cores=2, mp_ctx="fork")
    np.testing.assert_array_equal(found, expected_chains)


def test_forked_chains_share_a_dask_client(client, expected_chains):
    found = chains(toy(), pmm.ABCMetropolis, client, cores=2, mp_ctx="fork")
    np.testing.assert_array_equal(found, expected_chains)


@pytest.mark.slow
@pytest.mark.parametrize(("cores", "method"), [(1, "fork"), (2, "fork"), (2, "spawn")])
def test_chains_leave_no_processes_behind(cores, method, expected_chains):
    model = toy()
    with model:
        step = pmm.ABCMetropolis(executor="processes", pilot_simulations=10_000)
    idata = toys.sample(model, 10, tune=10, step=step, cores=cores, mp_ctx=method)
    np.testing.assert_array_equal(idata.posterior["mu"], expected_chains)
    assert not workers_alive()


def test_synthetic_chains_use_the_executor_and_leave_no_thread():
    places = set()

    def simulate(rng, mu):
        places.add(threading.current_thread().name.partition("_")[0])
        return rng.normal(mu, 0.2)

    model = toys.toy(simulate, None, pmm.SyntheticLikelihood, 1.0, n_sim=20)
    serial, before = chains(model, pmm.SyntheticMetropolis), set(threading.enumerate())
    places.clear()
    with ThreadPoolExecutor(3, "pool") as pool:
        np.testing.assert_array_equal(chains(model, pmm.SyntheticMetropolis, pool), serial)
    assert places == {"pool"}
    gc.collect()
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()


def test_an_error_reaches_the_user_through_a_chain_process():
    broken = []

    def simulate(rng, mu):
        return rng.normal(mu, -1 if broken else 1, 25)

    with toy(simulate) as model, ThreadPoolExecutor(2) as pool:
        step = pmm.ABCMetropolis(executor=pool, pilot_simulations=10_000)
        broken.append(True)
        with pytest.raises(Exception, match=r"Simulating at mu=.* raised ValueError"):
            toys.sample(model, 10, step=step, cores=2, mp_ctx="fork")


def test_simulated_moments_on_an_executor():
    options = {"model": toy(), "n_starts": 1, "random_seed": 1, "progressbar": False}
    with forked(2) as pool:
        found, serial = pmm.smm(executor=pool, **options), pmm.smm(**options)
    assert found.params.equals(serial.params)
    assert found.std_errors.equals(serial.std_errors)


def test_comparing_models_on_an_executor():
    models = {"one": toy(), "other": toy(lambda rng, mu: rng.normal(mu / 9, 1, 25))}
    options = {"draws": 100, "random_seed": 1, "progressbar": False}
    with forked(2) as pool:
        assert pmm.compare_abc(models, executor=pool, **options).equals(
            pmm.compare_abc(models, **options)
        )
