"""Turning data, as people hold them, into the arrays that formulas take."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

type Batch = np.ndarray | list[np.ndarray]

# Rows are taken this many numbers at a time, so that every pass over them stays in the cache.
CHUNK_SIZE = 2**16


def as_array(data: Any) -> np.ndarray:
    """Turn lists, pandas objects and masked arrays into an array, with NaN in missing cells."""
    if isinstance(data, np.ma.MaskedArray):
        return np.ma.filled(data.astype(float), np.nan)
    array = np.asarray(data)
    return np.where(pd.isna(array), np.nan, array).astype(float) if array.dtype == object else array


def observed_array(observed: Any, *, multivariate: bool = False) -> np.ndarray:
    """Return a float copy of the observed data that a statistic is built on, or refuse them."""
    data = as_array(observed).astype(float)
    if data.ndim == 1:
        data = data[:, np.newaxis]
    if data.ndim != 2 or data.size < 2 or (data.shape[1] > 1 and not multivariate):
        shape = "(observations, columns)" if multivariate else "(observations,)"
        raise ValueError(
            f"observed must be one data set of shape {shape} with at least two values, "
            f"got shape {np.shape(observed)}."
        )
    if n_bad := np.count_nonzero(~np.isfinite(data)):
        raise ValueError(
            f"observed has {n_bad} missing or infinite values. Drop them, and drop the same "
            "positions from the simulated data."
        )
    return data if multivariate else data[:, 0]


def as_batch(data: Any) -> Batch:
    """Return one array, or a list of arrays if the data sets differ in shape."""
    if type(data) is np.ndarray and not data.dtype.hasobject:
        return data
    if isinstance(data, list | tuple):
        data = [as_array(row) for row in data]
        if len({row.shape for row in data}) > 1:
            return data
    return as_array(data)


def in_chunks(function: Callable[[np.ndarray], np.ndarray], batch: np.ndarray) -> np.ndarray:
    """Apply a function to C-ordered float64 rows, a few at a time."""
    if batch.dtype.kind not in "biuf":
        raise TypeError(f"Statistics need real numbers, got data of type {batch.dtype}.")
    if batch.size <= CHUNK_SIZE:
        return function(np.ascontiguousarray(batch, dtype=float))
    step = max(1, CHUNK_SIZE // batch[0].size)
    chunks = (batch[start : start + step] for start in range(0, len(batch), step))
    return np.concatenate([function(np.ascontiguousarray(chunk, dtype=float)) for chunk in chunks])
