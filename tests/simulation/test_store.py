"""Resuming from a store, refusing the wrong one, and reading one as a table."""

import json
import multiprocessing
import os
import resource
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_moments as pmm
from tests import toys


class Counting:
    """The toy's simulator, with a count of its calls and a way to make one of them fail."""

    def __init__(self):
        self.calls = 0

    def __call__(self, rng, mu):
        self.calls += 1
        if self.calls == int(os.environ.get("FAIL_AT_CALL", 0)):
            raise OSError("the licence server is down")
        return rng.normal(mu, 1, 25)


def toy(simulator=toys.simulate, summary=np.mean, **options):
    return toys.toy(simulator, summary, **({"epsilon": 0.3} | options))


def fit(model, store=None, **options):
    return toys.sample_abc(model, 300, store=store, **({"n_simulations": 5000} | options))


def assert_same_run(one, other):
    for group in ("posterior", "sample_stats", "particles", "annealing"):
        xr.testing.assert_equal(one[group].to_dataset(), other[group].to_dataset())
    assert one.attrs["n_simulations"] == other.attrs["n_simulations"]


def contents(store):
    return {file.name: file.read_bytes() for file in store.iterdir()}


def n_stored(store):
    """Count the simulations as the manual says that anyone can."""
    found = set()
    for file in store.glob("*-results*.npz"):
        with np.load(file) as part:
            found |= {(file.name[:6], index) for index in part["index"].tolist()}
    return len(found)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    store = tmp_path_factory.mktemp("finished") / "store"
    return store, fit(toy(), store)


@pytest.fixture
def store(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "store")


def test_a_store_changes_no_draw(finished):
    assert_same_run(fit(toy()), finished[1])
    assert n_stored(finished[0]) == 5000


def test_a_crashed_run_resumes_with_epsilon_scales_and_proposal(tmp_path, monkeypatch):
    simulator = Counting()
    model = toy(simulator, epsilon="auto")
    expected = fit(model)
    monkeypatch.setenv("FAIL_AT_CALL", "9000")
    with pytest.raises(pmm.SimulationError, match="repeat the call to resume"):
        fit(model, tmp_path)
    kept, simulator.calls = n_stored(tmp_path), 0
    round_ends = expected.annealing["total_simulations"].to_numpy()
    assert 1000 < round_ends[round_ends < 4000].max() <= kept < 4000
    with ThreadPoolExecutor(1) as pool:
        assert_same_run(fit(model, tmp_path, executor=pool), expected)
    assert simulator.calls == 5000 - kept
    assert_same_run(fit(model, tmp_path), expected)
    assert simulator.calls == 5000 - kept


def test_catch_may_be_added_after_the_error_that_suggests_it(tmp_path):
    def simulate(rng, mu):
        return rng.normal(mu, -1 if 1 < mu < 1.002 else 1, 25)

    with pytest.raises(pmm.SimulationError, match="catch=ValueError"):
        fit(toy(simulate), tmp_path)
    assert n_stored(tmp_path) > 0
    model = toy(simulate, catch=ValueError)
    assert_same_run(fit(model, tmp_path), fit(model))


def test_blocks_repeats_and_several_likelihoods_resume(tmp_path, monkeypatch):
    counted = Counting()
    blocks = pmm.batched(lambda rng, mu: np.array([counted(rng, m) for m in mu]), block_size=50)
    with toy(blocks, n_sim=3) as model:
        pmm.ABC("z", toys.simulate, model["mu"], summary=np.mean, observed=toys.DATA, epsilon=1)
    expected = fit(model)
    monkeypatch.setattr(os, "replace", failing_after(8, os.replace))
    with pytest.raises(OSError, match="cannot be written to"):
        fit(model, tmp_path)
    monkeypatch.undo()
    assert_same_run(fit(model, tmp_path), expected)
    with pytest.raises(ValueError, match="needs one simulator likelihood"):
        pmm.ReferenceTable.from_store(tmp_path)


def failing_after(count, function):
    calls = iter(range(count))

    def call(*args):
        if next(calls, None) is None:
            raise OSError(28, "No space left on device")
        return function(*args)

    return call


def in_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    return child


def test_runs_killed_at_random_moments_lose_only_the_task_in_flight(tmp_path, finished):
    calls = multiprocessing.Value("i", 0, lock=False)

    def simulate(rng, mu):
        calls.value += 1
        time.sleep(1e-4)
        return rng.normal(mu, 1, 25)

    def run():
        pmm.simulation.pace.LONGEST_TASK = 0.005
        fit(toy(simulate), tmp_path)

    for moment in np.random.default_rng(0).integers(300, 1000, 4):
        before, calls.value = n_stored(tmp_path), 0
        child = in_child(run)
        while calls.value < moment and child.is_alive():
            time.sleep(0.001)
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        assert 0 <= calls.value - (n_stored(tmp_path) - before) <= 51
    assert_same_run(fit(toy(simulate), tmp_path), finished[1])


