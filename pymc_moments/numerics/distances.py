"""Distances between statistics, and the scales that make statistics comparable."""

from collections.abc import Callable

import numpy as np

MAD_TO_SD = 1.4826
# The nearest rows lean if the shares on the two sides of the data differ by more than this.
MOST_LEAN = 0.5
# Within this scaled distance, a few statistics widen a posterior by less than about a tenth.
WIDEST_RADIUS = 0.5


def euclidean(gaps: np.ndarray) -> np.ndarray:
    """Root of the summed squares of each row."""
    return np.sqrt(np.einsum("ij,ij->i", gaps, gaps))


def manhattan(gaps: np.ndarray) -> np.ndarray:
    """Sum of the absolute values of each row."""
    return np.einsum("ij->i", np.abs(gaps))


# The Mahalanobis distance is the Euclidean one after `decorrelation`.
NORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "euclidean": euclidean,
    "manhattan": manhattan,
    "mahalanobis": euclidean,
}


def robust_scale(statistics: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Return a positive spread for each column, in that column's units.

    It is the median absolute deviation, but at least a third of the usual gap to the observed
    value, so that a statistic which the model cannot match does not drown the others. Columns
    that mostly take one value use their mean gap.
    """
    gaps = np.abs(statistics - observed)
    deviation = np.median(np.abs(statistics - np.median(statistics, axis=0)), axis=0)
    scale = np.maximum(MAD_TO_SD * deviation, np.median(gaps, axis=0) / 3)
    for substitute in (gaps.mean(axis=0), np.abs(observed), 1.0):
        scale = np.where(scale > 0, scale, substitute)
    return scale


def decorrelation(covariance: np.ndarray) -> np.ndarray:
    """Return A such that ``x @ A`` has unit covariance. Directions with no variance are dropped."""
    sd = np.sqrt(np.diag(covariance))
    sd = np.where(sd > 0, sd, 1.0)
    variances, directions = np.linalg.eigh(covariance / np.outer(sd, sd))
    kept = variances > 1e-10 * variances.max()
    return directions[:, kept] / np.sqrt(variances[kept]) / sd[:, None]


def trimmed_covariance(scaled: np.ndarray) -> np.ndarray:
    """Covariance of robustly scaled rows, without the wildest twentieth."""
    reach = np.abs(scaled - np.median(scaled, axis=0)).max(axis=1)
    # Whole rows go, because clipping single values would break exact linear relations.
    usual = scaled[reach <= max(np.quantile(reach, 0.95), 5)]
    return np.atleast_2d(np.cov(usual, rowvar=False))


def tightening(scaled: np.ndarray, eligible: np.ndarray) -> np.ndarray:
    """Return what to multiply scaled gaps by, so that the nearest rows surround the data.

    A statistic such as an outbreak's size takes its spread from far values. The nearest rows then
    pile up to one side of it, as extinctions do. It is tightened as far as the others can afford.
    """
    factors, count = np.ones(scaled.shape[1]), max(100, len(scaled) // 70)
    if scaled.shape[1] == 1 or len(scaled) < 5 * count:
        return factors

    def nearest(trial: np.ndarray) -> tuple[float, np.ndarray]:
        distances = euclidean(scaled * trial)
        radius = np.partition(distances, count)[count]
        return radius, np.abs(np.sign(scaled[distances <= radius]).mean(axis=0)) * eligible

    for _ in range(3):
        leans = nearest(factors)[1]
        worst, trial, before = leans.argmax(), factors.copy(), leans.max()
        while leans[worst] > MOST_LEAN and trial[worst] < 1e12:
            trial[worst] *= 2
            radius, leans = nearest(trial)
            if radius > WIDEST_RADIUS:
                break
            if leans[worst] < before - 0.1:
                factors = trial.copy()
        if factors[worst] == 1:
            break
    return factors
