import pickle

import numpy as np
import pymc as pm
import pytest

import pymc_moments as pmm
from benchmarks import learned_summaries as benchmark
from tests import toys


def learn(parameters, statistics, **options):
    return pmm.learn_summary(pmm.ReferenceTable(parameters, statistics), random_seed=1, **options)


@pytest.fixture(scope="module")
def from_raw_data():
    options = {"n_simulations": 20_000, "random_seed": 1, "progressbar": False}
    return pmm.learn_summary(method="linear", model=toys.toy(summary=None), **options)


def test_a_linear_summary_gives_the_exact_posterior(from_raw_data):
    assert from_raw_data.names == ("learned.mu",)
    assert from_raw_data.explained.item() == pytest.approx(9 / 9.04, abs=1e-3)
    idata = toys.sample_abc(toys.toy(summary=pickle.loads(pickle.dumps(from_raw_data))), 1000)
    toys.assert_moments(idata.posterior["mu"], *toys.toy_posterior())


def test_it_runs_in_a_synthetic_likelihood_with_a_plain_simulator(from_raw_data):
    model = toys.toy(toys.simulate, from_raw_data, pmm.SyntheticLikelihood, n_sim=2000)
    centre = toys.DATA.mean()
    near, far = (
        pmm.log_likelihood({"mu": mu}, model=model, random_seed=1).item()
        for mu in (centre, centre + 0.4)
    )
    assert near - far == pytest.approx(2, abs=0.4)


def test_the_network_learns_what_a_line_cannot():
    rng = np.random.default_rng(0)
    sd = rng.uniform(0.5, 3, 5000)
    data = sd[:, None] * rng.standard_normal((5000, 4))
    with pytest.raises(ValueError, match=r"learned nothing.*method='network'"):
        learn({"sd": sd}, data, method="linear")
    summary = pickle.loads(pickle.dumps(learn({"sd": sd}, data)))
    fresh = rng.uniform(0.5, 3, (1000, 1)) * rng.standard_normal((1000, 4))
    grid = np.linspace(0.5, 3, 200)
    density = np.exp(-(fresh**2).sum(axis=1, keepdims=True) / (2 * grid**2)) / grid**4
    assert np.corrcoef(summary(fresh)[:, 0], density @ grid / density.sum(axis=1))[0, 1] > 0.97
    np.testing.assert_allclose(summary.of(fresh[7]), summary(fresh)[7], atol=1e-5)


def test_mirrored_modes_get_a_statistic_though_the_mean_is_zero():
    rng = np.random.default_rng(0)
    theta = rng.uniform(-2, 2, 3000)
    summary = learn(
        {"theta": theta}, np.c_[rng.normal(theta**2, 0.1), rng.random(3000)], method="linear"
    )
    assert summary.names == ("learned.theta^2",)
    assert summary.explained.item() > 0.98


def test_units_heavy_tails_and_failures():
    rng = np.random.default_rng(0)
    rate = rng.lognormal(0, 3, 3000)
    statistics = np.c_[rate * rng.lognormal(0, 0.1, 3000), rng.standard_cauchy(3000), np.ones(3000)]
    plain = learn({"rate": rate}, statistics, method="linear")
    units = np.array([1e9, 1e-9, 5])
    scaled = learn({"rate": rate * 1e-6}, statistics * units, method="linear")
    assert plain.explained["learned.rate"] > 0.99
    np.testing.assert_allclose(scaled(statistics * units), plain(statistics), atol=1e-6)
    values = plain([[np.inf, 0, 1], [1, np.nan, 1], [0, 1e300, 1]])
    assert np.isfinite(values[:, 0]).tolist() == [False, False, True]


def test_only_the_simulators_parameters_are_learned_and_misses_are_named():
    @pmm.batched
    def simulate(rng, effects):
        return rng.normal(effects[:, :2], 0.1)

    with pm.Model():
        pm.Normal("unrelated")
        pmm.ABC("y", simulate, pm.Normal("effects", shape=3), observed=[0.0, 1.0])
        with pytest.warns(pmm.MomentsWarning, match=r"nothing about \['effects\[2\]'\]"):
            summary = pmm.learn_summary(
                method="linear", n_simulations=2000, random_seed=1, progressbar=False
            )
    assert summary.names == ("learned.effects[0]", "learned.effects[1]")


@pytest.mark.slow
def test_a_network_beats_the_raw_series_of_a_moving_average():
    case = benchmark.MA2.using(benchmark.MA2.simulator, None)
    series = case.simulator(np.random.default_rng(1), *np.tile(case.truth, (4, 1)).T)
    with case.model():
        table = pmm.reference_table(30_000, random_seed=2, progressbar=False)
        learned = pmm.learn_summary(random_seed=1, progressbar=False)
    exact = benchmark.exact_posteriors(series)
    raw, network = (benchmark.errors(s, table, series, exact) for s in (np.asarray, learned))
    assert np.all(np.less(network, raw))
