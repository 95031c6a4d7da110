"""Gaussian mixtures whose weights, means and covariances are the outputs of a network.

A component whitens a value v as z = U (v − mean), with U lower triangular, so it is a chain of
normal conditionals, one for each coordinate. A coordinate that stands for a cell, such as a count,
takes its conditional's probability of that cell in place of the density.

The outputs are, in order: a logit for each component and one for failure; the means; the logs of
U's diagonal; and U's entries below the diagonal, row by row. Each part lists component after
component.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

import numba
import numpy as np
from scipy import special

from pymc_moments.numerics.network import Loss
from pymc_moments.numerics.weights import log_sums

# The functions that the formulas need, under the names that ``pytensor.tensor`` gives them.
NUMPY = SimpleNamespace(**vars(np), erfcx=special.erfcx)

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
HIGHEST_LOG_PRECISION = 12.0
# In training, a residual beyond this many standard deviations pulls less the farther out it is.
OUTLIER = 5.0


class Values(NamedTuple):
    """Rows of values. Each cell runs from value + below to value + above; 0 and 0 mean a point."""

    values: Any
    below: np.ndarray
    above: np.ndarray

    def rows(self, part: slice) -> "Values":
        """Select rows. A single row stands for all, and stays."""
        return self if len(self.values) == 1 else Values(*(array[part] for array in self))


@dataclass(frozen=True)
class Mixture:
    """The form of a mixture.

    Attributes
    ----------
    components, dimension : int
    band : int
        How many earlier coordinates each coordinate is regressed on.
    """

    components: int
    dimension: int
    band: int

    @cached_property
    def _pairs(self) -> tuple[np.ndarray, np.ndarray]:
        rows, columns = np.tril_indices(self.dimension, -1)
        near = rows - columns <= self.band
        return rows[near], columns[near]

    @cached_property
    def _sizes(self) -> np.ndarray:
        k, d = self.components, self.dimension
        return np.array([k + 1, k * d, k * d, k * len(self._pairs[0])])

    @property
    def n_outputs(self) -> int:
        """How many numbers describe the mixture at one input."""
        return int(self._sizes.sum())

    @property
    def paces(self) -> np.ndarray:
        """How fast to learn each output. U's many entries would otherwise soon fit the noise."""
        return np.repeat([1.0, 1.0, 0.5, 1 / (1 + self.band)], self._sizes)

    def initial_outputs(self, failure_rate: float, rng: np.random.Generator) -> np.ndarray:
        """Describe components that differ a little, and together are near a standard normal."""
        k, d = self.components, self.dimension
        logits = np.log([*[(1 - failure_rate) / k] * k, failure_rate + 1e-9])
        means = rng.normal(0, 0.4 * (k > 1), k * d)
        log_diagonal = np.repeat(np.linspace(-0.4, 0.6, k) * (k > 1), d)
        return np.concatenate([logits, means, log_diagonal, np.zeros(self._sizes[3])])

    def log_density(self, outputs: Any, given: Values, xp: Any = NUMPY) -> Any:
        """Return log(P(success) × density) for each row. `given` may hold one row for all."""
        log_weights, terms, _, _ = self._chain(outputs, given, xp)
        return log_sum_exp(log_weights + terms.sum(axis=-1), xp)

    def chain_cdf(
        self, outputs: np.ndarray, given: Values, uniforms: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each coordinate's conditional CDF, and the log density of those before it.

        `uniforms` picks a place within each cell, so that true draws give uniform results.
        """
        log_weights, terms, z, diagonal = self._chain(outputs, given, NUMPY)
        before = log_weights[..., None] + np.cumsum(terms, axis=-1) - terms
        low, high = (special.ndtr(z + diagonal * end[:, None]) for end in given[1:])
        cdf = (special.softmax(before, axis=1) * (low + uniforms[:, None] * (high - low))).sum(1)
        return cdf, special.logsumexp(before, axis=1)

    def _chain(self, outputs: Any, given: Values, xp: Any) -> tuple[Any, Any, Any, Any]:
        """Return the log weights, then log terms, z and U's diagonal as (rows, components, d)."""
        k, d = self.components, self.dimension
        ends = np.cumsum(self._sizes).tolist()
        logits = outputs[:, : ends[0]]
        gaps = given.values[:, None] - outputs[:, ends[0] : ends[1]].reshape((-1, k, d))
        log_diagonal = outputs[:, ends[1] : ends[2]].reshape((-1, k, d))
        log_diagonal = xp.clip(log_diagonal, -HIGHEST_LOG_PRECISION, HIGHEST_LOG_PRECISION)
        diagonal = xp.exp(log_diagonal)
        z = diagonal * gaps
        rows, columns = self._pairs
        if len(rows):
            # Products with 0-1 matrices gather and scatter fast in NumPy and PyTensor alike.
            pick = np.eye(d, dtype=outputs.dtype)
            spread = gaps.reshape((-1, d)).astype(outputs.dtype) @ pick[:, columns]
            products = outputs[:, ends[2] :].reshape((-1, len(rows))) * spread
            z = z + (products @ pick[rows]).reshape((-1, k, d))
        terms = log_diagonal - z**2 / 2 - LOG_ROOT_TWO_PI
        if (is_cell := (given.above > given.below)[:, None]).any():
            below = np.where(is_cell, given.below[:, None], -1)
            cells = log_normal_mass(z + diagonal * below, z + diagonal * given.above[:, None], xp)
            terms = xp.where(is_cell, cells, terms)
        return logits[:, :k] - log_sum_exp(logits, xp)[:, None], terms, z, diagonal

    def loss(self, given: Values) -> Loss:
        """Make the training loss, −`log_density` with gentler tails. NaN marks a failure."""
        failed = np.isnan(given.values[:, 0])
        arrays = [np.nan_to_num(array).astype(np.float32) for array in given]

        def loss(outputs: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return _loss(outputs, rows, failed, *arrays, self.components, self.band)

        return loss


def log_sum_exp(values: Any, xp: Any = NUMPY) -> Any:
    """Return log Σ exp over the last axis of finite values."""
    return log_sums(values, -1) if xp is NUMPY else xp.logsumexp(values, axis=-1)


def log_normal_mass(low: Any, high: Any, xp: Any = NUMPY) -> Any:
    """Return log(Φ(high) − Φ(low)), with a finite value and gradient in both far tails."""

    def log_cdf(z: Any) -> Any:
        return xp.log(xp.erfcx(-z / math.sqrt(2)) / 2) - z**2 / 2

    # By symmetry, work in the lower tail.
    low, high = xp.minimum(low, -high), xp.minimum(xp.minimum(high, -low), 8)
    upper = log_cdf(high)
    ratio = xp.minimum(log_cdf(xp.maximum(low, high - 40)) - upper, -1e-14)
    return upper + xp.log(-xp.expm1(ratio))


@numba.njit(cache=True, fastmath=True, error_model="numpy", inline="always")
def _penalty(z: float) -> tuple[float, float]:
    """Return z²/2 and its slope, with logarithmic growth beyond `OUTLIER`."""
    if abs(z) <= OUTLIER:
        return z * z / 2, z
    return OUTLIER**2 * (0.5 + math.log(abs(z) / OUTLIER)), OUTLIER**2 / z


@numba.njit(cache=True, fastmath=True, error_model="numpy")
def _cell_loss(z: float, below: float, above: float) -> tuple[float, float, float]:
    """Return −log P(z + below < Z < z + above), and its slopes in z and in the log of the width."""
    low, high = z + below, z + above
    if above - below < 0.05:
        value, slope = _penalty((low + high) / 2)
        value += LOG_ROOT_TWO_PI - math.log(above - below)
        return value, slope, slope * (below + above) / 2 - 1
    if low > OUTLIER or high < -OUTLIER:
        near = below if low > 0 else above
        value, slope = _penalty(z + near)
        return value + LOG_ROOT_TWO_PI + math.log(OUTLIER), slope, slope * near
    mass, slope, stretch = 0.0, 0.0, 0.0
    for sign, end in ((-1.0, below), (1.0, above)):
        edge = z + end
        if abs(edge) < 8:
            height = sign * math.exp(-edge * edge / 2 - LOG_ROOT_TWO_PI)
            mass += sign * math.erf(edge / math.sqrt(2)) / 2
            slope, stretch = slope + height, stretch + height * end
        else:
            mass += sign * math.copysign(0.5, edge)
    return -math.log(mass), -slope / mass, -stretch / mass


@numba.njit(cache=True, fastmath=True, error_model="numpy", inline="always")
def _softmax(values: np.ndarray) -> float:
    """Turn log values into shares in place, and return the log of their sum."""
    top, total = values[0], 0.0
    for value in values:
        top = max(top, value)
    for index in range(len(values)):
        # Smaller shares would make subnormal gradients, on which arithmetic crawls.
        gap = values[index] - top
        values[index] = math.exp(gap) if gap > -18 else 0.0
        total += values[index]
    for index in range(len(values)):
        values[index] /= total
    return top + math.log(total)


@numba.njit(cache=True, fastmath=True, error_model="numpy")
def _loss(
    outputs: np.ndarray,
    rows: np.ndarray,
    failed: np.ndarray,
    values: np.ndarray,
    below: np.ndarray,
    above: np.ndarray,
    k: int,
    band: int,
) -> tuple[np.ndarray, np.ndarray]:
    d, first_entry = values.shape[1], k + 1 + 2 * k * values.shape[1]
    n_entries = (outputs.shape[1] - first_entry) // k
    losses, gradient = np.empty(len(rows)), np.zeros(outputs.shape, outputs.dtype)
    weights, shares, gaps = np.empty(k + 1), np.empty(k), np.empty(d, outputs.dtype)
    pulls = np.empty(d, outputs.dtype)
    for n, row in enumerate(rows):
        out, slopes = outputs[n], gradient[n]
        for c in range(k + 1):
            weights[c] = out[c]
        losses[n] = _softmax(weights)
        for c in range(k + 1):
            slopes[c] = weights[c]
        if failed[row]:
            losses[n] -= out[k]
            slopes[k] -= 1
            continue
        for c in range(k):
            mean_at, entry = k + 1 + c * d, first_entry + c * n_entries
            shares[c] = out[c]
            for i in range(d):
                gaps[i] = values[row, i] - out[mean_at + i]
                raw = out[mean_at + k * d + i]
                log_diagonal = min(max(raw, -HIGHEST_LOG_PRECISION), HIGHEST_LOG_PRECISION)
                diagonal, first = math.exp(np.float32(log_diagonal)), max(0, i - band)
                # Unsigned indices cannot wrap around, which lets these loops vectorise.
                start, at, count = np.uint64(first), np.uint64(entry), np.uint64(i - first)
                z = diagonal * gaps[i]
                for j in range(count):
                    z += out[at + j] * gaps[start + j]
                if above[row, i] > below[row, i]:
                    value, slope, stretch = _cell_loss(
                        z, diagonal * below[row, i], diagonal * above[row, i]
                    )
                else:
                    value, slope = _penalty(z)
                    value, stretch = value + LOG_ROOT_TWO_PI - log_diagonal, -1.0
                shares[c] -= value
                pull = np.float32(slope)
                pulls[i] = pull * diagonal
                if raw == log_diagonal:
                    slopes[mean_at + k * d + i] = pulls[i] * gaps[i] + stretch
                for j in range(count):
                    slopes[at + j] = pull * gaps[start + j]
                    pulls[start + j] += pull * out[at + j]
                entry += i - first
            for i in range(d):
                slopes[mean_at + i] = -pulls[i]
        losses[n] -= _softmax(shares)
        for c in range(k):
            share = np.float32(shares[c])
            slopes[c] -= share
            for i in range(d):
                slopes[k + 1 + c * d + i] *= share
                slopes[k + 1 + (k + c) * d + i] *= share
            entries = slopes[first_entry + c * n_entries : first_entry + (c + 1) * n_entries]
            for j in range(n_entries):
                entries[j] *= share
    return losses, gradient
