import numba
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pymc_moments as pmm
from pymc_moments.simulation.functions import UserFunctions
from pymc_moments.simulation.simulation import Simulation
from pymc_moments.simulation.streams import Streams
from tests import toys

MU = np.linspace(-2, 2, 300)
compiled_simulator = numba.njit(toys.simulate)


def both(data):
    return np.array([data.mean(), data.max()])


compiled_both = numba.njit(both)
batched_both = pmm.batched(lambda data: np.stack([data.mean(axis=1), data.max(axis=1)], axis=1))


def build(simulator, summary=np.mean, observed=toys.DATA, catch=()):
    functions = UserFunctions.checked(simulator, summary, ["mu"], catch, np.shape(observed))
    return Simulation(functions, *functions.observe(observed), np.size(observed))


def run(simulation, mu=MU, key=1, repeats=1):
    return simulation.run([mu], len(mu), key, repeats)


def test_switching_streams_matches_numpys_own_setting_of_the_state():
    streams = Streams(key=7, start=3, count=2)
    streams.rng.integers(10, dtype=np.uint32)  # leaves a spare half word behind
    streams.state[:] = streams.starts[1]
    state = streams.rng.bit_generator.state
    assert state["state"]["state"].tolist() == streams.starts[1, :4].tolist()
    assert state["has_uint32"] == 0
    assert np.array_equal(Streams(7, 4, 1).starts[0], streams.starts[1])


def test_streams_follow_philox_and_do_not_share_a_generator():
    key = 3 << 64 | 5
    first, second = Streams(key, 2, 3), Streams(1, 0, 1)
    expected = np.random.Philox(key=key, counter=2).random_raw((3, 4))
    np.testing.assert_array_equal(first.starts[:, :4], expected)
    assert first.rng is not second.rng


def test_streams_are_independent_and_normal():
    draws = run(build(lambda rng, mu: rng.normal(), None, 0.0), np.zeros(20_000)).ravel()
    assert stats.kstest(draws, "norm").pvalue > 1e-4
    assert abs(np.corrcoef(draws[1:], draws[:-1])[0, 1]) < toys.SIGMAS / np.sqrt(len(draws))


@pytest.mark.parametrize("simulator", [toys.simulate, compiled_simulator])
@pytest.mark.parametrize("summary", [both, compiled_both, batched_both])
def test_plain_and_compiled_functions_give_the_same_numbers(simulator, summary):
    expected = run(build(toys.simulate, both))
    np.testing.assert_allclose(run(build(simulator, summary)), expected, atol=1e-12)


@pytest.mark.parametrize("summary", [both, compiled_both, batched_both])
def test_batched_simulator_keeps_rows_and_repeats_aligned(summary):
    means = run(build(toys.simulate_batch, summary), repeats=40)[:, :, 0]
    assert stats.kstest(((means - MU[:, None]) * 5).ravel(), "norm").pvalue > 1e-4


def test_a_key_fixes_the_noise_whatever_the_parameters_or_the_batch():
    simulation = build(toys.simulate)
    first = run(simulation)
    np.testing.assert_allclose(run(simulation, MU + 1), first + 1)
    np.testing.assert_array_equal(run(simulation, MU[:70]), first[:70])
    assert not np.isin(run(simulation, key=2), first).any()


def test_blocks_bound_the_memory_of_large_data():
    sizes = []

    @pmm.batched
    def simulate(rng, mu):
        sizes.append(len(mu))
        return rng.normal(mu[:, None], 1, (len(mu), 50_000))

    run(build(simulate, toys.mean_batch, np.zeros(50_000)), MU[:40])
    assert sum(sizes) == 40
    assert max(sizes) * 50_000 <= 2**20


@pytest.mark.parametrize(
    ("summary", "names"),
    [
        (np.mean, ["statistic"]),
        (lambda x: [x.mean()], ["statistic[0]"]),
        (lambda x: x[:2, :1], ["statistic[0, 0]", "statistic[1, 0]"]),
        (lambda x: {"m": x.mean(), "col": x.mean(axis=0)}, ["m", "col[0]", "col[1]"]),
        (lambda x: pd.Series({"low": x.min(), "high": x.max()}), ["low", "high"]),
        (lambda x: (x.mean(), x[0]), ["statistic[0]", "statistic[1]", "statistic[2]"]),
    ],
)
def test_every_form_of_summary_is_labelled_and_lines_up_with_the_data(summary, names):
    data = np.arange(6.0).reshape(3, 2)
    simulation = build(lambda rng, mu: data + 0 * rng.normal(), summary, data)
    assert list(simulation.names) == names
    np.testing.assert_array_equal(run(simulation)[5, 0], simulation.observed)


def test_dict_keys_may_come_in_another_order():
    def summary(x):
        pairs = [("a", x[0]), ("b", x[0] + 100)]
        return dict(pairs if x[0] > 0 else pairs[::-1])

    statistics = run(build(toys.simulate, summary))[:, 0]
    np.testing.assert_allclose(statistics[:, 1] - statistics[:, 0], 100)


