"""The synthetic-likelihood formulas, against densities and independent calculations."""

from functools import partial

import numpy as np
import pytest
from scipy import integrate, stats

from pymc_moments.numerics import copula, mismatch, synthetic, whitening
from tests.toys import SIGMAS

COVARIANCE = np.array([[1.0, 0.6, -0.3], [0.6, 2.0, 0.4], [-0.3, 0.4, 0.5]])
OBSERVED = np.array([0.8, -0.5, -0.9])
MIXING = np.array([[1.0, 0.3, 0.0], [-0.5, 2.0, 0.1], [0.2, 0.0, 0.7]])


def normal(*shape, covariance=COVARIANCE, seed=0):
    return np.random.default_rng(seed).multivariate_normal([0] * len(covariance), covariance, shape)


def learned_shrinkage(statistics, observed):
    fit = whitening.fit_whitening(list(statistics))
    return synthetic.shrunk(statistics, observed, fit.matrix, 0.7)


def learned_inflation(statistics, observed):
    inflation = mismatch.fit_inflation(list(statistics), observed)
    assert inflation.any()
    return synthetic.inflated(statistics, observed, inflation)


FIXED = [synthetic.unbiased, synthetic.robust, copula.semiparametric, mismatch.forgiving]
ALL = [*FIXED, learned_shrinkage, learned_inflation]
FAR = np.array([0.8, 9.0, -0.9])


@pytest.mark.parametrize("estimator", ALL)
def test_units_and_origins_do_not_matter(estimator):
    statistics, units, origins = normal(8, 200), np.array([1e-9, -3, 1e9]), np.array([1e-7, 50, 0])
    found = estimator(statistics * units + origins, FAR * units + origins)
    expected = estimator(statistics, FAR)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(found + np.log(np.abs(units)).sum(), expected, rtol=1e-6)


@pytest.mark.parametrize("estimator", ALL)
def test_constant_statistics_are_point_masses(estimator):
    statistics = normal(8, 200)
    padded = np.insert(statistics, 1, 0.1, axis=2)
    # The limit on surprises grows a little with the number of statistics.
    tolerance = 0.05 if estimator is mismatch.forgiving else 1e-9
    found = estimator(padded, np.insert(FAR, 1, 0.1))
    np.testing.assert_allclose(found, estimator(statistics, FAR), rtol=tolerance)
    assert (estimator(padded, np.insert(FAR, 1, 0.2)) == -np.inf).all()


@pytest.mark.parametrize("estimator", FIXED)
def test_order_and_batching_do_not_matter_and_a_singular_row_spoils_no_other(estimator):
    statistics = normal(4, 200)
    alone = [estimator(rows[None, ::-1, ::-1], FAR[::-1])[0] for rows in statistics[:3]]
    statistics[3, :, 0] = statistics[3, :, 2]
    before = statistics.copy()
    found = synthetic.log_synthetic_likelihood(estimator, statistics, FAR, 7)
    np.testing.assert_allclose(found, [*alone, -np.inf], rtol=1e-5)
    np.testing.assert_array_equal(statistics, before)


@pytest.mark.parametrize(("k", "n_sim"), [(1, 5), (3, 7), (3, 15)])
def test_unbiased_estimate_averages_to_the_density(k, n_sim):
    statistics = normal(100_000, n_sim, covariance=COVARIANCE[:k, :k])
    exact = stats.multivariate_normal.pdf(OBSERVED[:k], cov=COVARIANCE[:k, :k])
    for estimator, is_unbiased in [(synthetic.unbiased, True), (synthetic.gaussian, False)]:
        values = np.exp(estimator(statistics, OBSERVED[:k]))
        assert (abs(values.mean() - exact) < SIGMAS * stats.sem(values)) == is_unbiased


