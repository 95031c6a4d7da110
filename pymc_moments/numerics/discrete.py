"""What a density needs in order to serve for counts, and for statistics that are tied.

Statistics are in units of their steps here, so that a probability is also a density.
"""

import numpy as np

from pymc_moments.numerics.synthetic import (
    SINGULAR,
    Estimator,
    cholesky_or_nan,
    gaussian,
    mean_and_covariance,
    standardise,
)

# A narrower normal would give one value of a count a probability above 1.
LEAST_SD = (2 * np.pi) ** -0.5
# Data that miss a relation or a value by less than this many sd, or steps, have only been rounded.
ROUNDING = 0.3


def minding_ties(
    estimator: Estimator, stepped: np.ndarray, statistics: np.ndarray, observed: np.ndarray
) -> np.ndarray:
    """Apply an estimator, with a point mass for each statistic that follows the others exactly.

    The data must do so too. Cumulative counts are tied like this once an outbreak is over.
    """
    values = estimator(statistics, observed)
    if (singular := np.isnan(values)).any():
        values[singular] = estimator(pinned(statistics[singular], observed, stepped), observed)
    return values


def pinned(samples: np.ndarray, observed: np.ndarray, stepped: np.ndarray) -> np.ndarray:
    """Set to its observed value each statistic that follows coarser ones, as in the data."""
    order = _coarsest_first(samples.std(axis=1), stepped)
    joined = np.concatenate([samples, np.broadcast_to(observed, samples[:, :1].shape)], axis=1)
    tied = tied_columns(np.take_along_axis(joined, order[:, None], axis=2))
    tied = np.take_along_axis(tied, order.argsort(axis=1), axis=1)
    return np.where(tied[:, None], observed, samples)


def widened(samples: np.ndarray, stepped: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Spread each stepped statistic that varies to `LEAST_SD`, given the coarser ones.

    Also mark, for each sample, the statistics that needed it.
    """
    if not stepped.any() or samples.shape[1] <= samples.shape[2]:
        return samples, np.zeros(samples[:, 0].shape, bool)
    mean, covariance = mean_and_covariance(samples)
    sd, correlation = standardise(covariance)
    order = _coarsest_first(sd, stepped)
    factors = _reordered(cholesky_or_nan(_reordered(correlation, order)), order.argsort(axis=1))
    given_coarser = sd * np.diagonal(factors, axis1=1, axis2=2)
    narrow = stepped & (given_coarser > 0) & (given_coarser < LEAST_SD)
    if not (rows := narrow.any(axis=1)).any():
        return samples, narrow
    mean, sd, factors = mean[rows, None], sd[rows, None], factors[rows]
    stretch = LEAST_SD / np.where(narrow, given_coarser, LEAST_SD)[rows, None]
    stretched = (factors * stretch) @ np.linalg.inv(factors)
    samples = samples.copy()
    samples[rows] = mean + sd * (((samples[rows] - mean) / np.where(sd > 0, sd, 1)) @ stretched.mT)
    return samples, narrow


def floored(covariance: np.ndarray, stepped: np.ndarray) -> np.ndarray:
    """Do to covariances what `widened` does to samples, even where a variance has vanished."""
    if not stepped.any():
        return covariance
    sd, correlation = standardise(covariance)
    order = _coarsest_first(sd, stepped)
    slopes, shares = _regressions(_reordered(correlation, order))
    sd = np.take_along_axis(sd, order, axis=1)
    scale = np.where(sd > 0, sd, 1.0)
    slopes *= scale[:, :, None] / scale[:, None]
    lacking = np.maximum(LEAST_SD**2 - shares * sd**2, 0) * (stepped[order] & (sd > 0))
    return covariance + _reordered(slopes * lacking[:, None] @ slopes.mT, order.argsort(axis=1))


def normal_where_narrow(
    estimator: Estimator, stepped: np.ndarray, statistics: np.ndarray, observed: np.ndarray
) -> np.ndarray:
    """Apply an estimator to the statistics that need no widening, and a normal to the rest.

    Widening keeps the sense of two moments only: it gives equal counts different ranks.
    """
    wide, narrow = widened(statistics, stepped)
    rest = np.where(narrow[:, None], observed, statistics)
    values = estimator(rest, observed)
    if (rows := narrow.any(axis=1)).any():
        values[rows] += gaussian(wide[rows], observed) - gaussian(rest[rows], observed)
    return values


def tied_columns(samples: np.ndarray) -> np.ndarray:
    """Mark, in each (rows, k) sample of a batch, the statistics that are linear in earlier ones."""
    _, correlation = standardise(mean_and_covariance(samples)[1])
    if not np.isnan(cholesky_or_nan(correlation)).any():  # the quick way to find none
        return np.zeros(correlation.shape[:2], bool)
    return _regressions(correlation)[1] < SINGULAR


def _regressions(correlation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return L and the diagonal of D in correlation = L D Lᵀ, even where that is singular."""
    left, slopes, shares = correlation, np.zeros(correlation.shape), np.zeros(correlation.shape[:2])
    for index in range(left.shape[1]):
        column, shares[:, index] = left[:, :, index], left[:, index, index]
        slopes[:, :, index] = column / np.where(shares < SINGULAR, np.inf, shares)[:, index, None]
        left = left - slopes[:, :, index, None] * column[:, None]
    return np.tril(slopes, -1) + np.eye(left.shape[1]), shares


def _coarsest_first(sd: np.ndarray, stepped: np.ndarray) -> np.ndarray:
    """Order statistics by their sd in steps, with the continuous ones last.

    A total weight all but reveals a count, so only in this order is each term a probability.
    """
    return np.argsort(np.where(stepped, sd, np.inf), axis=1, kind="stable")


def _reordered(matrices: np.ndarray, order: np.ndarray) -> np.ndarray:
    return matrices[np.arange(len(order))[:, None, None], order[:, :, None], order[:, None]]


def contradicted(
    pooled: np.ndarray, observed: np.ndarray, copies: np.ndarray, sd: np.ndarray
) -> np.ndarray:
    """Mark the copies, among (simulations, k) statistics, whose relation the data clearly break."""
    marks = copies.copy()
    if copies.any():
        centre = np.median(pooled, axis=0)
        rows = np.c_[(pooled - centre) / sd, np.ones(len(pooled))]
        rows /= np.abs(rows).max(axis=1, keepdims=True)  # or one huge simulation would decide
        data, follows = np.append((observed - centre) / sd, 1), np.append(copies, False)
        slopes = np.linalg.lstsq(rows[:, ~follows], rows[:, follows])[0]
        marks[copies] = np.abs(data[follows] - data[~follows] @ slopes) > ROUNDING
    return marks
