"""Synthetic likelihoods of counts, point masses and ties, however they are written down."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_moments as pmm
from pymc_moments.model.synthetic import ESTIMATORS
from pymc_moments.numerics import copula, discrete, ruler, synthetic
from tests.toys import SIGMAS, assert_mean, assert_moments, grid_moments, normal_posterior, sample


def model_of(simulate, observed, mean, sd, **options):
    with pm.Model() as model:
        x = pm.Normal("x", mean, sd)
        pmm.SyntheticLikelihood("y", pmm.batched(simulate), x, observed=observed, **options)
    return model


def draws(*arguments, **options):
    return sample(model_of(*arguments, **options), 400, tune=100).posterior["x"]


def settled(model, **options):
    with model:
        (likelihood,) = pmm.SyntheticMetropolis(**options).problem.likelihoods
    return likelihood


@pytest.mark.parametrize(
    "rounded",
    [lambda y: y.round(3), np.float32, lambda y: np.nextafter(y, 9)],
    ids=["typed", "float32", "last bit"],
)
def test_rounded_data_keep_their_point_mass(rounded):
    def logged(rng, x):
        return np.log(rng.poisson(np.exp(x)) + 0.5)

    exact = np.log([0.5])
    np.testing.assert_allclose(draws(logged, rounded(exact), -2, 2), draws(logged, exact, -2, 2))


@pytest.mark.parametrize(
    ("values", "observed"),
    [([0, 3000], 1), ([0, 3000], 2999), ([0, 900.7, 1200.1], 0.01), ([0, 1, 2, 3, 4], 2.5)],
)
def test_a_value_between_the_simulated_ones_is_no_rounding(values, observed):
    pooled = np.repeat(values, 50)[:, None].astype(float)
    assert ruler.unrounded(pooled, np.array([observed], float)) == observed


@pytest.mark.filterwarnings("ignore:Dropped the statistics")
def test_coarsely_rounded_shares_keep_the_point_mass_of_an_absent_type():
    def shares(rng, x):
        rare = special.expit(x)
        return rng.multinomial(10_000, np.c_[np.outer(1 - rare, [0.5, 0.3, 0.2]), rare]) / 10_000

    likelihood = settled(model_of(shares, [0.501, 0.301, 0.199, 0], -9, 2))
    absent = shares(np.random.default_rng(0), np.full(100, -30.0))
    assert np.isfinite(likelihood.outcomes(absent[None]))


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_a_count_and_its_total_weight_may_come_in_either_order(order):
    def catch(rng, x):
        count = rng.poisson(8, len(x))
        return np.c_[count, rng.normal(count * x, 0.3 * np.sqrt(count))][:, order]

    mean, sd = normal_posterior(0.5, 0.3**2 / 8, prior_sd=2)
    assert_moments(draws(catch, np.array([8, 84])[order], 10, 2, n_sim=200), 10 + mean, sd)


def cohort(rng, x):
    """Cases in a large cohort of uncertain size, and some late ones."""
    return np.c_[rng.poisson(rng.gamma(25, 4e6, len(x))), rng.poisson(np.exp(x))]


def claims(rng, x):
    """Simulate the amounts paid early and late."""
    return rng.gamma(2 * rng.poisson(np.c_[np.full(len(x), 300), np.exp(x)]), 500.0)


@pytest.mark.parametrize(("increments", "first"), [(cohort, 1e8), (claims, 3e5)])
def test_cumulative_totals_give_the_posterior_of_their_increments(increments, first):
    totals = draws(lambda rng, x: increments(rng, x).cumsum(axis=1), [first, first], -3, 3)
    np.testing.assert_allclose(totals, draws(increments, [first, 0], -3, 3), rtol=1e-6)


def test_a_rounded_total_is_still_the_sum_of_its_parts():
    def parts_and_total(rng, x):
        parts = rng.gamma(50, 20, (len(x), 2))
        return np.c_[parts, parts.sum(axis=1) + claims(rng, x)[:, 1]]

    likelihood = settled(model_of(parts_and_total, [1000.123, 999.333, 1999.457], -3, 3))
    no_claims = parts_and_total(np.random.default_rng(0), np.full(100, -30.0))
    assert np.isfinite(likelihood.outcomes(no_claims[None]))


@pytest.mark.filterwarnings("ignore:Dropped the statistics")
@pytest.mark.parametrize("unit", [1e-5, 1e3])
def test_a_count_that_the_pilot_never_sees_vary_has_no_units(unit):
    def measured_and_rare(rng, x):
        return np.c_[rng.normal(x), rng.poisson(np.exp(x - 30)) * unit]

    likelihood = settled(model_of(measured_and_rare, [0.5, 0], 0, 1))
    samples = np.tile(measured_and_rare(np.random.default_rng(0), np.zeros(50)), (2, 1, 1))
    samples[1, samples[1, :, 0].argsort()[25], 1] = unit
    none, stray = likelihood.outcomes(samples)
    assert np.exp(stray - none) == pytest.approx(1, abs=1 / 50)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_every_estimator_gives_a_rare_count_of_zero_a_probability_near_one(estimator):
    def measured_and_rare(rng, x):
        return np.c_[rng.normal(x, 0.5), rng.poisson(0.02 * np.exp(x))]

    grid = np.linspace(-5, 5, 2000)
    exact = stats.norm.pdf(grid) * stats.norm.pdf(0, grid, 0.5) * np.exp(-0.02 * np.exp(grid))
    found = draws(measured_and_rare, [0, 0], 0, 1, estimator=estimator, n_sim=200)
    assert_moments(found, *grid_moments(grid, exact))


@pytest.mark.parametrize("rate", [0.2, 0.3, 0.5])
def test_kernel_density_of_no_events_is_near_its_probability(rate):
    counts = np.random.default_rng(0).poisson(rate, (1, 100_000, 1)).astype(float)
    # Smoothing lends it up to an eighth of the probability of one event.
    excess = np.exp(copula.semiparametric(counts, np.zeros(1)) + rate) - 1
    assert abs(excess) < rate / 8 + SIGMAS * np.sqrt(np.expm1(rate) / 100_000)


def test_shrinkage_keeps_a_point_mass_out_of_the_other_statistics():
    samples = np.random.default_rng(0).normal(size=(3, 50, 2)) * [1, 0]
    mixing, observed = np.array([[1.0, 0.5], [-0.5, 2.0]]), np.array([0.3, 0])
    found = synthetic.shrunk(samples, observed, mixing, 0)
    np.testing.assert_allclose(found, synthetic.gaussian(samples, observed))


def test_flooring_a_covariance_is_widening_its_sample_in_any_order():
    rng = np.random.default_rng(0)
    samples = rng.poisson([9, 0.05, 0.1, 0.3], (5, 200, 4)) @ np.triu(np.ones((4, 4)))
    samples[..., 0] += rng.normal(0, 0.1, (5, 200))
    stepped, order = np.array([False, True, True, True]), [2, 0, 3, 1]
    wide, narrow = discrete.widened(samples, stepped)
    assert narrow.any()
    np.testing.assert_allclose(
        discrete.floored(synthetic.mean_and_covariance(samples)[1], stepped),
        synthetic.mean_and_covariance(wide)[1],
    )
    np.testing.assert_allclose(
        discrete.widened(samples[..., order], stepped[order])[0], wide[..., order], atol=1e-9
    )


def test_the_large_counts_of_a_prior_do_not_blur_the_zeros_of_a_survey():
    @pmm.batched
    def sites(rng, occupancy, x):
        occupied = rng.random((len(x), 10)) < occupancy[:, None]
        return occupied * rng.poisson(np.exp(x)[:, None], occupied.shape)

    counts = np.array([0, 3, 0, 0, 2, 0, 4, 0, 0, 2])
    with pm.Model() as model:
        priors = pm.Uniform("occupancy"), pm.Normal("x", 3, 1.5)
        pmm.SyntheticLikelihood("y", sites, *priors, observed=counts, n_sim=200)
    occupancy, x = (a.ravel() for a in np.meshgrid(np.linspace(0, 1, 200), np.linspace(-3, 5, 200)))
    exact = stats.norm.pdf(x, 3, 1.5)
    for count in counts:
        exact *= occupancy * stats.poisson.pmf(count, np.exp(x)) + (1 - occupancy) * (count == 0)
    found = sample(model, 400, tune=100).posterior["occupancy"]
    assert_mean(found, grid_moments(occupancy, exact)[0])


@pytest.mark.parametrize("seed", range(3))
def test_a_logged_count_gets_the_step_that_it_has_at_the_data(seed):
    def logged(rng, x):
        return np.log1p(rng.poisson(np.exp(x)))

    likelihood = settled(model_of(logged, np.log1p(2e5), 8, 2.5), pilot_seed=seed)
    # A sample that hardly varies is widened until the observed value has probability 1.
    sample = np.log1p(2e5 + np.r_[-1, 1, np.zeros(48)])
    assert np.exp(likelihood.outcomes(sample[None, :, None])) == pytest.approx(2e5, rel=0.01)


def test_counts_far_from_the_data_give_no_step():
    counts = np.random.default_rng(0).poisson(2, (24, 100))
    assert ruler.step_of(np.log1p(counts), np.log1p(2e5)) == 0
    assert ruler.step_of(counts, counts.max() + 3) == 1


def test_a_common_ratio_of_counts_is_no_point_mass():
    rng = np.random.default_rng(0)
    totals = rng.poisson(30, (24, 100)) + 1
    assert ruler.step_of(rng.binomial(totals, 0.5) / totals, 0.5) < 1 / 60
