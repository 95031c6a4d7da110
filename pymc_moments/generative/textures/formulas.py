"""What the image and sound statistics share. The formulas take NumPy or JAX arrays."""

import numpy as np

from pymc_moments.generative.arrays import Array

type Families = dict[str, Array]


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
