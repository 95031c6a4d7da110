from concurrent.futures import ThreadPoolExecutor

import arviz as az
import numba
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import pymc_moments as pmm
from pymc_moments.model.graph import bind
from tests import toys

KINDS = [pmm.ABC, pmm.SyntheticLikelihood]


def estimates(model, mu=1.0, n_repeats=4000):
    return pmm.log_likelihood({"mu": mu}, n_repeats=n_repeats, model=model, random_seed=1)


@pytest.mark.parametrize("n_sim", [1, 5])
def test_abc_likelihood_averages_to_the_smoothed_density(n_sim):
    values = np.exp(estimates(toys.toy(kernel="gaussian", epsilon=0.3, n_sim=n_sim), mu=0.5))
    density = stats.norm.pdf(toys.DATA.mean(), 0.5, np.sqrt(1 / 25 + 0.09))
    toys.assert_mean([values], density * 0.3 * np.sqrt(2 * np.pi))


def test_synthetic_likelihood_approaches_the_density():
    values = estimates(toys.toy(kind=pmm.SyntheticLikelihood, n_sim=2000), n_repeats=200)
    toys.assert_mean([values], stats.norm.logpdf(toys.DATA.mean(), 1, 0.2), slack=1 / 2000)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 5),
        ({"distance": "manhattan"}, 7),
        ({"scale": [3, 1]}, np.sqrt(17)),
        ({"scale": {"b": 4, "a": 1}}, np.sqrt(10)),
        ({"distance": "mahalanobis", "scale": [[2, 1], [1, 2]]}, np.sqrt(26 / 3)),
        ({"distance": lambda sim, obs: np.abs(sim - obs).max()}, 4),
        ({"distance": pmm.batched(lambda sim, obs: (sim - obs)[:, 0]), "scale": 2}, 1.5),
    ],
)
def test_distances_and_scales(options, expected):
    model = toys.toy(
        lambda rng, mu: np.array([3.0, 4.0]) + 0 * rng.normal(),
        lambda x: {"a": x[0], "b": x[1]},
        observed=np.zeros(2),
        kernel="laplace",
        epsilon=1,
        **options,
    )
    assert -estimates(model, n_repeats=1) == pytest.approx(expected)


def test_log_likelihood_takes_natural_or_transformed_values_and_constants():
    with pm.Model():
        sigma = pm.HalfNormal("sigma")
        pmm.ABC(
            "y",
            lambda rng, s, n: s * n * n,
            2 * sigma,
            100,
            observed=0,
            kernel="laplace",
            epsilon=1,
        )
        assert pmm.log_likelihood({"sigma": 3}) == -60_000
        assert pmm.log_likelihood({"sigma_log__": np.log(3)}) == pytest.approx(-60_000)
        with pytest.raises(ValueError, match="needs a value for 'sigma'"):
            pmm.log_likelihood({"mu": 3})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilon": -1}, "epsilon.*-1"),
        ({"epsilon": np.nan}, "epsilon.*nan"),
        ({"epsilon": [1, 2]}, "use scale"),
        ({"epsilon": 0, "kernel": "gaussian"}, "above 0"),
        ({"kernel": "normal"}, "Choose from"),
        ({"distance": "l2"}, "Choose from"),
        ({"scale": [1, 2, 3]}, "3 values for 1 statistic"),
        ({"scale": 0}, "positive"),
        ({"n_sim": 0}, "n_sim"),
        ({"n_sim": 10**9}, "the limit is"),
        (
            {"kind": pmm.SyntheticLikelihood, "summary": None, "observed": np.ones(50_000)},
            "limit is",
        ),
        ({"record": "both"}, "Choose from"),
        ({"observed": None}, "must be data"),
        ({"observed": ["a", "b"]}, "not an array of numbers"),
        ({"dims": ("a", "b")}, "do not fit"),
        (
            {"observed": [1, np.nan], "summary": lambda x: {"level": x.mean()}},
            "'level'.* not finite",
        ),
        (
            {"kind": pmm.SyntheticLikelihood, "summary": None, "n_sim": 20},
            "n_sim=20.*25 statistics",
        ),
    ],
)
def test_bad_options_are_refused_where_they_are_given(options, message):
    with pytest.raises(ValueError, match=message):
        toys.toy(**options)


def test_negative_distance():
    with pytest.raises(ValueError, match="never be negative"):
        estimates(toys.toy(epsilon=1, distance=lambda sim, obs: sim - obs))


@pytest.mark.parametrize("kind", KINDS)
def test_dist_is_refused_so_no_mixture_can_hold_it(kind):
    with pytest.raises(TypeError, match=r"pm\.Mixture"):
        kind.dist(toys.simulate, 0.0)


def observed_statistics(model):
    return bind(model, model["y"]).simulation.observed