@pytest.mark.parametrize("write", [0, 1, 2, 5])
def test_a_run_killed_in_the_middle_of_a_write_resumes(tmp_path, finished, write):
    def run():
        writes = iter(range(write))

        def tear(descriptor):
            if next(writes, None) is None:
                os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
                os.kill(os.getpid(), signal.SIGKILL)

        os.fsync = tear
        fit(toy(), tmp_path)

    child = in_child(run)
    child.join()
    assert child.exitcode == -signal.SIGKILL
    assert_same_run(fit(toy(), tmp_path), finished[1])
    assert contents(tmp_path).keys() == contents(finished[0]).keys()


def test_a_full_disk_is_reported_and_harms_nothing(store, finished):
    *earlier, last = sorted(store.glob("*-results.npz"))
    last.unlink()
    before, limits = contents(store), resource.getrlimit(resource.RLIMIT_FSIZE)
    (report, line) = multiprocessing.Pipe(duplex=False)

    def run():
        model, save = toy(), np.savez

        def save_to_a_full_disk(*args, **kwargs):  # PyTensor's cache must not fill it first
            resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
            save(*args, **kwargs)

        np.savez = save_to_a_full_disk
        with pytest.raises(OSError, match=r"File too large.*holds is safe") as error:
            fit(model, store)
        line.send(error.value.errno)

    in_child(run).join()
    assert report.poll()
    assert contents(store) == before
    assert len(pmm.ReferenceTable.from_store(store)) == n_stored(store) > 0 < len(earlier)
    assert_same_run(fit(toy(), store), finished[1])


def flip_a_bit(content):
    return content[:900] + bytes([content[900] ^ 4]) + content[901:]


@pytest.mark.parametrize(
    ("kind", "damage"),
    [("results", flip_a_bit), ("results", lambda content: b""), ("request", lambda c: c[:-40])],
)
def test_damage_is_named_and_the_rest_stays_readable(store, finished, kind, damage):
    file = store / f"000001-{kind}.npz"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ValueError, match=f"{file.name} is damaged.*Delete it"):
        fit(toy(), store)
    with pytest.warns(pmm.MomentsWarning, match="leaves out 1 damaged"):
        assert 0 < len(pmm.ReferenceTable.from_store(store)) < 5000
    file.unlink()
    assert_same_run(fit(toy(), store), finished[1])


def test_a_pickle_in_a_store_is_never_loaded(store, tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.savez(store / "000000-results.npz", key=np.array([Planted()]))
    with pytest.raises(ValueError, match="is damaged"):
        fit(toy(), store)
    assert not (tmp_path / "ran").exists()


def with_prior(sd=3, potential=False):
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, sd)
        if potential:
            pm.Potential("tilt", mu / 2)
        pmm.ABC("y", toys.simulate, mu, summary=np.mean, observed=toys.DATA, epsilon=0.3)
    return model


def with_argument(transform):
    with pm.Model() as model:
        mu = transform(pm.Normal("mu", 0, 3))
        pmm.ABC("y", toys.simulate, mu, summary=np.mean, observed=toys.DATA, epsilon=0.3)
    return model


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (toy, {"random_seed": 2}, "another random_seed"),
        (toy, {"random_seed": None}, "another random_seed"),
        (toy, {"method": "rejection"}, "batch 0 has other parameters"),
        (lambda: toy(lambda rng, mu: rng.normal(mu, 1.1, 25)), {}, "y.simulator changed"),
        (lambda: toy(summary=lambda data: data.sum() / 25), {}, "y.summary"),
        (lambda: toy(epsilon=0.2), {}, "y.epsilon changed"),
        (lambda: toy(observed=toys.DATA + 1e-6), {}, "observed statistics differ"),
        (lambda: with_prior(sd=3.001), {}, "priors or potentials differ"),
        (lambda: with_prior(potential=True), {}, "priors or potentials differ"),
        (lambda: with_argument(lambda mu: pm.math.maximum(mu, -6)), {}, "other parameters"),
    ],
)
def test_another_run_is_refused_and_leaves_the_store_alone(store, build, options, message):
    before = contents(store)
    with pytest.raises(ValueError, match=message):
        fit(build(), store, **options)
    assert contents(store) == before


def test_a_store_without_results_binds_to_nothing(tmp_path, finished):
    with pytest.raises(pmm.SimulationError):
        fit(toy(lambda rng, mu: rng.normal(mu, -1, 25)), tmp_path, random_seed=2)
    assert_same_run(fit(toy(), tmp_path), finished[1])