@pytest.mark.parametrize("simulator", [toys.simulate, compiled_simulator, toys.simulate_batch])
def test_summary_of_changing_length_gives_both_shapes(simulator):
    simulation = build(simulator, lambda x: x[x > 0], np.ones(25))
    with pytest.raises(ValueError, match=r"shape \(\d+,\).*shape \(25,\)"):
        run(simulation)


def test_a_scalar_is_never_broadcast_over_the_statistics():
    with pytest.raises(ValueError, match=r"shape \(\).*shape \(25,\)"):
        run(build(lambda rng, mu: rng.normal(mu), None))


@pytest.mark.parametrize(
    "simulator", [lambda rng, mu: rng.normal(mu, 1, 25), lambda rng, mu: rng.normal(mu[0], 1, 25)]
)
def test_batched_simulator_that_ignores_the_batch_axis(simulator):
    with pytest.raises(ValueError, match=r"simulator\(rng, \*params\).*batch axis"):
        run(build(pmm.batched(simulator)))


def test_batched_summary_that_ignores_the_batch_axis():
    with pytest.raises(ValueError, match="batch axis"):
        build(toys.simulate, pmm.batched(np.mean))


def test_simulator_without_rng():
    with pytest.raises(TypeError, match=r"simulator\(rng, mu\)"):
        build(lambda mu: mu)


@pytest.mark.parametrize(
    ("simulator", "length"),
    [
        (lambda rng, mu, size: rng.normal(mu, 1, size), 25),
        (lambda rng, mu, size=None: rng.normal(mu, 1, size), 25),
        (lambda rng, mu, size=7: rng.normal(mu, 1, size), 7),
        (pmm.batched(lambda rng, mu, size: rng.normal(mu[:, None], 1, size)), 25),
    ],
)
def test_trailing_size(simulator, length):
    assert (run(build(simulator, len)) == length).all()


def test_scalars_arrive_as_scalars():
    assert run(build(lambda rng, mu: isinstance(mu, float) + 0 * rng.normal(), None, 0.0)).all()


def fragile(rng, mu):
    if np.any(mu < -1.5):
        raise ValueError("too low")
    return mu + 0 * rng.normal()


@numba.njit
def compiled_fragile(rng, mu):
    if mu < -1.5:
        raise ValueError("too low")
    return mu + 0 * rng.normal()


@pytest.mark.parametrize("simulator", [fragile, pmm.batched(fragile), compiled_fragile])
def test_exception_shows_the_parameters_or_counts_as_a_failure(simulator):
    with pytest.raises(pmm.SimulationError, match=r"mu=-1\.505.* ValueError: too low"):
        run(build(simulator, None, 0.0), MU[::-1])
    simulation = build(simulator, None, 0.0, catch=ValueError)
    np.testing.assert_array_equal(run(simulation).ravel(), np.where(MU < -1.5, np.nan, MU))
    assert (simulation.n_failed, simulation.n_simulations) == ((MU < -1.5).sum(), len(MU))


def test_infinite_statistic_or_bare_nan_fails_the_whole_simulation():
    def simulate(rng, mu):
        return np.nan if mu > 1 else np.array([rng.normal(), np.inf if mu < -1 else 0.0])

    statistics = run(build(simulate, None, np.zeros(2)))[:, 0]
    np.testing.assert_array_equal(np.isnan(statistics).all(axis=1), np.abs(MU) > 1)


def events(rng, mu):
    return rng.random(rng.poisson(np.exp(mu)))


@pytest.mark.parametrize("simulator", [events, numba.njit(events)])
def test_ragged_data_reach_any_kind_of_summary(simulator):
    counts = run(build(events, len, np.zeros(3)))
    in_batches = pmm.batched(lambda data: np.full(len(data), data.shape[1]))
    np.testing.assert_array_equal(run(build(simulator, in_batches, np.zeros(3))), counts)
    assert len(np.unique(counts)) > 5


def test_global_generator_is_reported_seeded_and_restored():
    def simulate(rng, mu):
        return np.random.normal(mu, 1, 25)  # noqa: NPY002

    before = np.random.get_state()[1].copy()  # noqa: NPY002
    simulation = build(simulate)
    with pytest.warns(pmm.MomentsWarning, match="rng, unused"):
        first = run(simulation)
    np.testing.assert_array_equal(run(simulation), first)
    assert not np.isin(run(simulation, key=2), first).any()
    np.testing.assert_array_equal(np.random.get_state()[1], before)  # noqa: NPY002


def test_functions_that_work_in_place_harm_nothing():
    buffer = np.zeros(2)

    def simulate(rng, mu):
        mu += rng.normal(size=2)
        buffer[:] = mu
        return buffer

    def summary(data):
        data.sort()
        return data

    observed, params = np.array([2.0, 1.0]), np.zeros((100, 2))
    statistics = run(build(simulate, summary, observed), params)
    assert observed.tolist() == [2, 1]
    assert not params.any()
    assert len(np.unique(statistics)) == 200
