"""Compiled loops over the rows of a (batch, observations) array.

Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning.
"""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

_OPTIONS = {"cache": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
compiled = numba.njit(fastmath={"reassoc", "contract"}, **_OPTIONS)  # type: ignore[call-overload]
compiled_in_order = numba.njit(**_OPTIONS)  # type: ignore[call-overload]

# Below this share of unexplained sum of squares, a regressor repeats the earlier ones.
COLLINEAR = 1e-12


def by_name(formula: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """Make one of these loops pickle by name. Pickled whole, it is compiled again on loading."""
    return functools.partial(_run, formula.__name__) if formula.__module__ == __name__ else formula


def _run(name: str, *arguments: Any) -> np.ndarray:
    return globals()[name](*arguments)


@compiled
def _dot(a: np.ndarray, b: np.ndarray) -> float:
    total = 0.0
    for t in range(len(a)):
        total += a[t] * b[t]
    return total


@compiled
def _sum(x: np.ndarray) -> float:
    total = 0.0
    for t in range(len(x)):
        total += x[t]
    return total


@compiled_in_order
def _is_constant(x: np.ndarray) -> bool:
    t = 1
    while t < len(x) and x[t] == x[0]:
        t += 1
    return t == len(x)


@compiled_in_order
def _mean(x: np.ndarray) -> float:
    # A rounded mean would give a constant series some spread, and so a skewness.
    return x[0] if _is_constant(x) else _sum(x) / len(x)


@compiled_in_order
def _center(x: np.ndarray, out: np.ndarray) -> float:
    mean = _mean(x)
    for t in range(len(x)):
        out[t] = x[t] - mean
    return mean


@compiled_in_order
def means(batch: np.ndarray) -> np.ndarray:
    """Give each row's mean."""
    out = np.empty((len(batch), 1))
    for row in range(len(batch)):
        out[row, 0] = _mean(batch[row])
    return out


@compiled
def moments(batch: np.ndarray, order: int) -> np.ndarray:
    """Give the mean, the standard deviation and the standardised moments from 3 to `order`."""
    n_rows, n = batch.shape
    out = np.empty((n_rows, order))
    z, power = np.empty(n), np.empty(n)
    for row in range(n_rows):
        out[row, 0] = _center(batch[row], z)
        sd = out[row, 1] = np.sqrt(_dot(z, z) / n)
        if order > 2:
            inverse = 1 / sd if sd < np.inf else np.nan
            for t in range(n):
                z[t] *= inverse
                power[t] = z[t] * z[t]
        for k in range(2, order):
            total = 0.0
            for t in range(n):
                power[t] *= z[t]
                total += power[t]
            out[row, k] = total / n
    return out


@compiled
def zeros(batch: np.ndarray) -> np.ndarray:
    """Count each row's zeros."""
    out = np.empty((len(batch), 1))
    for row in range(len(batch)):
        x = batch[row]
        count = n_missing = 0
        for t in range(len(x)):
            count += x[t] == 0
            n_missing += np.isnan(x[t])
        out[row, 0] = np.nan if n_missing else count
    return out


@compiled
def turning_points(batch: np.ndarray) -> np.ndarray:
    """Give half the summed absolute change in the sign of each row's differences."""
    out = np.empty((len(batch), 1))
    signs = np.empty(batch.shape[1] - 1)
    for row in range(len(batch)):
        x = batch[row]
        for t in range(len(signs)):
            step = x[t + 1] - x[t]
            # The last term passes NaN on.
            signs[t] = (1.0 if step > 0 else 0.0) - (1.0 if step < 0 else 0.0) + 0.0 * step
        total = 0.0
        for t in range(len(signs) - 1):
            total += abs(signs[t + 1] - signs[t])
        out[row, 0] = total / 2
    return out


@compiled
def autocovariances(batch: np.ndarray, lags: np.ndarray, as_correlation: bool) -> np.ndarray:
    """Sum lagged products, and divide by their number or by the sum of squares."""
    n_rows, n = batch.shape
    out = np.empty((n_rows, len(lags)))
    z = np.empty(n)
    for row in range(n_rows):
        _center(batch[row], z)
        squares = _dot(z, z) if as_correlation else 0.0
        for k in range(len(lags)):
            lag = np.uint64(lags[k])  # unsigned indices need no test for wrapping around
            total = 0.0
            for t in range(np.uint64(n - lags[k])):
                total += z[t] * z[t + lag]
            out[row, k] = total / (squares if as_correlation else n - lags[k])
    return out


@compiled
def cross_correlations(first: np.ndarray, second: np.ndarray, lags: np.ndarray) -> np.ndarray:
    """Correlate `first` at time t with `second` at time t + lag."""
    n_rows, n = first.shape
    out = np.empty((n_rows, len(lags)))
    a, b = np.empty(n), np.empty(n)
    for row in range(n_rows):
        _center(first[row], a)
        _center(second[row], b)
        norm = np.sqrt(_dot(a, a)) * np.sqrt(_dot(b, b))
        for k in range(len(lags)):
            lag = lags[k]
            total = _dot(b[lag:], a) if lag >= 0 else _dot(a[-lag:], b)
            out[row, k] = total / norm if norm < np.inf else np.nan
    return out


@compiled_in_order
def _solve_normal_equations(gram: np.ndarray, out: np.ndarray) -> None:
    """Solve by LDLᵀ. `gram` holds the lower triangle of XᵀX, and yᵀX in a last row."""
    size = len(out)
    for j in range(size):
        squares = gram[j, j]
        for k in range(j):
            factor = gram[j, k] / gram[k, k]
            for i in range(j, size + 1):
                gram[i, j] -= factor * gram[i, k]
        if not gram[j, j] > COLLINEAR * squares:
            gram[j, j] = np.nan
    for j in range(size - 1, -1, -1):
        total = gram[size, j]
        for i in range(j + 1, size):
            total -= gram[i, j] * out[i]
        out[j] = total / gram[j, j]
    if np.isnan(out[0]):
        for j in range(size):
            out[j] = np.nan


@compiled
def autoregression(batch: np.ndarray, lags: np.ndarray, powers: np.ndarray) -> np.ndarray:
    """Regress each centred row on powers of its own past, without an intercept."""
    n_rows, n = batch.shape
    size, longest, highest = len(lags), max(lags), max(powers)
    out = np.zeros((n_rows, size))
    gram = np.empty((size + 1, size))
    table = np.empty(highest * n)  # the centred series, then its square, and so on
    starts = np.empty(size + 1, np.uint64)  # where each regressor, then the response, begins
    for j in range(size):
        starts[j] = (powers[j] - 1) * n + longest - lags[j]
    starts[size] = longest
    for row in range(n_rows):
        mean = _center(batch[row], table)
        if np.isfinite(mean) and _is_constant(batch[row, : n - longest]):
            continue
        for power in range(1, highest):
            lower, higher = table[(power - 1) * n :], table[power * n :]
            for t in range(n):
                higher[t] = lower[t] * table[t]
        for j in range(size):
            for i in range(j, size + 1):
                a, b = starts[i], starts[j]
                total = 0.0
                for t in range(np.uint64(n - longest)):
                    total += table[a + t] * table[b + t]
                gram[i, j] = total
        _solve_normal_equations(gram, out[row])
    return out


@compiled_in_order
def centered_differences(batch: np.ndarray) -> np.ndarray:
    """Give each row's first differences, less their mean."""
    n_rows, n = batch.shape
    out = np.empty((n_rows, n - 1))
    for row in range(n_rows):
        mean = (batch[row, n - 1] - batch[row, 0]) / (n - 1)
        for t in range(n - 1):
            out[row, t] = batch[row, t + 1] - batch[row, t] - mean
    return out


@compiled
def project(batch: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Give ``batch @ weights.T``. Unlike in BLAS, a row's rounding does not depend on the batch."""
    out = np.empty((len(batch), len(weights)))
    for row in range(len(batch)):
        for k in range(len(weights)):
            out[row, k] = _dot(batch[row], weights[k])
    return out


@compiled_in_order
def power_of_counts(batch: np.ndarray, exponent: float, table: np.ndarray) -> np.ndarray:
    """Raise to a power, reading the results for small whole numbers from `table`."""
    out = np.empty(batch.shape)
    for row in range(len(batch)):
        for t in range(batch.shape[1]):
            x = batch[row, t]
            if 0 <= x < len(table) and x == int(x):
                out[row, t] = table[np.uint64(int(x))]
            else:
                out[row, t] = x**exponent
    return out


@compiled
def mean_distances(samples: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Give each sample's mean Euclidean distance to the reference, and among its own points.

    Points lie along the last axis: `samples` is (batch, columns, n), `reference` (columns, m).
    """
    n_rows, n_columns, n = samples.shape
    m = reference.shape[1]
    out = np.empty((n_rows, 2))
    squares = np.empty(max(n, m))
    for row in range(n_rows):
        for which in range(2):
            points = samples[row] if which else reference
            total = 0.0
            for i in range(n):
                count = i if which else m
                for j in range(count):
                    squares[j] = 0.0
                for column in range(n_columns):
                    x = samples[row, column, i]
                    for j in range(count):
                        squares[j] += (points[column, j] - x) ** 2
                for j in range(count):
                    total += np.sqrt(squares[j])
            out[row, which] = 2 * total / n**2 if which else total / (n * m)
    return out


@compiled_in_order
def interpolate_ranks(ordered: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Read quantiles off sorted rows."""
    n_rows, n = ordered.shape
    out = np.empty((n_rows, len(levels)))
    for k in range(len(levels)):
        rank = levels[k] * (n - 1)
        below = int(rank)
        for row in range(n_rows):
            value = ordered[row, below]
            if rank > below:
                value += (rank - below) * (ordered[row, below + 1] - value)
            out[row, k] = value
    return out


@compiled
def band_power(spectra: np.ndarray, n: int, edges: np.ndarray, log: bool) -> np.ndarray:
    """Average the periodogram of series of length n over each band (lower, upper].

    Real and imaginary parts alternate along each row of `spectra`.
    """
    out = np.empty((len(spectra), len(edges) - 1))
    for band in range(len(edges) - 1):
        # The margin keeps a frequency that lies on an edge from being rounded across it.
        start, stop = int(edges[band] * n + 1e-9) + 1, int(edges[band + 1] * n + 1e-9) + 1
        for row in range(len(spectra)):
            total = 0.0
            for k in range(np.uint64(2 * start), np.uint64(2 * stop)):
                total += spectra[row, k] ** 2
            power = total / (n * (stop - start))
            if log:
                power = np.log(power) if power > 0 else np.nan
            out[row, band] = power
    return out