@pytest.mark.parametrize(
    "observed",
    [
        [1, None, 3],
        np.array([1, np.nan, 3], dtype="float32"),
        np.ma.masked_equal([1, -9, 3], -9),
        pd.Series([1, None, 3], dtype="Int64"),
        pd.DataFrame({"a": [1, None, 3]}),
    ],
)
def test_missing_cells_reach_the_summary(observed):
    model = toys.toy(toys.simulate, np.nanmean, observed=observed)
    assert observed_statistics(model) == [2]
    assert [rv.name for rv in model.free_RVs] == ["mu"]


@pytest.mark.parametrize(("wrap", "ddof"), [(np.asarray, 0), (pd.Series, 1)])
def test_observed_series_takes_the_form_that_the_simulator_returns(wrap, ddof):
    model = toys.toy(
        lambda rng, mu: wrap(toys.simulate(rng, mu)),
        lambda x: x.var(),
        observed=pd.Series(toys.DATA),
    )
    assert observed_statistics(model) == pytest.approx(toys.DATA.var(ddof=ddof))


def test_data_frames_keep_their_columns():
    def simulate(rng, mu):
        return pd.DataFrame({"a": [mu, mu], "b": rng.normal(size=2)})

    frame = pd.DataFrame({"a": [1, 3], "b": [0, 0]})
    model = toys.toy(simulate, lambda d: d["a"].mean(), observed=frame, kernel="laplace", epsilon=1)
    assert estimates(model, mu=5, n_repeats=1) == -3


def test_counts_stay_integers_after_set_data():
    with pm.Model() as model:
        data = pm.Data("data", np.array([0, 1, 1]))
        pmm.ABC(
            "y", toys.simulate, pm.Normal("mu"), summary=lambda x: np.bincount(x)[1], observed=data
        )
        pm.set_data({"data": np.array([1, 1, 1, 1])})
    assert observed_statistics(model) == [4]


@pytest.mark.parametrize("kind", KINDS)
def test_predictive_draws_follow_dims_and_set_data(kind):
    with pm.Model(coords={"unit": ["a", "b", "c"]}) as model:
        x = pm.Data("x", [1.0, 2.0, 3.0], dims="unit")
        slope = pm.Normal("slope")
        kind(
            "y", lambda rng, b, x: rng.normal(b * x, 0.1), slope, x, observed=[1, 2, 3], dims="unit"
        )
        pm.set_data({"x": [5.0, 6.0]}, coords={"unit": ["d", "e"]})
        first, second = pm.draw([slope, model["y"]], 500, random_seed=1)
        pm.set_data({"x": [1.0, 2.0, 3.0]}, coords={"unit": ["a", "b", "c"]})
        prior = pm.sample_prior_predictive(5, random_seed=1)
    toys.assert_moments([second - np.outer(first, [5, 6])], 0, 0.1)
    assert prior.prior_predictive["y"].dims == ("chain", "draw", "unit")
    assert f"y\n~\n{kind.__name__}" in pm.model_to_graphviz(model).source
    assert f"{kind.__name__}(slope, " in model.str_repr()


def test_ragged_data_need_record_summary():
    def build(**options):
        with pm.Model() as model:
            rate = pm.Gamma("rate", 2, 0.5)
            pmm.ABC(
                "y",
                lambda rng, r: rng.random(rng.poisson(r)),
                rate,
                summary=lambda t: {"count": len(t)},
                observed=np.ones(6),
                epsilon=0,
                **options,
            )
        return model

    with pytest.raises(ValueError, match="record='summary'"):
        pm.sample_prior_predictive(20, model=build(), random_seed=1)
    model = build(record="summary")
    idata = toys.sample(model)
    toys.assert_moments(idata.posterior["rate"], 8 / 1.5, np.sqrt(8) / 1.5)
    predictive = pm.sample_posterior_predictive(
        idata, model=model, random_seed=1, progressbar=False
    )
    toys.assert_mean(predictive.posterior_predictive["y"].sel(y_statistic="count"), 8 / 1.5)
    assert idata.observed_data["y"] == 6


def test_recorded_summary_follows_set_data_and_observe():
    with pm.Model() as model:
        data = pm.Data("data", toys.DATA)
        pmm.ABC(
            "y", toys.simulate, pm.Normal("mu"), summary=np.mean, observed=data, record="summary"
        )
        pm.set_data({"data": np.full(25, 4.0)})
    assert observed_statistics(model) == [4]
    assert observed_statistics(pm.observe(model, {"y": np.array([7.0])})) == [7]


