"""Arrays of either NumPy or JAX. This module never imports JAX."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

# A NumPy or a JAX array. NumPy input never starts JAX, which hangs in the forked workers of
# `pm.sample` once their parent has used it.
type Array = Any


def namespace(array: Array) -> Any:
    """Return `numpy` or `jax.numpy`, whichever the array belongs to."""
    return array.__array_namespace__()


def is_traced(data: Any) -> bool:
    """Tell whether JAX is tracing the data, so that it has a shape but no values."""
    return hasattr(data, "aval") and not hasattr(type(data), "__dlpack_device__")


def as_finite(name: str, data: ArrayLike) -> np.ndarray:
    """Return real, finite numbers as float64, or refuse them."""
    values = np.ma.asarray(data)
    if values.dtype.kind not in "biuf":
        raise TypeError(
            f"{name} must be an array of real numbers, got {type(data).__name__} with dtype "
            f"{values.dtype}. If it names a file, read the file into an array first."
        )
    floats = np.asarray(np.ma.filled(values.astype(float), np.nan))
    bad = ~np.isfinite(floats)
    if bad.any():
        raise ValueError(
            f"{name} has {bad.sum()} NaN, infinite or masked values, the first at index "
            f"{np.argwhere(bad)[0].tolist()}. Fill them in, or cut them off."
        )
    return floats
