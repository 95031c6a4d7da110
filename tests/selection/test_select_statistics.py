import pickle

import numba
import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_moments as pmm
from tests import toys

N = 10_000


def select(parameters, statistics, **options):
    return pmm.select_statistics(pmm.ReferenceTable(parameters, statistics), **options)


def with_noise(rng, statistics, count):
    rows = len(next(iter(statistics.values())))
    draws = [rng.standard_normal, rng.standard_cauchy, lambda n: rng.poisson(0.2, n)]
    return {f"noise{i}": draws[i % 3](rows) for i in range(count)} | statistics


@pytest.mark.parametrize(("seed", "rows"), [(0, N), (1, 2000), (2, 1000)])
def test_finds_two_useful_statistics_among_thirty_noisy_ones(seed, rows):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(0, 3, (2, rows))
    useful = {"first": rng.normal(a, 0.2), "second": rng.normal(b, 0.2)}
    selection = select({"a": a, "b": b}, with_noise(rng, useful, 30))
    assert selection.kept == ["first", "second"]
    assert selection.ranking["role"].tolist() == ["kept"] * 2 + ["useless"] * 30


def test_information_is_the_mutual_information_of_normal_variables():
    rng = np.random.default_rng(0)
    theta = rng.standard_normal(N)
    selection = select(
        {"theta": theta}, {"fine": rng.normal(theta, 0.3), "rough": rng.normal(theta, 0.5)}
    )
    fine, rough, both = np.log2(1 + np.array([1 / 0.09, 4, 4 + 1 / 0.09])) / 2
    # The log of a ratio of standard deviations has a standard error below 1 / sqrt(N).
    error = toys.SIGMAS / np.sqrt(N) / np.log(2)
    np.testing.assert_allclose(selection.information["theta"], [fine, rough], atol=error)
    np.testing.assert_allclose(
        selection.ranking["bits_lost"], [both - rough, both - fine], atol=error
    )


def test_copies_and_weaker_versions_are_redundant():
    rng = np.random.default_rng(0)
    mu = rng.normal(0, 3, N)
    data = rng.normal(mu[:, None], 1, (N, 25))
    mean = data.mean(axis=1)
    statistics = {
        "median": np.median(data, axis=1),
        "mean": mean,
        "sum": 25 * mean,
        "cube": mean**3,
        "max": data.max(axis=1),
        "sd": data.std(axis=1),
        "length": np.full(N, 25),
    }
    ranking = select({"mu": mu}, statistics).ranking
    assert ranking.index[ranking["role"] == "kept"].tolist() == ["mean"]
    assert set(ranking.index[ranking["role"] == "useless"]) == {"sd", "length"}
    assert ranking["resembles"].dropna().tolist() == ["mean"] * 4


def test_a_linear_combination_is_not_kept_beside_its_parts():
    rng = np.random.default_rng(0)
    a, b = rng.uniform(-1, 1, (2, N))
    plus, minus = rng.normal(a + b, 0.1), rng.normal(a - b, 0.1)
    selection = select({"a": a, "b": b}, {"plus": plus, "minus": minus, "both": plus + minus})
    assert len(selection.kept) == 2


@pytest.mark.parametrize(
    "simulate",
    [
        lambda rng, t: {"even": rng.normal(t**2, 0.3)},
        lambda rng, t: {"spread": rng.normal(0, np.exp(t))},
        lambda rng, t: {"even": rng.normal(t**2, 0.1), "sign": rng.normal(t, 1.5)},
        lambda rng, t: {"rough": rng.normal(t, 0.7), "even": rng.normal(t**2, 1.5)},
        lambda rng, t: {"shift": (z := rng.normal(0, 5, N)), "shifted": rng.normal(t + z, 0.2)},
        lambda rng, t: {f"x{i}": rng.normal(t, 1) for i in range(5)},
    ],
)
def test_keeps_statistics_that_inform_in_other_ways(simulate):
    rng = np.random.default_rng(0)
    theta = rng.standard_normal(N)
    useful = simulate(rng, theta)
    assert select({"theta": theta}, with_noise(rng, useful, 6)).kept == list(useful)