def test_an_edit_can_be_vouched_for(store, finished):
    (store / "fingerprint.json").unlink()
    assert_same_run(fit(toy(lambda rng, mu: toys.simulate(rng, mu)), store), finished[1])


def test_a_generator_resumes_only_from_its_first_state(store, finished):
    rng = np.random.default_rng(1)
    assert_same_run(fit(toy(), store, random_seed=rng), finished[1])
    with pytest.raises(ValueError, match="a Generator must be in the state"):
        fit(toy(), store, random_seed=rng)


def test_without_a_seed_the_store_remembers_its_own(tmp_path):
    one, again, other = (fit(toy(), tmp_path / name, random_seed=None) for name in "aab")
    assert_same_run(one, again)
    assert not one.posterior["mu"].equals(other.posterior["mu"])


def test_another_seed_is_refused_while_the_fixed_pilot_still_agrees(tmp_path, monkeypatch):
    model = toy(Counting(), epsilon="auto")
    monkeypatch.setenv("FAIL_AT_CALL", "500")
    with pytest.raises(pmm.SimulationError):
        fit(model, tmp_path, n_simulations=None)
    with pytest.raises(ValueError, match="another random_seed"):
        fit(model, tmp_path, n_simulations=None, random_seed=2)


def test_what_is_no_store_is_refused_untouched(store, tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    for path in (tmp_path, tmp_path / "thesis.tex"):
        with pytest.raises(ValueError, match="is not a store"):
            fit(toy(), path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["store", "thesis.tex"]
    with pytest.raises(TypeError, match="store must be the path"):
        fit(toy(), True)
    header = store / "store.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"version": 2}))
    with pytest.raises(ValueError, match="format and version"):
        fit(toy(), store)
    header.write_text("{")
    with pytest.raises(ValueError, match=r"store\.json is damaged"):
        fit(toy(), store)


@pytest.mark.parametrize("method", ["smc", "rejection"])
def test_a_store_is_a_table_with_the_right_posterior(tmp_path, method):
    with toys.toy(epsilon=0.1, kernel="gaussian") as model:
        pm.Potential("tilt", -2 * model["mu"] ** 2)
    toys.sample_abc(model, method=method, n_simulations=40_000, store=tmp_path)
    table = pmm.ReferenceTable.from_store(tmp_path, model=model if method == "smc" else None)
    assert len(table) == 40_000
    # The rows of SMC lie near the first data, so only right weights give the posterior of others.
    for observed in (toys.DATA.mean(), 0.4):
        idata = table.sample(
            4000, observed=[observed], epsilon=0.2, kernel="gaussian", random_seed=1
        )
        prior_sd = (1 / 9 + 4) ** -0.5
        toys.assert_moments(idata.posterior["mu"], *toys.normal_posterior(observed, 0.08, prior_sd))
    with pytest.raises(ValueError, match="another model"):
        pmm.ReferenceTable.from_store(tmp_path, model=toy())


def test_a_table_ends_each_batch_at_its_first_gap(tmp_path):
    whole = pmm.reference_table(500, store=tmp_path, model=toy(), random_seed=1, progressbar=False)
    stored = pmm.ReferenceTable.from_store(tmp_path)
    assert stored.statistics.equals(whole.statistics)
    np.testing.assert_array_equal(stored.parameters["mu"], whole.parameters["mu"])
    file = tmp_path / "000000-results.npz"
    with np.load(file) as part:
        key, index, statistics = part["key"], part["index"], part["statistics"]
    np.savez(file, index=index[index != 200], statistics=statistics[index != 200], key=key)
    assert len(pmm.ReferenceTable.from_store(tmp_path)) == 200


@pytest.mark.slow
def test_emulation_resumes_on_an_executor(tmp_path, monkeypatch):
    simulator = Counting()
    options = {
        "n_simulations": 600,
        "model": toy(simulator),
        "random_seed": 1,
        "progressbar": False,
    }
    expected = pmm.sample_emulated(100, **options)
    monkeypatch.setenv("FAIL_AT_CALL", "1050")
    with pytest.raises(pmm.SimulationError):
        pmm.emulate(store=tmp_path, **options)
    kept, simulator.calls = n_stored(tmp_path), 0
    with ThreadPoolExecutor(1) as pool:
        found = pmm.sample_emulated(100, store=tmp_path, executor=pool, **options)
    assert simulator.calls == 600 - kept < 600
    xr.testing.assert_equal(found.posterior["mu"], expected.posterior["mu"])
    with pytest.warns(pmm.MomentsWarning, match="density is unknown"):
        toys.assert_moments(pmm.ReferenceTable.from_store(tmp_path).parameters["mu"][None], 0, 3)
