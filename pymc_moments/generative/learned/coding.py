"""Put data of any units on the scale that networks learn best on, and take samples back."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import ndtr, ndtri
from scipy.stats import iqr, rankdata

from pymc_moments.generative.arrays import Array, namespace

N_KNOTS = 257
MOST_LEVELS = 32  # a column on a grid with more steps than this is treated as continuous
WIDEST_SPAN = 12  # in robust standard deviations; a column that spans more has heavy tails
CODED_RANGE = 3.0  # of pixels and columns with few levels: about that of a standardised uniform


class Limits(NamedTuple):
    """The range of each coded column, and the spacing of its values (0 if continuous)."""

    low: np.ndarray
    high: np.ndarray
    step: np.ndarray

    def impose(self, raw: jax.Array) -> jax.Array:
        """Clip and round. Gradients are those of a soft clip, so that no column gets stuck."""
        spacing = jnp.where(self.step > 0, self.step, 1)
        rounded = self.low + jnp.round((raw - self.low) / spacing) * spacing
        hard = jnp.clip(jnp.where(self.step > 0, rounded, raw), self.low, self.high)
        excess = jnp.abs(raw - jnp.clip(raw, self.low, self.high))
        slope = jax.lax.stop_gradient(1 / (1 + 4 * excess) ** 2)
        return jax.lax.stop_gradient(hard) + slope * (raw - jax.lax.stop_gradient(raw))


class Coding(NamedTuple):
    """A rising, piecewise linear map for each column, from `codes` to `values`.

    Attributes
    ----------
    codes, values : ndarray
        The map's knots, as (knots, columns).
    step : ndarray
        The spacing of the grid that each column lies on, or 0.
    coded_step : ndarray
        The same in coded units, or 0 where the map is not linear.
    """

    codes: np.ndarray
    values: np.ndarray
    step: np.ndarray
    coded_step: np.ndarray

    @property
    def limits(self) -> Limits:
        """The values that coded data can take."""
        return Limits(self.codes[0], self.codes[-1], self.coded_step)

    def decode(self, coded: np.ndarray) -> np.ndarray:
        """Take (rows, columns) of codes back to the data's units."""
        columns = zip(coded.T, self.codes.T, self.values.T, strict=True)
        data = np.column_stack([np.interp(*column) for column in columns])
        low, spacing = self.values[0], np.where(self.step > 0, self.step, 1)
        rounded = low + np.round((data - low) / spacing) * spacing
        return np.clip(np.where(self.step > 0, rounded, data), low, self.values[-1])


class Squash(NamedTuple):
    """The smooth coding for a user's generator: standardise robustly, and pull in the tails."""

    center: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, data: np.ndarray) -> "Squash":
        """Measure the data. Pixels share a scale, and a constant column borrows the others'."""
        robust = iqr(data, axis=0, scale="normal")
        scale = np.where(robust > 0, robust, data.std(axis=0))
        varies = np.ptp(data, axis=0) > 0
        typical = np.mean(scale[varies] if data.ndim > 1 else scale)
        return cls(np.median(data, axis=0), np.where(varies & (data.ndim <= 2), scale, typical))

    def apply(self, data: Array) -> Array:
        """Code NumPy or JAX data."""
        return 2 * namespace(data).asinh((data - self.center) / (2 * self.scale))


def encode(data: np.ndarray) -> tuple[Coding, np.ndarray]:
    """Choose a coding for a table or a stack of images. Return it and the (rows, columns) codes.

    Pixels share one linear scale. Each column of a table has its own, unless its tails are heavy:
    then it is replaced by the normal scores of its ranks. Ranks are not used throughout because
    they close the gaps between clusters.
    """
    flat = data.reshape(len(data), -1)
    if data.ndim > 2:
        steps = np.full(flat.shape[1], _grid_step(flat))
        *knots, coded = _linear(flat, steps, unit=np.ptp(flat) / CODED_RANGE)
    else:
        parts = [_code_column(column) for column in flat.T]
        *knots, coded = (np.stack(part, axis=-1) for part in zip(*parts, strict=True))
    return Coding(*knots), coded


def _code_column(column: np.ndarray) -> tuple:
    step, span = _grid_step(column), np.ptp(column)
    if span < (MOST_LEVELS + 0.5) * step or span == 0:
        return _linear(column, step, unit=span / CODED_RANGE or 1.0)
    if span < WIDEST_SPAN * iqr(column, scale="normal"):
        return _linear(column, step, unit=column.std())
    n = len(column)
    # Values tied at an end, such as zeros, go to the inner edge of their ranks, where clipping
    # puts all that the generator draws beyond it.
    first, last = np.sum(column == column.min()), n + 1 - np.sum(column == column.max())
    ranks = np.clip(rankdata(column), first, last)
    codes = np.linspace(ndtri((first - 0.5) / n), ndtri((last - 0.5) / n), N_KNOTS)
    values = np.interp(ndtr(codes) * n + 0.5, np.arange(1, n + 1), np.sort(column))
    values[[0, -1]] = column.min(), column.max()
    return codes, values, step, 0.0, ndtri((ranks - 0.5) / n)


def _linear(data: np.ndarray, step: float | np.ndarray, unit: float) -> tuple:
    """Return the fields of a `Coding` and then the codes, for one column or for several."""
    values, center = np.linspace(data.min(0), data.max(0), N_KNOTS), data.mean(0)
    return (values - center) / unit, values, step, step / unit, (data - center) / unit


def _grid_step(values: np.ndarray) -> float:
    """Return the spacing of an even grid that holds every value, or 0 if there is none."""
    levels = np.unique(values)
    if len(levels) > 1:
        span = levels[-1] - levels[0]
        n_steps = np.round(span / np.diff(levels).min())
        positions = (levels - levels[0]) / span * n_steps
        if n_steps < 1e7 and np.allclose(positions, np.round(positions), rtol=0, atol=1e-3):
            return span / n_steps
    is_whole = np.all(levels == np.round(levels)) and np.abs(levels).max() < 2**53
    return 1.0 if is_whole else 0.0