def test_robust_estimate_follows_its_definition():
    sample = normal(40)
    sample[:3] += [[5, 0, 0], [0, -7, 1], [2, 2, 3]]
    centre = np.median(sample, axis=0)
    outers = [np.outer(row - centre, row - centre) for row in sample]
    first, limit = np.linalg.inv(sum(outers) / 39), 3**0.5 + 2**0.5
    distances = [np.trace(first @ outer) ** 0.5 for outer in outers]
    weights = [
        1 if m <= limit else limit / m * np.exp(-((m - limit) ** 2) / 2.5) for m in distances
    ]
    assert min(weights) < 0.7
    squares = np.square(weights)
    covariance = np.tensordot(squares, outers, 1) / (squares.sum() - 1)
    expected = stats.multivariate_normal.logpdf(OBSERVED, centre, covariance)
    assert synthetic.robust(sample[None], OBSERVED) == pytest.approx(expected)


@pytest.mark.parametrize(("penalty", "n_sim"), [(0, 20), (0.4, 3), (1, 3)])
def test_shrunk_estimate_is_a_density_of_the_original_statistics(penalty, n_sim):
    sample = normal(n_sim)
    inner, back = np.cov((sample @ MIXING).T), np.linalg.inv(MIXING)
    covariance = back.T @ ((1 - penalty) * inner + penalty * np.diag(np.diag(inner))) @ back
    expected = stats.multivariate_normal.logpdf(OBSERVED, sample.mean(axis=0), covariance)
    assert synthetic.shrunk(sample[None], OBSERVED, MIXING, penalty) == pytest.approx(expected)


def test_common_axes_diagonalise_matrices_that_none_identifies_alone():
    axes = stats.ortho_group.rvs(6, random_state=0)
    spectra = np.array([[1, 1, 1, 2, 2, 2], [1, 2, 3, 1, 2, 3]])
    found = whitening.common_axes(axes * spectra[:, None] @ axes.T)
    np.testing.assert_allclose(np.abs(axes.T @ found).max(axis=0), 1)


def test_whitening_finds_axes_on_which_only_variances_change():
    rng = np.random.default_rng(0)
    spreads = np.exp(0.3 * rng.standard_normal((24, 3)))
    samples = [rng.standard_normal((2000, 3)) * spread @ MIXING for spread in spreads]
    fit = whitening.fit_whitening(samples)
    loadings = np.abs(MIXING @ fit.matrix)
    assert (loadings.max(axis=0) / np.linalg.norm(loadings, axis=0) > 0.99).all()
    assert whitening.largest_penalty(fit.information) == 1
    assert whitening.fit_whitening([sample[:, [0, 1, 0]] for sample in samples]) is None


def test_information_counts_changing_correlations_and_not_noise():
    rng = np.random.default_rng(0)
    correlations = 0.3 + 0.2 * rng.choice([-1, 1], 4000)
    exact = np.eye(2) + correlations[:, None, None] * (1 - np.eye(2))
    first, second = (9 * exact + rng.normal(0, 1.8, (4000, 1, 1)) * (1 - np.eye(2)) for _ in "12")
    # The noise is as large as the signal, and the result includes one standard error of 0.0011.
    found = whitening.correlation_information(first, second)
    assert found == pytest.approx(0.04 + 0.0011, abs=SIGMAS * 0.0011)


def test_penalty_loses_the_tolerated_information():
    for information in (0.2, 5.0):
        kept = (1 - whitening.largest_penalty(information)) ** 2
        assert (1 - kept) * information == pytest.approx(whitening.TOLERATED_LOSS)


def test_lifted_draws_are_those_that_only_shrinkage_favours():
    plain = -np.arange(10.0)
    shrunk = 100 + plain + np.r_[np.zeros(7), -9, 4, 9]
    assert whitening.share_lifted(plain, shrunk, noise=0) == 0.2
    assert whitening.share_lifted(plain, shrunk, noise=1) == 0.1