def test_do_fixes_a_parameter():
    with pm.Model() as model:
        a, b = pm.Normal("a", 0, 3), pm.Normal("b")
        pmm.ABC(
            "y",
            toys.simulate_batch,
            a + b,
            summary=toys.mean_batch,
            observed=toys.DATA,
            kernel="gaussian",
            epsilon=0.2,
        )
    idata = toys.sample(pm.do(model, {"b": 2.0}))
    toys.assert_moments(idata.posterior["a"], *toys.normal_posterior(toys.DATA.mean() - 2, 0.08))


def test_edited_numba_simulator_runs_its_new_code():
    for shift in (0.0, 100.0):
        namespace = {}
        exec(f"def simulate(rng, mu): return {shift} + 0 * rng.normal()", namespace)
        model = toys.toy(
            numba.njit(namespace["simulate"]), None, observed=0.0, kernel="laplace", epsilon=1
        )
        assert pm.draw(model["y"]) == shift
        assert estimates(model, n_repeats=1) == -shift


@pytest.mark.parametrize(
    "foreign",
    [
        lambda: pm.sample(5, tune=5, step=pm.Metropolis(), cores=1, quiet=True),
        lambda: pm.sample(5, tune=5, step=pm.Slice(), cores=1, quiet=True),
        lambda: pm.sample(5, tune=5, step=pm.NUTS(), cores=1, quiet=True),
        lambda: pm.sample_smc(50, chains=1, cores=1, progressbar=False),
        lambda: pm.fit(5, progressbar=False),
        lambda: pm.find_MAP(progressbar=False),
        lambda: pm.logp(pm.modelcontext(None)["y"], toys.DATA).eval({"mu": 0.0}),
    ],
    ids=["Metropolis", "Slice", "NUTS", "SMC", "ADVI", "MAP", "logp"],
)
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*gradient:UserWarning")
def test_foreign_samplers_are_refused(foreign):
    with toys.toy(epsilon=0.1), pytest.raises(Exception, match=r"\(mu\).*pmm\.ABCMetropolis"):
        foreign()


def test_pointwise_log_likelihood_and_loo_are_refused():
    with toys.toy(epsilon=0.2) as model:
        pm.Normal("other")
        step = pmm.ABCMetropolis()
    idata = toys.sample(model, 20, tune=20, step=step)
    fixed = pm.do(model, {"mu": 0.0})
    assert "other" in toys.sample(fixed, 20, tune=20).posterior
    for fitted in (model, fixed):
        with pytest.raises(NotImplementedError, match="not pointwise observations"):
            pm.compute_log_likelihood(idata, model=fitted, progressbar=False)
    with pytest.raises(TypeError, match=r"log.likelihood"):
        az.loo(idata)


def old_model(**options):
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 3, initval=0.5)
        pm.Simulator(
            "y", lambda rng, mu, size: rng.normal(mu, 1, size), mu, observed=toys.DATA, **options
        )
    return model


class TestFromSimulator:
    def test_posterior_is_right(self):
        old = old_model(sum_stat="mean", epsilon=0.1)
        new = pmm.from_simulator(old)
        toys.assert_moments(toys.sample(new).posterior["mu"], *toys.toy_posterior(0.1))
        assert old.initial_point() == new.initial_point() == {"mu": 0.5}

    @pytest.mark.parametrize(
        "options",
        [
            {"epsilon": 2.0},
            {"sum_stat": "sort", "distance": "laplace", "epsilon": np.linspace(1, 2, 25)},
            {"sum_stat": "median", "epsilon": 0.5},
            {"sum_stat": lambda x: np.quantile(x, [0.2, 0.8]), "epsilon": [0.5, 1.0]},
            {"distance": lambda epsilon, a, b: -((a - b) ** 4) / epsilon, "epsilon": 3.0},
        ],
    )
    @pytest.mark.filterwarnings("ignore:Numba will use object mode")
    def test_likelihood_equals_pymcs(self, options):
        with pm.Model() as old:
            mu = pm.Normal("mu")
            pm.Simulator(
                "y",
                lambda rng, mu, size: mu + np.linspace(1, 0, size[0]),
                mu,
                observed=toys.DATA,
                **options,
            )
        expected = old.compile_logp(old["y"], mode="FAST_COMPILE")({"mu": 0.3})
        assert estimates(pmm.from_simulator(old), 0.3, 1)[0] == pytest.approx(expected)

    def test_unconverted_model_is_refused(self):
        with old_model(), pytest.raises(ValueError, match=r"pmm\.from_simulator"):
            pmm.ABCMetropolis()


def test_log_likelihood_is_the_same_on_an_executor():
    options = {"n_repeats": 5, "model": toys.toy(kind=pmm.SyntheticLikelihood), "random_seed": 1}
    with ThreadPoolExecutor(2) as threads:
        found = pmm.log_likelihood({"mu": 1.0}, executor=threads, **options)
    np.testing.assert_array_equal(found, pmm.log_likelihood({"mu": 1.0}, **options))
