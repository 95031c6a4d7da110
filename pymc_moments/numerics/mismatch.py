"""Finding the statistics that a model cannot match, and the noise that would excuse them.

A statistic is judged by its surprise: its distance from what the others predict, in standard
deviations of that prediction.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from pymc_moments.numerics.synthetic import (
    cholesky_or_nan,
    mahalanobis,
    mean_and_covariance,
    standardise,
)

# The chance that some statistic of a right model passes the limit, at one posterior draw.
FALSE_ALARMS = 0.005
# Two statistics that contradict each other are each blamed by about half of the posterior.
BLAMING_SHARE = 0.2


def surprise_limit(n_statistics: int) -> float:
    """Return the largest surprise that is put down to chance."""
    return float(-ndtri(FALSE_ALARMS / 2 / n_statistics))


def extra_variances(gap: np.ndarray, covariance: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Return the shares of their variances to add to statistics, so that no surprise is too large.

    Each step sets the statistic that is most out of line to its limit, or frees it of noise that it
    no longer needs.
    """
    sd, correlation = standardise(covariance)
    gap = gap / np.where(sd > 0, sd, np.inf)
    inverse_factor = np.linalg.inv(cholesky_or_nan(correlation))
    precision = inverse_factor.mT @ inverse_factor
    extra, rows = np.zeros(gap.shape), np.arange(len(gap))
    for _ in range(3 * gap.shape[1] + 20):
        variances = 1 / np.diagonal(precision, axis1=1, axis2=2)
        residuals = (precision @ gap[..., None])[..., 0] * variances
        wanted = np.maximum((residuals / limits) ** 2, variances - extra)
        changes = np.abs(wanted / variances - 1)
        if not (changes > 1e-3).any():
            break
        worst = changes.argmax(axis=1)
        old, new = variances[rows, worst], wanted[rows, worst]
        extra[rows, worst] += new - old
        column = precision[rows, worst] * old[:, None]
        precision += (1 / new - 1 / old)[:, None, None] * column[:, :, None] * column[:, None]
    return np.where(extra < 1e-9 * variances, 0.0, extra)


def forgiving(statistics: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Return the normal log density, but with power tails in each statistic beyond the limit.

    It leads a pilot run to where most statistics fit, before anything is known of the others.
    """
    mean, covariance = mean_and_covariance(statistics)
    gap, limit = observed - mean, surprise_limit(len(observed))
    extra = extra_variances(gap, covariance, np.full(gap.shape, limit))
    _, plain, k = mahalanobis(gap[:, None], covariance)
    widened = covariance * (1 + extra[:, None] * np.eye(len(observed)))
    squares, log_determinant, _ = mahalanobis(gap[:, None], widened)
    price = limit**2 * (log_determinant - plain)
    return -(squares[:, 0] + price + plain + k * np.log(2 * np.pi)) / 2


def fit_inflation(samples: Sequence[np.ndarray], observed: np.ndarray) -> np.ndarray:
    """Return the noise that each statistic needs, in its own standard deviations.

    `samples` has a (simulations, k) array for each of several posterior draws. A statistic that
    enough of them blame gets the noise of greatest likelihood, and the rest get none.
    """
    means, covariances = zip(*(mean_and_covariance(s[None]) for s in samples), strict=True)
    gap, covariance = observed - np.concatenate(means), np.concatenate(covariances)
    limits = np.full(gap.shape, surprise_limit(len(observed)))
    blamed = extra_variances(gap, covariance, limits) > 0
    extra = extra_variances(gap, covariance, np.where(blamed, 1.0, np.inf))
    inflation, shares = np.zeros(len(observed)), blamed.mean(axis=0)
    for index in np.flatnonzero(shares >= BLAMING_SHARE):
        inflation[index] = np.sqrt(shares[index] * np.median(extra[blamed[:, index], index]))
    return inflation