def test_semiparametric_estimate_approaches_a_skewed_joint_density():
    """Log-normal statistics have a Gaussian copula, so only the smoothing is left as error."""
    covariance, point = np.array([[0.25, 0.2], [0.2, 0.25]]), np.array([0.9, 1.3])
    statistics = np.exp(normal(10, 20_000, covariance=covariance))
    exact = stats.multivariate_normal.logpdf(np.log(point), cov=covariance) - np.log(point).sum()
    values = copula.semiparametric(statistics, point)
    tolerance = SIGMAS * stats.sem(values) + 0.01
    assert abs(values.mean() - exact) < tolerance
    assert abs(synthetic.gaussian(statistics, point).mean() - exact) > tolerance


def test_kernel_marginal_has_unit_mass_the_samples_variance_and_matching_scores():
    sample, grid = np.random.default_rng(0).gamma(2, size=30), np.linspace(-5, 15, 4001)
    marginals = partial(copula.kernel_marginals, observed=np.zeros(1))
    log_density, scores = (a[:, 0] for a in marginals((sample - grid[:, None])[..., None]))
    mass = integrate.cumulative_simpson(np.exp(log_density), x=grid, initial=0)
    np.testing.assert_allclose(stats.norm.cdf(scores), mass, atol=1e-6)
    variance = integrate.simpson(np.exp(log_density) * (grid - sample.mean()) ** 2, x=grid)
    assert variance == pytest.approx(sample.var())
    assert np.isfinite(marginals(sample[None, :, None] + [[[1e4]], [[-1e4]]])).all()


def test_kernel_density_of_a_count_is_near_its_probability():
    counts = np.random.default_rng(0).poisson(4, (1, 100_000, 1)).astype(float)
    # Silverman's bandwidth alone would give twice the probability.
    density = np.exp(copula.semiparametric(counts, np.array([4.0])))
    assert density == pytest.approx(stats.poisson.pmf(4, 4), rel=0.05)


def test_inflated_estimate_adds_noise_to_the_diagonal():
    sample, inflation = normal(20), np.array([0, 3.0, 0.5])
    covariance = np.cov(sample.T) + np.diag((inflation * sample.std(axis=0, ddof=1)) ** 2)
    expected = stats.multivariate_normal.logpdf(OBSERVED, sample.mean(axis=0), covariance)
    assert synthetic.inflated(sample[None], OBSERVED, inflation) == pytest.approx(expected)


def test_extra_variances_hold_surprises_to_the_limit_and_are_never_needless():
    gaps = 4 * np.random.default_rng(0).standard_normal((200, 3))
    covariances = np.tile(COVARIANCE, (200, 1, 1))
    extra = mismatch.extra_variances(gaps, covariances, np.full(gaps.shape, 3.0))
    precisions = np.linalg.inv(covariances * (1 + extra[:, None] * np.eye(3)))
    surprises = np.abs(precisions @ gaps[..., None])[..., 0] / precisions.diagonal(0, 1, 2) ** 0.5
    assert 0.2 < (extra > 0).mean() < 0.8
    assert surprises.max() < 3.03
    np.testing.assert_allclose(surprises[extra > 0], 3, rtol=0.01)


def test_forgiving_density_is_normal_within_the_limit_and_a_power_beyond():
    statistics = normal(3, 100)
    np.testing.assert_allclose(
        mismatch.forgiving(statistics, OBSERVED / 2), synthetic.gaussian(statistics, OBSERVED / 2)
    )
    near, far = (mismatch.forgiving(statistics, np.array([0, gap, 0])) for gap in (1e4, 1e5))
    np.testing.assert_allclose(near - far, mismatch.surprise_limit(3) ** 2 * np.log(10), rtol=1e-3)


def test_inflation_blames_a_statistic_that_is_odd_only_beside_the_others():
    samples = list(normal(12, 4000, covariance=0.99 + 0.01 * np.eye(4)))
    inflation = mismatch.fit_inflation(samples, np.array([1.0, 1.0, -1.0, 1.0]))
    # The other three predict 0.997, with a variance of 0.0133.
    np.testing.assert_allclose(inflation, [0, 0, (1.997**2 - 0.0133) ** 0.5, 0], rtol=0.02)
