"""Each synthetic-likelihood estimator, through the pilot run and the chains."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_moments as pmm
from tests import toys
from tests.toys import assert_moments, grid_moments, normal_posterior, sample, toy


def synthetic(simulator, observed, **options):
    return toy(simulator, None, pmm.SyntheticLikelihood, observed, **options)


def recorded(idata, name):
    """Return a setting, which must be the same in every chain and draw."""
    values = np.array(idata.sample_stats[f"synthetic_{name}"].values.tolist())
    assert (values == values[0, 0]).all()
    return values[0, 0]


def repeated(count, sd=1.0):
    return pmm.batched(lambda rng, mu: mu[:, None] + sd * rng.standard_normal((len(mu), count)))


def test_unbiased_posterior_is_exact_with_five_simulations_under_a_wide_prior():
    # The plain estimator would be 9% too wide, and this one is zero on 99.9% of the prior.
    idata = sample(synthetic(toys.noisy(1e-3), 1.0, estimator="unbiased", n_sim=5), 4000)
    assert_moments(idata.posterior["mu"], *normal_posterior(1.0, 1e-6))


def test_shrinkage_works_with_fewer_simulations_than_statistics_in_any_units():
    k = 24
    units = np.geomspace(1e-9, 1e9, k)

    @pmm.batched
    def simulate(rng, mu):
        shared = mu + rng.standard_normal(len(mu))
        return units * (shared[:, None] + 0.1 * rng.standard_normal((len(mu), k)))

    # Taken as independent, these statistics would give a posterior five times too narrow.
    observed = units * (1 + 0.05 * np.linspace(-1, 1, k))
    idata = sample(synthetic(simulate, observed, estimator="shrinkage", n_sim=22))
    assert recorded(idata, "penalty") == 1
    mean, sd = normal_posterior(1.0, 1 + 0.01 / k)
    toys.assert_mean(idata.posterior["mu"], mean)
    # Estimating the mean from 22 simulations adds 1/22 to the variance.
    toys.assert_mean((idata.posterior["mu"] - mean) ** 2, sd**2, slack=sd**2 / 22)


def test_shrinkage_backs_off_where_correlations_hold_the_information():
    """No axes decorrelate an ellipse that turns, so any penalty gives the posterior false tails."""
    observed = np.random.default_rng(0).normal(size=(4, 2)) * [1, 0.3]

    def turned(angle):
        cos, sin = np.cos(angle), np.sin(angle)
        return np.moveaxis(np.array([[cos, sin], [-sin, cos]]), -1, 0)

    @pmm.batched
    def simulate(rng, angle):
        return rng.standard_normal((len(angle), 4, 2)) * [1, 0.3] @ turned(angle)

    def model(**options):
        with pm.Model() as built:
            angle = pm.Uniform("angle", -np.pi / 2, np.pi / 2)
            pmm.SyntheticLikelihood(
                "y", simulate, angle, observed=observed, estimator="shrinkage", **options
            )
        return built

    with model(penalty=0.5), pytest.warns(pmm.MomentsWarning, match="shrinkage distorts"):
        pmm.SyntheticMetropolis()
    idata = sample(model(n_sim=200), 600)
    grid = np.linspace(-np.pi / 2, np.pi / 2, 2001)
    density = stats.norm.pdf(observed @ turned(grid).mT, 0, [1, 0.3]).prod(axis=(1, 2))
    mean, sd = grid_moments(grid, density)
    assert recorded(idata, "penalty") == 0
    assert_moments(idata.posterior["angle"], mean, sd)


def test_semiparametric_posterior_follows_a_skewed_statistic():
    simulate = pmm.batched(lambda rng, mu: mu + rng.gamma(3, 0.2, len(mu)))
    draws = sample(synthetic(simulate, 1.0, estimator="semiparametric")).posterior["mu"]
    grid = np.linspace(-6, 1, 2001)
    density = stats.gamma.pdf(1 - grid, 3, scale=0.2) * stats.norm.pdf(grid, 0, 3)
    mean, sd = grid_moments(grid, density)
    assert_moments(draws, mean, sd)
    # The exact share is 42%, where a normal density gives 50%.
    toys.assert_mean(draws < mean, density[grid < mean].sum() / density.sum(), slack=0.015)


def test_robust_posterior_ignores_wild_simulations():
    @pmm.batched
    def simulate(rng, mu):
        return np.where(rng.random(len(mu)) < 0.01, 50, rng.normal(mu, 0.2))

    draws = sample(synthetic(simulate, 1.0, estimator="robust", n_sim=200)).posterior["mu"]
    # The plain estimator would see a standard deviation near 5.
    assert_moments(draws, *normal_posterior(1.0, 0.04))


def test_inflation_names_and_discounts_a_statistic_that_cannot_be_matched():
    observed = np.array([1.2, 0.4, 31.0, 1.5, 0.9])
    model = synthetic(repeated(5), observed, estimator="inflated", n_sim=200)
    with pytest.warns(pmm.MomentsWarning, match=r"cannot match.*: 'statistic\[2\]' \([\d.]+\)\."):
        idata = sample(model)
    inflation = recorded(idata, "inflation")
    np.testing.assert_allclose(inflation, [0, 0, 30, 0, 0], rtol=0.05)
    precisions = 1 / (1 + inflation**2)
    pooled = np.average(observed, weights=precisions)
    assert_moments(idata.posterior["mu"], *normal_posterior(pooled, 1 / precisions.sum()))


def test_inflation_takes_no_side_between_two_statistics():
    model = synthetic(repeated(2, 0.1), [-1.0, 1.0], estimator="inflated")
    with pytest.warns(pmm.MomentsWarning, match=r"(statistic.*){3}"):
        draws = sample(model, 300).posterior["mu"]
    assert draws.quantile(0.025) < -1 < 1 < draws.quantile(0.975)


def test_inflation_leaves_a_right_model_alone_under_a_wide_prior():
    observed = 1 + 1e-3 * np.array([0.2, -1.6, 0.5])
    idata = sample(synthetic(repeated(3, 1e-3), observed, estimator="inflated", n_sim=200))
    assert not recorded(idata, "inflation").any()
    assert_moments(idata.posterior["mu"], *normal_posterior(observed.mean(), 1e-6 / 3))


def test_log_likelihood_runs_the_pilot_for_what_must_be_learned():
    covariance = 0.9 + 0.1 * np.eye(3)
    simulate = pmm.batched(
        lambda rng, mu: mu[:, None] + rng.multivariate_normal(np.zeros(3), covariance, len(mu))
    )
    model = synthetic(simulate, np.zeros(3), estimator="shrinkage", penalty=1, n_sim=400)
    values = pmm.log_likelihood({"mu": 0.0}, n_repeats=100, model=model, random_seed=1)
    exact = stats.multivariate_normal.logpdf(np.zeros(3), cov=covariance)
    assert abs(values.mean() - exact) < toys.SIGMAS * values.std() / 10


@pytest.mark.filterwarnings("ignore:Dropped the statistics")
@pytest.mark.parametrize("estimator", ["shrinkage", "inflated"])
def test_learning_copes_with_failures_copies_and_constants(estimator):
    @pmm.batched
    def simulate(rng, mu):
        value = np.where(rng.random(len(mu)) < 0.2, np.nan, rng.normal(mu, 0.5))
        return np.c_[value, 2 * value, 0 * value + 7, rng.normal(size=len(mu))]

    model = synthetic(simulate, [1.0, 2.0, 7.0, 0.0], estimator=estimator, n_sim=100)
    draws = sample(model, 200, chains=1).posterior["mu"]
    assert_moments(draws, *normal_posterior(1.0, 0.25))


def test_small_pilots_keep_to_their_budget_or_are_refused():
    with synthetic(repeated(3), np.zeros(3), estimator="shrinkage"):
        assert pmm.SyntheticMetropolis(pilot_simulations=10_000).n_pilot_simulations <= 10_000
        with pytest.raises(ValueError, match=r"Use pilot_simulations=48000"):
            pmm.SyntheticMetropolis(pilot_simulations=2000)


@pytest.mark.parametrize(
    ("k", "options", "message"),
    [
        (3, {"estimator": "shrunk"}, "'shrunk' is unknown.*'shrinkage'"),
        (3, {"penalty": 0.5}, "needs estimator='shrinkage'"),
        (3, {"estimator": "shrinkage", "penalty": 0}, "above 0 and at most 1"),
        (3, {"estimator": "shrinkage", "penalty": np.nan}, "above 0 and at most 1"),
        (3, {"estimator": "unbiased", "n_sim": 6}, "n_sim=6.*unbiased.*3 statistics"),
        (30, {"n_sim": 20}, "'shrinkage' needs fewer"),
        (301, {"estimator": "shrinkage"}, "at most 300 statistics"),
    ],
)
def test_bad_options_are_refused(k, options, message):
    with pytest.raises(ValueError, match=message):
        synthetic(repeated(k), np.zeros(k), **options)
