"""Turning simulated statistics into standardised features, whose mean an estimator matches."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from pymc_moments.numerics.columns import column_means
from pymc_moments.numerics.distances import MAD_TO_SD
from pymc_moments.numerics.gmm.weights import DenseWeights
from pymc_moments.numerics.synthetic import mean_and_covariance

# A pile of collapsed runs lies at least this many standard deviations from the other runs,
# and within this share of its distance to the data from its own extreme.
PILE_DISTANCE, PILE_WIDTH = 4.0, 0.03


def collapse_floors(statistics: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Return, for each statistic, a floor that parts runs like the data from collapsed ones.

    An outbreak that dies out or a population that goes extinct leaves a tight pile at the bottom
    of some statistic, with a valley between it and the other runs. The data plainly did not
    collapse, so a mean over both kinds would describe neither. Without a pile, the floor is -inf.
    """
    floors = np.full(len(observed), -np.inf)
    with np.errstate(all="ignore"):
        heights = (statistics - statistics.min(axis=0)) / (observed - statistics.min(axis=0))
    low, valley = (heights < PILE_WIDTH).sum(axis=0), (np.abs(heights - 0.35) < 0.15).sum(axis=0)
    is_above = observed > statistics.min(axis=0)
    for index in np.flatnonzero(is_above & (low >= 3) & (valley <= low / 5)):
        rest = heights[heights[:, index] > 0.35, index]
        if len(rest) < max(20, len(heights) / 10):
            continue
        middle = np.median(rest)
        if 0 < PILE_DISTANCE * MAD_TO_SD * np.median(np.abs(rest - middle)) < middle:
            floors[index] = 0.65 * statistics[:, index].min() + 0.35 * observed[index]
    return floors


@dataclass(frozen=True)
class Targets:
    """What simulations are to match.

    Attributes
    ----------
    statistics : ndarray of shape (rows, statistics)
        Those of the data, or of each replicate or resample.
    n_data_sets : int
        How many independent data sets the rows are worth.
    with_products : bool
        Whether the covariance is matched as well as the mean.
    """

    statistics: np.ndarray
    n_data_sets: int = 1
    with_products: bool = False

    @cached_property
    def mean(self) -> np.ndarray:
        """The observed statistics."""
        return self.statistics.mean(axis=0)


@dataclass(frozen=True)
class Features:
    """The statistics, whitened by their mean and covariance at one parameter value.

    Least squares on these features is efficiently weighted simulated moments. With their products
    added, it is a Fisher scoring step for the synthetic likelihood, log-determinant included.

    Attributes
    ----------
    floors, ceilings : ndarray
        Runs outside these collapsed, and are left out like failed ones.
    constant : ndarray of bool
        The statistics that were the same in every run.
    sample : ndarray
        The runs that gave the mean and covariance.
    share : float
        The share of all runs that `sample` holds.
    targets : Targets
        What is matched. Features are in standard errors of the targets' mean.
    """

    mean: np.ndarray
    covariance: np.ndarray
    weights: DenseWeights
    floors: np.ndarray
    ceilings: np.ndarray
    constant: np.ndarray
    sample: np.ndarray
    share: float
    targets: Targets

    @classmethod
    def fit(cls, runs: np.ndarray, targets: Targets) -> Self | None:
        """Learn the features from (runs, statistics), or return None if too few runs are usable."""
        sample, observed = runs[~np.isnan(runs[:, 0])], targets.mean
        if len(sample) < len(observed) + 5:
            return None
        floors, ceilings = collapse_floors(sample, observed), -collapse_floors(-sample, -observed)
        sample = sample[((sample > floors) & (sample < ceilings)).all(axis=1)]
        if len(sample) < len(observed) + 5:
            return None
        with np.errstate(all="ignore"):
            (mean,), (covariance,) = mean_and_covariance(sample[None])
            # Were the data one more run, a constant statistic that misses them would vary so much.
            constant = covariance.diagonal() == 0
            covariance += np.diag(constant * (observed - mean) ** 2 / len(sample))
        if not np.isfinite(covariance).all() or not covariance.any():
            return None
        weights, share = DenseWeights.from_covariance(covariance), len(sample) / len(runs)
        return cls(mean, covariance, weights, floors, ceilings, constant, sample, share, targets)

    def usable(self, runs: np.ndarray) -> np.ndarray:
        """Mark the runs that neither failed nor collapsed."""
        return ((runs > self.floors) & (runs < self.ceilings)).all(axis=1)

    def whiten(self, runs: np.ndarray) -> np.ndarray:
        """Return rows with mean zero and unit covariance at the features' own parameter value."""
        return (runs - self.mean) @ self.weights.root.T

    def average(self, runs: np.ndarray) -> np.ndarray:
        """Return the mean features of some runs."""
        means = self.whiten(column_means(runs))
        if self.targets.with_products:
            white = self.whiten(runs)
            means = np.append(means, white.T @ white / (len(white) * np.sqrt(2)))
        return self.unit * means

    @cached_property
    def goal(self) -> np.ndarray:
        """The mean features of the targets."""
        return self.average(self.targets.statistics)

    @property
    def unit(self) -> float:
        """One data set's standard deviation, in standard errors of the targets' mean."""
        return self.targets.n_data_sets**0.5

    def project(self, runs: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Return each run's features times (features, directions), without forming the features."""
        white = self.whiten(runs)
        size = white.shape[1]
        projected = white @ directions[:size]
        if self.targets.with_products:
            for index, form in enumerate(directions[size:].T):
                projected[:, index] += np.vecdot(white @ form.reshape(size, size), white) / 2**0.5
        return self.unit * projected

    @cached_property
    def deviance(self) -> float:
        """The mean of -2 log synthetic likelihood over the targets, which ranks solutions."""
        root = self.weights.root[:, self.weights.used]
        log_volume = -2 * np.log(root.diagonal() / np.sqrt(2 * np.pi)).sum()
        distance = (self.whiten(self.targets.statistics) ** 2).sum(axis=1).mean()
        return float(distance + log_volume - 2 * np.log(self.share))
