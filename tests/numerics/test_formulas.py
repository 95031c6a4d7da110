import numpy as np
import pytest
from scipy import integrate, spatial, stats

from pymc_moments.numerics import distances, synthetic, weights
from pymc_moments.numerics.kernels import log_mean_kernel
from pymc_moments.numerics.mixture import StudentMixture, fit_mixture
from pymc_moments.numerics.proposals import MEAN_HOLD, weight_threshold
from pymc_moments.numerics.regression import adjust_by_mode, fit_linear, regression_adjust
from pymc_moments.numerics.relevance import informative_weights, relevance
from tests import toys

SEEDS = range(5)


@pytest.mark.parametrize("kernel", toys.KERNELS)
def test_kernel_values_are_averaged_and_a_failure_is_a_miss(kernel):
    found = log_mean_kernel(kernel, np.array([[0.0, 1.0, 3.0, np.inf]]), 2.0)
    assert np.exp(found) == pytest.approx(toys.KERNELS[kernel](np.array([0, 0.5, 1.5])).sum() / 4)
    assert log_mean_kernel(kernel, np.array([[np.inf]]), np.inf) == -np.inf


@pytest.mark.parametrize("seed", SEEDS)
def test_distances_match_scipy(seed):
    rng = np.random.default_rng(seed)
    gaps, root = rng.normal(size=(6, 4)), rng.normal(size=(4, 4))
    origin, covariance = np.zeros((1, 4)), root @ root.T
    for found, metric, options in [
        (distances.euclidean(gaps), "euclidean", {}),
        (distances.manhattan(gaps), "cityblock", {}),
        (
            distances.euclidean(gaps @ distances.decorrelation(covariance)),
            "mahalanobis",
            {"VI": np.linalg.inv(covariance)},
        ),
    ]:
        np.testing.assert_allclose(
            found, spatial.distance.cdist(gaps, origin, metric, **options)[:, 0]
        )


def test_robust_scale_is_positive_and_follows_units():
    rng = np.random.default_rng(0)
    columns = np.c_[rng.normal(0, 2, 20_000), rng.random(20_000) < 0.01, np.full(20_000, 5.0)]
    observed, units = np.array([0.0, 0.0, 5.0]), np.array([1e-9, 3.0, 1e9])
    scale = distances.robust_scale(columns, observed)
    assert scale[0] == pytest.approx(2, rel=toys.SIGMAS * 1.17 / np.sqrt(20_000))
    assert (scale > 0).all()
    np.testing.assert_allclose(
        distances.robust_scale(columns * units, observed * units), scale * units
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_gaussian_estimator_matches_scipy_in_any_units(seed):
    rng = np.random.default_rng(seed)
    simulated, observed = rng.normal(size=(3, 40, 5)) @ rng.normal(size=(5, 5)), rng.normal(size=5)
    expected = [
        stats.multivariate_normal(s.mean(axis=0), np.cov(s.T)).logpdf(observed) for s in simulated
    ]
    units = 10.0 ** rng.uniform(-9, 9, 5)
    found = synthetic.gaussian(simulated * units, observed * units) + np.log(units).sum()
    np.testing.assert_allclose(found, expected, rtol=1e-7)


def test_failures_scale_the_synthetic_likelihood():
    simulated = np.random.default_rng(0).normal(size=(3, 40, 2))
    simulated[1, 30:], simulated[2, 2:] = np.nan, np.nan
    found = synthetic.log_synthetic_likelihood(synthetic.gaussian, simulated, np.zeros(2), 3)
    assert found[1] == pytest.approx(
        synthetic.gaussian(simulated[1:2, :30], np.zeros(2))[0] + np.log(0.75)
    )
    assert np.isfinite(found[0])
    assert found[2] == -np.inf


def test_locally_constant_statistic_is_a_point_mass():
    varying = np.random.default_rng(0).normal(size=(1, 40, 1))
    simulated = np.concatenate([varying, np.full_like(varying, 0.1)], axis=2)
    assert synthetic.gaussian(simulated, np.array([0, 0.1])) == pytest.approx(
        synthetic.gaussian(varying, np.zeros(1))
    )
    assert synthetic.gaussian(simulated, np.array([0, 0.2])) == -np.inf


def test_redundant_columns_are_found_despite_wild_scales():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 10, 50)) * 10.0 ** rng.uniform(-6, 6, (10, 1))
    columns = np.stack(
        [a * 1e9, b, np.ones_like(a), 3 * a - b, b * rng.normal(size=b.shape)], axis=2
    )
    assert synthetic.redundant_columns(columns).tolist() == [False, False, True, True, False]


@pytest.mark.parametrize("seed", SEEDS)
def test_systematic_resampling_is_within_one_of_the_expected_counts(seed):
    rng = np.random.default_rng(seed)
    log_weights = np.r_[-np.inf, rng.normal(-5000, 2, 30), -np.inf]
    counts = np.bincount(weights.resample(log_weights, 100, rng), minlength=32)
    assert (np.abs(counts - 100 * weights.normalise(log_weights)) < 1).all()
    assert weights.effective_size(np.log([1, 1, 2])) == pytest.approx(16 / 6)


