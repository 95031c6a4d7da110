"""Importance weights, held as logarithms."""

import numpy as np


def log_sum(log_values: np.ndarray) -> float:
    """Return log Σ exp, which is minus infinity for no values."""
    top = log_values.max(initial=-np.inf)
    return float(top + np.log(np.exp(log_values - top).sum())) if np.isfinite(top) else float(top)


def log_sums(log_values: np.ndarray, axis: int = 0) -> np.ndarray:
    """Return log Σ exp along an axis of finite values, several times faster than SciPy does."""
    top = log_values.max(axis=axis, keepdims=True)
    return top.squeeze(axis) + np.log(np.exp(log_values - top).sum(axis=axis))


def normalise(log_weights: np.ndarray) -> np.ndarray:
    """Return weights that sum to one."""
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def weighted_variance(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each column's variance under weights that sum to one."""
    return weights @ (values - weights @ values) ** 2


def effective_size(log_weights: np.ndarray) -> float:
    """Return Kish's effective sample size, (Σw)² / Σw²."""
    if log_weights.max(initial=-np.inf) == -np.inf:
        return 0.0
    weights = normalise(log_weights)
    return float(1 / (weights @ weights))


def clip_largest(log_weights: np.ndarray, count: int) -> np.ndarray:
    """Level the `count` largest weights, so that a few outliers cannot steer an adaptation."""
    count = min(count, int((log_weights > -np.inf).sum()))
    if count == 0:
        return log_weights
    return np.minimum(log_weights, np.partition(log_weights, -count)[-count])


def resample(log_weights: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Return sorted indices by systematic resampling."""
    edges = np.cumsum(normalise(log_weights))
    return np.searchsorted(edges, edges[-1] * (np.arange(size) + rng.random()) / size, side="right")
