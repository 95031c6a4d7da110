"""What the image and sound statistics share. Formulas here take NumPy or JAX arrays."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

# A NumPy or a JAX array. NumPy input never starts JAX, which hangs in the forked workers of
# `pm.sample` once their parent has used it.
type Array = Any
type Families = dict[str, Array]


def namespace(array: Array) -> Any:
    """Return `numpy` or `jax.numpy`, whichever the array belongs to."""
    return array.__array_namespace__()


def is_traced(data: Any) -> bool:
    """Tell whether JAX is tracing the data, so that it has a shape but no values."""
    return hasattr(data, "aval") and not hasattr(type(data), "__dlpack_device__")


def as_signal(name: str, data: ArrayLike) -> np.ndarray:
    """Return real, finite numbers as float64, or refuse them."""
    values = np.ma.asarray(data)
    if values.dtype.kind not in "biuf":
        raise TypeError(
            f"{name} must be an array of real numbers, got {type(data).__name__} with dtype "
            f"{values.dtype}. If it names a file, read the file into an array first."
        )
    signal = np.asarray(np.ma.filled(values.astype(float), np.nan))
    bad = ~np.isfinite(signal)
    if bad.any():
        raise ValueError(
            f"{name} has {bad.sum()} NaN, infinite or masked values, the first at index "
            f"{np.argwhere(bad)[0].tolist()}. Fill them in, or cut them off."
        )
    return signal


def power(z: Array) -> Array:
    """Return the squared modulus, which unlike `abs` is smooth at zero."""
    return z.real**2 + z.imag**2


def shape_moments(centered: Array, std: Array) -> tuple[Array, Array]:
    """Return the skewness and kurtosis along the last axis."""
    z = centered * (1 / std[..., None])
    squared = z * z
    return (squared * z).mean(-1), (squared * squared).mean(-1)


def mirror_counts(length: int) -> np.ndarray:
    """Count the frequencies of the full transform that each bin of a real FFT stands for."""
    bins = np.arange(length // 2 + 1)
    return np.where((bins == 0) | (2 * bins == length), 1.0, 2.0)
