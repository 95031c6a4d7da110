"""Testing whether one row of statistics could belong among many others.

Every step treats all rows alike, so the p-value is exact whatever their distribution.
"""

from typing import NamedTuple

import numpy as np
from scipy import special, stats

from pymc_moments.numerics.distances import decorrelation
from pymc_moments.numerics.scaling import uniform_scores

LONE_LOG_ODDS = 20.0


class Oddness(NamedTuple):
    """How the observed statistics stand among simulated ones.

    Attributes
    ----------
    z : ndarray
        Each statistic's normal score.
    z_given_rest : ndarray
        The same, after regression on all the other statistics.
    limit, limit_given_rest : float
        The sizes that the largest score of a simulation exceeds at the stated rate.
    p_value : float
    """

    z: np.ndarray
    z_given_rest: np.ndarray
    limit: float
    limit_given_rest: float
    p_value: float


def normal_scores(columns: np.ndarray) -> np.ndarray:
    """Return the normal quantile of each rank, with tails that follow the values' own sizes.

    By rank alone, a value far beyond all others would be no odder than any column's largest.
    """
    scores = special.ndtri(uniform_scores(columns))
    for sign in (1, -1):
        levels = np.quantile(sign * columns, [0.5, 0.9, 0.98], axis=0)
        for index in np.flatnonzero((sign * columns > levels[-1]).any(axis=0)):
            beyond = sign * columns[:, index] > levels[-1, index]
            log_tail = _log_pareto_tail(sign * columns[beyond, index], *levels[:, index])
            scores[beyond, index] = -sign * special.ndtri_exp(np.log(beyond.mean()) + log_tail)
    return scores


def _log_pareto_tail(values: np.ndarray, half: float, tenth: float, fiftieth: float) -> np.ndarray:
    """Return the log chance of exceeding each value, given that the top fiftieth is reached."""
    if len(values) == 1:  # all other rows tie, and this one alone differs
        return np.array([-LONE_LOG_ODDS])
    excess, step = values - fiftieth, fiftieth - tenth
    # Each level has a fifth of the last one's tail, so the steps between them grow by 5 ** shape.
    if step > tenth - half > 0:
        growth = step / (tenth - half)
        excess = np.log1p(excess * (1 - 1 / growth) / step)
    return -excess / excess.mean()


def oddness(observed: np.ndarray, simulated: np.ndarray, rate: float) -> Oddness:
    """Test the oddest statistic, the oddest given the rest, and their Mahalanobis distance."""
    z = normal_scores(np.vstack([observed, simulated]))
    centred = z - z.mean(axis=0)
    # The ridge keeps copies from hiding a broken tie, and lets statistics outnumber rows.
    covariance = centred.T @ centred / len(z) + np.eye(z.shape[1]) * z.shape[1] / len(z)
    rotation = decorrelation(covariance)
    whitened = centred @ rotation
    residuals = whitened @ rotation.T
    given_rest = residuals / np.maximum(residuals.std(axis=0), 1e-12)
    sizes = np.c_[np.abs(z).max(axis=1), np.abs(given_rest).max(axis=1), (whitened**2).sum(axis=1)]
    best_ranks = stats.rankdata(-sizes.round(9), method="max", axis=0).min(axis=1)
    limit, limit_given_rest = np.quantile(sizes[1:, :2], 1 - rate, axis=0)
    return Oddness(
        z[0], given_rest[0], limit, limit_given_rest, np.mean(best_ranks <= best_ranks[0])
    )
