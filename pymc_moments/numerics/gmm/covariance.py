"""The covariance of the means of a (rows, moments) matrix: robust, clustered or HAC."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import signal, sparse, special

from pymc_moments.common import check_choice
from pymc_moments.numerics.columns import column_means, column_rms, reciprocal

COVARIANCES = ("robust", "homoskedastic", "hac", "cluster")

# Andrews (1991): each kernel's bandwidth is constant * (rows * a_q) ** (1 / (2 q + 1)).
ANDREWS_RULES = {"bartlett": (1.1447, 1), "parzen": (2.6614, 2), "quadratic_spectral": (1.3221, 2)}
# Beyond this many bandwidths the quadratic spectral kernel is below 6e-8, and oscillates.
QUADRATIC_SPECTRAL_REACH = 2000


@dataclass(frozen=True)
class FactoredCovariance:
    """The matrix ``left.T @ right / divisor``, which need never be formed."""

    left: np.ndarray
    right: np.ndarray
    divisor: float
    bandwidth: float | None = None

    @classmethod
    def of(cls, matrix: np.ndarray, divisor: float) -> Self:
        """Wrap a matrix that is already formed."""
        return cls(np.eye(len(matrix)), matrix, divisor)

    def __matmul__(self, other: np.ndarray) -> np.ndarray:
        return self.left.T @ (self.right @ other) / self.divisor

    def diagonal(self) -> np.ndarray:
        """Return the variances."""
        return np.einsum("ij,ij->j", self.left, self.right) / self.divisor

    def dense(self) -> np.ndarray:
        """Form the whole matrix."""
        product = self.left.T @ self.right
        return (product + product.T) / (2 * self.divisor)


def lag_weights(kernel: str, bandwidth: float, n_rows: int) -> np.ndarray:
    """Return k(j / bandwidth) for the lags j = 0, 1, ... that have any weight."""
    if bandwidth == 0:
        return np.ones(1)
    if kernel == "quadratic_spectral":
        lags = np.arange(1, min(n_rows, QUADRATIC_SPECTRAL_REACH * bandwidth))
        angle = 1.2 * np.pi * lags / bandwidth
        return np.append(1.0, 3 * special.spherical_jn(1, angle) / angle)
    x = np.arange(min(math.ceil(bandwidth), n_rows)) / bandwidth
    if kernel == "bartlett":
        return 1 - x
    return np.where(x <= 0.5, 1 - 6 * x**2 + 6 * x**3, 2 * (1 - x) ** 3)


def smooth(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Replace each row by the sum of all rows, weighted by their lag from it."""
    n_rows, n_lags = len(rows), len(weights) - 1
    window = np.concatenate([weights[:0:-1], weights])
    convolve = np.convolve if n_lags < 100 or n_rows < 500 else signal.fftconvolve
    smoothed = np.empty(rows.shape, order="F")
    # Blocks that fit the cache keep the cost of a row the same however many there are.
    size = max(2**14, 16 * n_lags)
    for first in range(0, n_rows, size):
        reach = min(first, n_lags)
        block = np.asfortranarray(rows[first - reach : first + size + n_lags])
        target = smoothed[first : first + size]
        for j, column in enumerate(block.T):
            target[:, j] = convolve(column, window)[n_lags + reach :][: len(target)]
    return smoothed


def andrews_bandwidth(rows: np.ndarray, kernel: str, standardize: bool) -> float:
    """Choose a bandwidth from an AR(1) fit to each column (Andrews, 1991).

    The published rule weights columns by their variance squared, so it depends on their units
    unless they are standardised.
    """
    now, before = rows[1:], rows[:-1]
    mean_now, mean_before = column_means(now), column_means(before)
    variance = column_rms(before) ** 2 - mean_before**2
    autocovariance = np.einsum("ij,ij->j", now, before) / len(now) - mean_now * mean_before
    slope = autocovariance * reciprocal(variance)
    noise = column_rms(now) ** 2 - mean_now**2 - slope * autocovariance
    if standardize:
        noise = noise * reciprocal(variance)
    if not (noise > 0).any():
        return 0.0
    constant, order = ANDREWS_RULES[kernel]
    slope, noise = slope[noise > 0], noise[noise > 0]
    importance = (noise / noise.max()) ** 2 / (1 - slope) ** 4
    bias = 4 * slope**2 / ((1 - slope**2) ** 2 if order == 1 else (1 - slope) ** 4)
    return constant * (len(rows) * np.average(bias, weights=importance)) ** (1 / (2 * order + 1))