def test_tolerance_bounds_the_loss_over_many_weak_statistics():
    rng = np.random.default_rng(0)
    theta = rng.standard_normal(20_000)
    selection = select({"theta": theta}, rng.normal(theta[:, None], 2, (20_000, 40)), tolerance=0.1)
    widening = np.sqrt((1 + 40 / 4) / (1 + len(selection.kept) / 4))
    assert 1.05 < widening < 1.15


def test_units_order_and_failures_do_not_matter():
    rng = np.random.default_rng(0)
    rate, switch = rng.lognormal(0, 2, 3000), rng.integers(0, 2, 3000)
    useful = {"count": rng.poisson(10 * rate), "level": rng.normal(switch, 0.5)}
    statistics = pd.DataFrame(with_noise(rng, useful, 3)).astype(float)
    statistics.iloc[::50, 0] = np.nan
    plain = select({"rate": rate, "switch": switch}, statistics)
    scaled = statistics.iloc[:, ::-1] * [1e9, 1e-9, 3, 1e6, 1e-3]
    other = select({"switch": switch, "rate": rate * 1e-9}, scaled)
    assert plain.kept == other.kept[::-1] == ["count", "level"]
    pd.testing.assert_frame_equal(plain.information, other.information, check_like=True, atol=1e-5)


def as_dict(data):
    return {"spread": np.std(data), "middle": [np.mean(data), data[0]]}


@numba.njit
def compiled(data):
    return np.array([data.std(), data.mean()])


@pytest.mark.parametrize(
    ("summary", "name"),
    [(pmm.summaries.moments(), "mean"), (as_dict, "middle[0]"), (compiled, "statistic[1]")],
)
def test_the_pruned_summary_pickles_combines_and_samples(summary, name):
    model = toys.toy(summary=summary)
    selection = pmm.select_statistics(
        n_simulations=1000, model=model, random_seed=1, progressbar=False
    )
    pruned = pickle.loads(pickle.dumps(selection.summary))
    assert pruned.of(toys.DATA).to_dict() == {name: pytest.approx(toys.DATA.mean())}
    assert (pruned + pmm.summaries.zeros()).of(toys.DATA).index.tolist() == [name, "zeros"]
    table = pmm.reference_table(50, model=toys.toy(summary=pruned), progressbar=False)
    assert table.statistics.columns.tolist() == [name]
    assert np.abs(table.statistics[name] - table.parameters["mu"]).max() < 1.2


def test_near_finds_what_matters_around_a_fit():
    @pmm.batched
    def simulate(rng, theta):
        return rng.normal(np.c_[theta, np.tanh(10 * (theta - 2))], [0.3, 0.1])

    with pm.Model():
        pmm.ABC("y", simulate, pm.Normal("theta", 0, 20), observed=[2.0, 0.0])
        options = {"n_simulations": 4000, "random_seed": 1, "progressbar": False}
        broad = pmm.select_statistics(**options)
        local = pmm.select_statistics(near={"theta": np.linspace(1.9, 2.1, 200)}, **options)
    assert broad.kept == ["statistic[0]"]
    assert local.kept == ["statistic[0]", "statistic[1]"]


def test_names_a_parameter_that_nothing_informs_and_refuses_bad_input():
    rng = np.random.default_rng(0)
    a, b, noise = rng.standard_normal((3, 1000))
    table = pmm.ReferenceTable({"a": a, "b": b}, {"x": a + noise})
    with pytest.warns(pmm.MomentsWarning, match=r"anything about \['b'\]"):
        pmm.select_statistics(table)
    for options, message in [
        ({"var_names": "b"}, "None of the 1 statistics"),
        ({"var_names": ["c"]}, "must be among"),
        ({"tolerance": 5}, "tolerance must be"),
        ({"near": {"a": a}}, "not both"),
    ]:
        with pytest.raises(ValueError, match=message):
            pmm.select_statistics(table, **options)
    with pytest.raises(ValueError, match="at least 1,200 simulations"):
        select({"a": a}, rng.standard_normal((1000, 60)))
    with pytest.raises(TypeError, match="model="):
        pmm.select_statistics(pm.Model())
