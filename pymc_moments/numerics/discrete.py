"""What a density needs in order to serve for counts, and for statistics that are tied.

Statistics are in units of their steps here, so that a probability is also a density.
"""

import numpy as np

from pymc_moments.numerics.synthetic import (
    SINGULAR,
    Estimator,
    cholesky_or_nan,
    mean_and_covariance,
    standardise,
)

# A narrower normal would give one value of a count a probability above 1.
LEAST_SD = (2 * np.pi) ** -0.5
# Data that miss a relation by less than this many sd have only been rounded.
ROUNDING = 0.3


def minding_steps(
    estimator: Estimator, stepped: np.ndarray, statistics: np.ndarray, observed: np.ndarray
) -> np.ndarray:
    """Apply an estimator, with no probability above 1 for the `stepped` statistics.

    One that follows the others exactly, as it does in the data, is a point mass. Cumulative counts
    do that once an outbreak is over.
    """
    values = estimator(widened(statistics, stepped), observed)
    if (singular := np.isnan(values)).any():
        samples = statistics[singular]
        last = np.broadcast_to(observed, samples[:, :1].shape)
        tied = tied_columns(np.concatenate([samples, last], axis=1))
        samples = np.where(tied[:, None], observed, samples)
        values[singular] = estimator(widened(samples, stepped), observed)
    return values


def widened(samples: np.ndarray, stepped: np.ndarray) -> np.ndarray:
    """Spread each stepped statistic that varies to `LEAST_SD`, given the ones before it."""
    if not stepped.any() or samples.shape[1] <= samples.shape[2]:
        return samples
    mean, covariance = mean_and_covariance(samples)
    sd, correlation = standardise(covariance)
    factors = cholesky_or_nan(correlation)
    given_earlier = sd * np.diagonal(factors, axis1=1, axis2=2)
    narrow = stepped & (given_earlier > 0) & (given_earlier < LEAST_SD)
    if not (rows := narrow.any(axis=1)).any():
        return samples
    mean, sd, factors = mean[rows, None], sd[rows, None], factors[rows]
    stretch = LEAST_SD / np.where(narrow, given_earlier, LEAST_SD)[rows, None]
    stretched = (factors * stretch) @ np.linalg.inv(factors)
    samples = samples.copy()
    samples[rows] = mean + sd * (((samples[rows] - mean) / np.where(sd > 0, sd, 1)) @ stretched.mT)
    return samples


def tied_columns(samples: np.ndarray) -> np.ndarray:
    """Mark, in each (rows, k) sample of a batch, the statistics that are linear in earlier ones."""
    _, left = standardise(mean_and_covariance(samples)[1])
    tied = np.zeros(left.shape[:2], bool)
    for index in range(left.shape[1]):
        column, pivots = left[:, :, index], left[:, index, index]
        tied[:, index] = pivots < SINGULAR
        slopes = column / np.where(tied[:, index], np.inf, pivots)[:, None]
        left = left - slopes[:, :, None] * column[:, None]
    return tied


def step_of(samples: np.ndarray, others: np.ndarray, observed: float) -> float:
    """Return the gap between one statistic's values near the observed one; 0 if it is continuous.

    `samples` is (parameter values, simulations), and `others` holds any further simulations.
    """
    jumps, steps = [], {}
    for sample in samples:
        gaps = sample[~np.isnan(sample)] - observed
        levels, counts = np.unique(gaps, return_counts=True)
        if len(levels) > 1 and (gaps == 0).mean() >= 0.5:
            jumps.append(np.median(np.abs(gaps[gaps != 0])))
        elif (counts > 1).sum() > 1:
            steps[abs(np.median(gaps))] = _least_gap(levels)
    if jumps or not steps:
        return float(np.median(jumps or [0.0]))
    # The steps of a logged count change along its range. Each of these can only overrate them.
    levels = np.unique(np.append(samples, others) - observed)
    nearest = levels[np.argsort(np.abs(levels))[:10]]
    return min(steps[min(steps)], _least_gap(np.sort(nearest[~np.isnan(nearest)])))


def _least_gap(levels: np.ndarray) -> float:
    gaps = np.diff(levels)
    return float(gaps[gaps > 1e-9 * np.ptp(levels)].min())  # bar rounding errors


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
