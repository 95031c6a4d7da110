"""Ctrl-C returns or keeps what is finished."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import pymc_moments as pmm
from tests import toys


class Interrupting:
    """The toy's simulator, at whose call number `last` the user presses Ctrl-C."""

    def __init__(self, last):
        self.calls, self.last = [], last

    def __call__(self, rng, mu):
        self.calls.append(mu)
        if len(self.calls) == self.last:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return rng.normal(mu, 1, 25)


@pytest.fixture(autouse=True)
def listening_to_ctrl_c():
    """Background jobs start with the signal ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def toy(simulator, epsilon=0.02):
    return toys.toy(simulator, np.mean, kernel="gaussian", epsilon=epsilon)


@pytest.mark.parametrize(
    ("method", "last"), [("smc", 2500), ("smc", 20_000), ("importance", 35_000)]
)
def test_the_last_round_is_a_right_posterior_for_its_epsilon(method, last):
    model = toy(Interrupting(last), 0.02 if method == "smc" else 0.1)
    with pytest.warns(pmm.MomentsWarning, match="interrupted.*With store="):
        idata = toys.sample_abc(model, 50_000, method=method)
    assert idata.attrs["interrupted"] == 1
    assert idata.attrs["n_simulations"] < last
    epsilon = float(idata.particles["epsilon"])
    assert epsilon == idata.annealing["epsilon"][-1]
    mean, sd = toys.toy_posterior(epsilon)
    error = toys.SIGMAS * sd / np.sqrt(idata.attrs["weighted_ess"])
    assert abs(idata.posterior["mu"].mean() - mean) < error
    assert abs(idata.posterior["mu"].std() - sd) < error


def test_with_nothing_to_return_the_store_keeps_what_had_finished(tmp_path):
    simulator = Interrupting(900)
    model = toy(simulator, 0.3)
    with pytest.raises(KeyboardInterrupt, match="repeat the call to resume"):
        toys.sample_abc(model, 200, store=tmp_path)
    kept = len(pmm.ReferenceTable.from_store(tmp_path))
    assert 0 < kept < 900
    resumed = toys.sample_abc(model, 200, store=tmp_path)
    assert len(simulator.calls) == 900 + resumed.attrs["n_simulations"] - kept
    assert resumed.posterior["mu"].equals(toys.sample_abc(model, 200).posterior["mu"])


def test_waiting_tasks_are_dropped_and_the_executor_stays_usable():
    counting = Interrupting(100)

    def simulate(rng, mu):
        time.sleep(0.005)
        return counting(rng, mu)

    with ThreadPoolExecutor(2) as pool:
        with pytest.raises(KeyboardInterrupt):
            toys.sample_abc(toy(simulate), executor=pool)
        assert pool.submit(abs, -1).result() == 1
    assert len(counting.calls) < 600


def test_a_reference_table_keeps_its_whole_batches():
    with pytest.warns(pmm.MomentsWarning, match="interrupted"):
        table = pmm.reference_table(model=toy(Interrupting(3500)), random_seed=1, progressbar=False)
    assert len(table) == 3000
    np.testing.assert_allclose(table.log_weight, 0)


def test_emulation_returns_its_latest_fit():
    options = {"n_simulations": 1500, "random_seed": 1, "progressbar": False}
    with pytest.warns(pmm.MomentsWarning, match="interrupted.*unchecked"):
        idata = pmm.sample_emulated(200, model=toy(Interrupting(500)), **options)
    assert 0 < idata.attrs["n_simulations"] < 500
    mean, sd = toys.toy_posterior()
    assert abs(idata.posterior["mu"].mean() - mean) < sd


def test_chains_keep_their_draws():
    simulator = Interrupting(None)
    with toy(simulator, 0.3) as model, ThreadPoolExecutor(2) as pool:
        step = pmm.ABCMetropolis(executor=pool, pilot_simulations=5000)

        def arm(trace, draw):
            if draw.draw_idx == 400:
                simulator.last = len(simulator.calls) + 10

        idata = toys.sample(model, 100_000, step=step, chains=1, callback=arm)
    assert 100 < idata.posterior.sizes["draw"] < 100_000


@pytest.mark.slow
@pytest.mark.parametrize("kind", [signal.SIGINT, signal.SIGKILL])
def test_busy_workers_do_not_outlive_their_run(kind, tmp_path):
    def simulate(rng, mu):
        (tmp_path / str(os.getpid())).touch()
        time.sleep(600)

    def run():
        with pytest.raises(KeyboardInterrupt):
            toys.sample_abc(toy(simulate), executor=2)

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    while len(list(tmp_path.iterdir())) < 2 and child.is_alive():
        time.sleep(0.1)
    workers = [psutil.Process(int(file.name)) for file in tmp_path.iterdir()]
    os.kill(child.pid, kind)
    _, alive = psutil.wait_procs(workers, timeout=20)
    child.join(20)
    assert len(workers) == 2
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)
    assert child.exitcode == (0 if kind == signal.SIGINT else -kind)