MIXTURE = StudentMixture(
    np.array([0.3, 0.7]),
    np.array([[-3.0, 0.0], [2.0, 1.0]]),
    np.array([[[1.0, 0], [0.9, 0.3]], [[0.5, 0], [-0.2, 2.0]]]),
    np.array([4.0, 12.0]),
)


def test_mixture_draws_follow_its_density():
    parts = [
        stats.multivariate_t(m, f @ f.T, df)
        for m, f, df in zip(MIXTURE.means, MIXTURE.factors, MIXTURE.dofs, strict=True)
    ]
    points = MIXTURE.draw(100_000, np.random.default_rng(0))
    densities = [part.pdf(points) for part in parts]
    np.testing.assert_allclose(np.exp(MIXTURE.log_density(points)), MIXTURE.weights @ densities)
    for density in densities:  # each ratio has mean one only under the right draws
        toys.assert_mean([density / (MIXTURE.weights @ densities)], 1.0)
    assert abs(np.corrcoef(points[1:, 0], points[:-1, 0])[0, 1]) < toys.SIGMAS / np.sqrt(100_000)


def test_fit_finds_weighted_modes_in_any_units():
    rng = np.random.default_rng(0)
    right = np.arange(1200) < 600
    points = (rng.normal(size=(1200, 2)) + 50 * right[:, None]) * [1e-9, 1e9]
    fit = fit_mixture(points, np.log(np.where(right, 3, 1)), rng)
    assert fit.weights[fit.means[:, 0] > 25e-9].sum() == pytest.approx(0.75, abs=0.01)
    assert (fit.factors[:, 0, 0] < 2e-9).all()


def test_weight_threshold_gives_the_mean_hold_and_respects_the_limit():
    found = stats.expon.ppf(np.linspace(0, 1, 100_001)[1::2])
    log_c, pass_cost, draw_cost = weight_threshold(np.log(found), np.ones(50_000), 500_000, np.inf)
    c = np.exp(log_c)
    assert (pass_cost, draw_cost) == pytest.approx((10 * c / -np.expm1(-c), 10 * c), rel=1e-4)
    mean_hold = integrate.quad(lambda w: w * np.exp(-w) * max(w / c, 1), 0, 50)[0]
    assert mean_hold == pytest.approx(MEAN_HOLD, rel=0.02)
    limited = weight_threshold(np.log(found), np.ones(50_000), 500_000, 15)
    assert limited.pass_cost == pytest.approx(15, rel=0.02)


@pytest.mark.parametrize("seed", SEEDS)
def test_linear_fit_matches_least_squares_and_refitting_without_a_row(seed):
    rng = np.random.default_rng(seed)
    x, y, w = rng.normal(size=(30, 3)), rng.normal(size=(30, 1)), rng.dirichlet(np.ones(30))
    design = np.c_[np.ones(30), x]

    def solve(rows):
        return np.linalg.lstsq((design * np.sqrt(w)[:, None])[rows], (y[:, 0] * np.sqrt(w))[rows])[
            0
        ]

    fit = fit_linear(np.c_[x * [1e-9, 1, 1e9], x[:, 1], np.ones(30)], y, w, (0.0,))
    assert fit.intercept[0] == pytest.approx(solve(slice(None))[0])
    assert fit.residuals[0, 0] == pytest.approx(y[0, 0] - design[0] @ solve(slice(1, None)))


@pytest.mark.parametrize("ridge", [False, True])
def test_adjustment_undoes_a_trend_in_mean_and_spread(ridge):
    rng = np.random.default_rng(0)
    gaps = rng.uniform(-0.5, 1.5, (20_000, 1))
    points = 1 + 2 * gaps + 0.3 * np.exp(0.5 * gaps) * rng.normal(size=gaps.shape)
    adjusted = regression_adjust(points, gaps, np.full(20_000, 1 / 20_000), ridge)
    # Estimating the two slopes at most doubles the error of a plain mean and sd.
    assert adjusted.mean() == pytest.approx(1, abs=2 * toys.SIGMAS * 0.3 / np.sqrt(20_000))
    assert adjusted.std() == pytest.approx(0.3, abs=2 * toys.SIGMAS * 0.3 / np.sqrt(40_000))


def test_modes_with_opposite_slopes_are_adjusted_apart():
    rng = np.random.default_rng(0)
    gaps, sign = rng.uniform(-1, 1, (4000, 1)), np.where(rng.random((4000, 1)) < 0.7, 1, -1)
    points = sign * (5 + gaps) + 0.1 * rng.normal(size=gaps.shape)
    adjusted = adjust_by_mode(points, gaps, np.zeros(4000), False, rng)
    assert (adjusted - 5 * sign).std() == pytest.approx(0.1, rel=toys.SIGMAS / np.sqrt(8000))


def test_relevance_sees_level_spread_products_and_cancelled_noise():
    rng = np.random.default_rng(0)
    (a, b), noise = rng.normal(size=(2, 4000)), rng.normal(size=(6, 4000))
    columns = [a + noise[0], b**2 + noise[1], np.exp(a) * noise[2], a * b + noise[3], noise[0]]
    found = relevance(np.c_[a, b], np.column_stack([*columns, noise[4], 0 * a]))
    assert found[1:5].min() > 0.2
    assert found[5:].tolist() == [0, 0]


def test_equally_informative_statistics_keep_plain_scaling():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(3000, 3))
    assert informative_weights(points, points + rng.normal(size=points.shape)) is None
