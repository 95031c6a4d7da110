"""Statistics that compare a whole unordered sample with the observed one."""

import numbers
from typing import Any

import numpy as np
from scipy.spatial.distance import pdist

from pymc_moments.common import RandomSeed, check_count, check_positive
from pymc_moments.summaries import loops
from pymc_moments.summaries.arrays import observed_array
from pymc_moments.summaries.base import MOST_STATISTICS, Statistic, Summary
from pymc_moments.summaries.sorting import sorted_rows

MOST_POINTS_FOR_BANDWIDTH = 1000


def wasserstein_distance(observed: Any, p: float = 1) -> Summary:
    """Take the Wasserstein distance to a one-dimensional sample, labelled ``wasserstein``.

    The observed data give 0, so ABC keeps the simulations whose distance is within epsilon.
    Samples may differ in size.

    Parameters
    ----------
    observed : array_like
        The observed sample.
    p : float
        The order, at least 1.

    Examples
    --------
    >>> wasserstein_distance([0, 1, 2, 3]).of([5, 4, 3, 2]).to_dict()
    {'wasserstein': 2.0}
    """
    if not (isinstance(p, numbers.Real) and 1 <= p < np.inf):
        raise ValueError(f"p must be a finite number of at least 1, got {p!r}.")
    return Statistic(["wasserstein"], _wasserstein, np.sort(observed_array(observed)), p)


def energy_distance(observed: Any, *, standardize: bool = True) -> Summary:
    """Take the energy distance to a multivariate sample, labelled ``energy_distance``.

    It is √(2 E‖X − Y‖ − E‖X − X′‖ − E‖Y − Y′‖) between the two empirical distributions, and 0 for
    the observed data. Samples may differ in size. The cost grows with the square of that size, so
    prefer `mmd_features` beyond a few hundred points.

    Parameters
    ----------
    observed : array_like
        The observed sample, as (observations, columns) or (observations,).
    standardize : bool
        Divide each column by its spread in the observed sample, so that units do not matter.

    Examples
    --------
    >>> energy_distance([[0, 0], [0, 0]], standardize=False).of([[0, 8]]).to_dict()
    {'energy_distance': 4.0}
    """
    sample = observed_array(observed, multivariate=True)
    center = np.median(sample, axis=0)
    spread = _spread(sample) if standardize else np.ones_like(center)
    reference = np.ascontiguousarray(((sample - center) / spread).T)
    within = loops.mean_distances(reference[np.newaxis], reference)[0, 1]
    return Statistic(
        ["energy_distance"], _energy, center, spread, reference, within, multivariate=True
    )


def mmd_features(
    observed: Any,
    n_features: int = 64,
    *,
    bandwidth: float | None = None,
    random_seed: RandomSeed = 0,
) -> Summary:
    """Average random Fourier features over a sample, labelled ``fourier[0]`` and so on.

    The Euclidean distance between two samples' vectors approximates their maximum mean discrepancy
    under the kernel exp(−‖x − y‖² / 2h²), where each column is divided by its spread in the
    observed sample. The features are bounded means, so they suit synthetic likelihoods too.

    Parameters
    ----------
    observed : array_like
        The observed sample, as (observations, columns) or (observations,).
    n_features : int
        An even number: each random frequency gives a cosine and a sine.
    bandwidth : float, optional
        h, in units of spread. The default is the median distance between distinct observed points.
    random_seed : int, Generator or SeedSequence
        Picks the frequencies. The default is fixed, so that the statistics are the same each time.

    Examples
    --------
    >>> points = np.random.default_rng(0).normal(size=(100, 2))
    >>> mmd_features(points, 16).of(points).shape
    (16,)
    """
    n_frequencies, is_odd = divmod(check_count("n_features", n_features, 2, MOST_STATISTICS), 2)
    if is_odd:
        raise ValueError(f"n_features must be even, got {n_features}.")
    sample = observed_array(observed, multivariate=True)
    center, spread = np.median(sample, axis=0), _spread(sample)
    if bandwidth is None:
        distinct = np.unique(sample, axis=0)
        stride = -(-len(distinct) // MOST_POINTS_FOR_BANDWIDTH)
        bandwidth = float(np.median(pdist(distinct[::stride] / spread)))
    check_positive("bandwidth", bandwidth)
    normals = np.random.default_rng(random_seed).standard_normal((n_frequencies, len(center)))
    # Single precision is ample for phases of standardised data, and its sine is vectorised.
    frequencies = (normals / bandwidth).astype(np.float32)
    names = [f"fourier[{k}]" for k in range(2 * n_frequencies)]
    return Statistic(names, _fourier_means, center, spread, frequencies, multivariate=True)


def _spread(sample: np.ndarray) -> np.ndarray:
    """Estimate each column's sd from its quartiles, or directly where those coincide."""
    if constant := np.flatnonzero(np.ptp(sample, axis=0) == 0).tolist():
        raise ValueError(
            f"Columns {constant} of observed are constant, so they have no scale. Drop them."
        )
    lower, upper = np.quantile(sample, [0.25, 0.75], axis=0)
    return np.where(upper > lower, (upper - lower) / 1.349, sample.std(axis=0))


def _standardized(batch: np.ndarray, center: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Standardise, and put the points along the last axis."""
    if batch.shape[2] != len(center):
        raise ValueError(
            f"The observed sample has {len(center)} columns, but a data set has shape "
            f"{batch.shape[1:]}. Both must be (observations, columns)."
        )
    points = batch.transpose(0, 2, 1).copy()
    points -= center[:, np.newaxis]
    points /= spread[:, np.newaxis]
    return points


def _wasserstein(batch: np.ndarray, reference: np.ndarray, p: float) -> np.ndarray:
    n, m = batch.shape[1], len(reference)
    gaps = sorted_rows(batch)
    if n == m:
        widths = np.full(n, 1 / n)
    else:
        # Both quantile functions are flat between these steps, counted in units of 1 / (n m).
        steps = np.union1d(np.arange(n) * m, np.arange(m) * n)
        widths = np.diff(steps, append=n * m) / (n * m)
        gaps, reference = gaps.take(steps // m, axis=1), reference[steps // n]
    gaps -= reference
    np.abs(gaps, out=gaps)
    if p == 1:
        return loops.project(gaps, widths[np.newaxis])
    return loops.project(gaps**p, widths[np.newaxis]) ** (1 / p)


def _energy(
    batch: np.ndarray, center: np.ndarray, spread: np.ndarray, reference: np.ndarray, within: float
) -> np.ndarray:
    between, among = loops.mean_distances(_standardized(batch, center, spread), reference).T
    squared = 2 * between - among - within
    # The root would magnify what rounding leaves of the distance between equal samples.
    return np.sqrt(np.where(squared < 1e-13 * between, 0, squared))[:, np.newaxis]


def _fourier_means(
    batch: np.ndarray, center: np.ndarray, spread: np.ndarray, frequencies: np.ndarray
) -> np.ndarray:
    points = _standardized(batch, center, spread).astype(np.float32)
    step = max(1, 2**15 // (batch.shape[1] * len(frequencies)))
    sums = np.empty((len(batch), 2, len(frequencies)))
    for start in range(0, len(batch), step):
        phases = frequencies @ points[start : start + step]
        sums[start : start + step, 0] = np.cos(phases).sum(axis=2)
        sums[start : start + step, 1] = np.sin(phases).sum(axis=2)
    return sums.reshape(len(batch), -1) / (batch.shape[1] * np.sqrt(len(frequencies)))