def prewhiten(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit a VAR(1). Return its residuals, and the matrix that gives them their colour back."""
    now, before = rows[1:], rows[:-1]
    scale = column_rms(before)
    scale[scale == 0] = 1
    units = np.outer(scale, scale)
    slopes = np.linalg.lstsq(before.T @ before / units, before.T @ now / units, rcond=1e-13)[0]
    to_own_units = scale / scale[:, None]
    colour = np.linalg.inv(np.eye(len(scale)) - slopes)
    return now - before @ (slopes * to_own_units), colour * to_own_units


@dataclass(frozen=True)
class CovarianceRule:
    """How the rows of a moment matrix depend on one another."""

    kind: str = "robust"
    center: bool = True
    clusters: np.ndarray | None = None  # codes from 0
    kernel: str = "bartlett"
    bandwidth: float | str = "auto"
    prewhite: bool = False

    @classmethod
    def from_options(
        cls,
        covariance: str,
        center: bool,
        clusters: Any,
        kernel: str | None,
        bandwidth: float | str | None,
        prewhite: bool,
    ) -> Self:
        """Check a user's options, refusing any that would be ignored."""
        check_choice("covariance", covariance, COVARIANCES)
        for name, flag in {"center": center, "prewhite": prewhite}.items():
            if flag not in (True, False):
                raise ValueError(f"{name} must be True or False, got {flag!r}.")
        if (clusters is not None) != (covariance == "cluster"):
            raise ValueError(
                'Clustered errors need both covariance="cluster" and clusters=, one label a row.'
            )
        if covariance != "hac" and (kernel is not None or bandwidth is not None or prewhite):
            raise ValueError(
                f"kernel, bandwidth and prewhite have no effect with covariance={covariance!r}. "
                'Pass covariance="hac", or leave them out.'
            )
        kernel = "bartlett" if kernel is None else kernel
        check_choice("kernel", kernel, ANDREWS_RULES)
        bandwidth = "auto" if bandwidth is None else bandwidth
        is_positive = isinstance(bandwidth, numbers.Real) and 0 < float(bandwidth) < math.inf
        if not is_positive and bandwidth not in ("auto", "andrews"):
            raise ValueError(
                f'bandwidth must be a positive number, "auto" or "andrews", got {bandwidth!r}. '
                "L Newey-West lags are a bandwidth of L + 1."
            )
        codes = None if clusters is None else _cluster_codes(clusters)
        return cls(covariance, bool(center), codes, kernel, bandwidth, bool(prewhite))

    @property
    def is_bilinear(self) -> bool:
        """Whether combining columns before or after taking the covariance gives the same result."""
        return self.kind != "hac" or not (self.prewhite or isinstance(self.bandwidth, str))

    def count_units(self, n_rows: int) -> int:
        """Count the rows or clusters, which bound the rank of the covariance."""
        if self.clusters is None:
            return n_rows
        if len(self.clusters) != n_rows:
            raise ValueError(
                f"clusters has {len(self.clusters)} labels for {n_rows} rows. Give one label a row."
            )
        return int(self.clusters.max()) + 1

    def __call__(self, rows: np.ndarray, overwrite: bool = False) -> FactoredCovariance:
        """Estimate the covariance of the column means, S / n."""
        n_rows = len(rows)
        if self.center:
            rows = np.subtract(rows, column_means(rows), out=rows if overwrite else None)
        if self.clusters is not None:
            members = sparse.csc_array((np.ones(n_rows), self.clusters, np.arange(n_rows + 1)))
            rows = members @ rows
        if self.kind != "hac":
            return FactoredCovariance(rows, rows, n_rows**2)

        if self.prewhite:
            rows, colour = prewhiten(rows)
        bandwidth = self.bandwidth
        if isinstance(bandwidth, str):
            bandwidth = andrews_bandwidth(rows, self.kernel, standardize=bandwidth == "auto")
        if self.prewhite:
            rows = rows @ colour
        smoothed = smooth(rows, lag_weights(self.kernel, bandwidth, len(rows)))
        return FactoredCovariance(rows, smoothed, n_rows**2, float(bandwidth))


def _cluster_codes(clusters: Any) -> np.ndarray:
    if np.ndim(clusters) == 2 and np.shape(clusters)[1] == 1:
        clusters = np.ravel(clusters)
    if np.ndim(clusters) != 1:
        raise ValueError(f"clusters must hold one label a row, got shape {np.shape(clusters)}.")
    codes, labels = pd.factorize(pd.Series(clusters))
    if (codes < 0).any():
        raise ValueError(
            f"clusters is missing in {(codes < 0).sum()} rows, first in row {codes.argmin()}. "
            "Label those rows or drop them."
        )
    if len(labels) < 2:
        raise ValueError("Clustered errors need at least two clusters; all rows have one label.")
    return codes
