"""Distances between statistics, and the scales that make statistics comparable."""

from collections.abc import Callable

import numpy as np

MAD_TO_SD = 1.4826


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
