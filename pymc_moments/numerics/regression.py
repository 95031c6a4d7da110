"""Weighted linear regression, and its use to adjust ABC particles."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse.csgraph import connected_components

from pymc_moments.numerics.mixture import StudentMixture, fit_mixture
from pymc_moments.numerics.weights import clip_largest, effective_size, normalise, weighted_variance

# Ridge penalties on standardised features. The last leaves the intercept alone.
PENALTIES = (0.0, *np.geomspace(1e-4, 10, 11), np.inf)
# The most that the heteroscedastic correction may stretch or shrink a residual.
MOST_STRETCH = 3.0


@dataclass(frozen=True)
class LinearFit:
    """A regression of several responses on the same features.

    Attributes
    ----------
    intercept : ndarray of shape (responses,)
        The prediction where every feature is zero.
    slopes : ndarray of shape (features, responses)
    residuals : ndarray of shape (rows, responses)
        Leave-one-out residuals, which overfitting cannot shrink.
    """

    intercept: np.ndarray
    slopes: np.ndarray
    residuals: np.ndarray


def fit_linear(
    features: np.ndarray,
    responses: np.ndarray,
    weights: np.ndarray,
    penalties: tuple[float, ...] = PENALTIES,
) -> LinearFit:
    """Fit weighted ridge regressions, each with the penalty of least leave-one-out error.

    `weights` sum to one. Constant and duplicated features do no harm.
    """
    centre, mean = weights @ features, weights @ responses
    sd = np.sqrt(weighted_variance(features, weights))
    sd = np.where(sd > 1e-12 * np.abs(centre), sd, np.inf)
    standard, centred = (features - centre) / sd, responses - mean
    variances, directions = np.linalg.eigh(standard.T @ (standard * weights[:, None]))
    directions, variances = directions[:, variances > 1e-10], variances[variances > 1e-10]
    rotated = standard @ directions
    covariances, squares = rotated.T @ (centred * weights[:, None]), rotated**2

    slopes, residuals = np.zeros((len(variances), len(mean))), centred.copy()
    least = np.full(len(mean), np.inf)
    for penalty in penalties:
        trial = covariances / (variances + penalty)[:, None]
        influence = weights * (1 + squares @ (1 / (variances + penalty)))
        held_out = (centred - rotated @ trial) / np.maximum(1 - influence, 1e-3)[:, None]
        errors = weights @ held_out**2
        better, least = errors < least, np.minimum(errors, least)
        slopes[:, better], residuals[:, better] = trial[:, better], held_out[:, better]
    slopes = directions @ slopes / sd[:, None]
    return LinearFit(mean - centre @ slopes, slopes, residuals)


def regression_adjust(
    points: np.ndarray, gaps: np.ndarray, weights: np.ndarray, ridge: bool
) -> np.ndarray:
    """Move each point to where it would be had its statistics' gap to the observed been zero.

    This is m(0) + (θ - m(gap)) σ(0) / σ(gap), with m and log σ linear (Beaumont, Zhang and
    Balding, 2002; Blum and François, 2010).
    """
    mean = fit_linear(gaps, points, weights, PENALTIES if ridge else (0.0,))
    variance = weights @ mean.residuals**2
    # Exact zeros need a floor, but any larger one would flatten the slope.
    spread = fit_linear(gaps, np.log(mean.residuals**2 + 1e-8 * variance + 1e-300), weights)
    stretch = np.clip(np.exp(-gaps @ spread.slopes / 2), 1 / MOST_STRETCH, MOST_STRETCH)
    return mean.intercept + mean.residuals * stretch


def separate_modes(
    points: np.ndarray, log_weights: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Label points by their mode. Mixture components with no deep valley between them share one."""
    mixture = fit_mixture(points, clip_largest(log_weights, 3), rng).widened(1.0, dof=1e4)
    return _mode_of_components(mixture)[mixture.log_components(points).argmax(axis=0)]


def _mode_of_components(mixture: StudentMixture) -> np.ndarray:
    count, d = mixture.means.shape
    steps = np.linspace(0, 1, 21)[:, None]
    lines = (1 - steps) * mixture.means[:, None, None] + steps * mixture.means[None, :, None]
    heights = mixture.log_density(lines.reshape(-1, d)).reshape(count, count, -1)
    depths = np.minimum(heights[..., 0], heights[..., -1]) - heights.min(axis=-1)
    return connected_components(depths < np.log(2))[1]


def adjust_by_mode(
    points: np.ndarray,
    gaps: np.ndarray,
    log_weights: np.ndarray,
    ridge: bool,
    rng: np.random.Generator,
) -> np.ndarray:
    """Adjust each mode by its own regression; one line through all would smear them together."""
    adjusted, modes = points.copy(), separate_modes(points, log_weights, rng)
    for mode in np.unique(modes):
        rows = modes == mode
        size = effective_size(log_weights[rows])
        if size >= 10:
            thin = size < 5 * (gaps.shape[1] + 1)
            weights = normalise(log_weights[rows])
            adjusted[rows] = regression_adjust(points[rows], gaps[rows], weights, ridge or thin)
    return adjusted


def widening(
    points: np.ndarray, gaps: np.ndarray, log_weights: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return each coordinate's standard deviation, as a multiple of that after adjustment."""
    weights = normalise(log_weights)
    adjusted = adjust_by_mode(points, gaps, log_weights, True, rng)
    before, after = (weighted_variance(x, weights) for x in (points, adjusted))
    return np.sqrt(before / np.maximum(after, 1e-6 * before))


def lies_beyond(gaps: np.ndarray, weights: np.ndarray, n_sd: float) -> np.ndarray:
    """Mark the statistics whose observed value is over `n_sd` sd from the particles' mean."""
    return np.abs(weights @ gaps) > n_sd * np.sqrt(weighted_variance(gaps, weights))
