"""ABC kernels: log K(d / epsilon), with K(0) = 1."""

from collections.abc import Callable

import numpy as np

type LogKernel = Callable[[np.ndarray, float], np.ndarray]


def uniform(distance: np.ndarray, epsilon: float) -> np.ndarray:
    """Hard ABC: 1 up to epsilon, which may be zero."""
    return np.where(distance <= epsilon, 0.0, -np.inf)


def gaussian(distance: np.ndarray, epsilon: float) -> np.ndarray:
    """exp(-d² / 2ε²)."""
    return -0.5 * (distance / epsilon) ** 2


def epanechnikov(distance: np.ndarray, epsilon: float) -> np.ndarray:
    """1 - d² / ε², down to zero."""
    return np.log1p(-(np.minimum(distance / epsilon, 1) ** 2))


def laplace(distance: np.ndarray, epsilon: float) -> np.ndarray:
    """exp(-d / ε)."""
    return -distance / epsilon


KERNELS: dict[str, LogKernel] = {
    kernel.__name__: kernel for kernel in (uniform, gaussian, epanechnikov, laplace)
}


def log_mean_kernel(kernel: str, distances: np.ndarray, epsilon: float) -> np.ndarray:
    """Average the kernel over the last axis. An infinite distance is a miss at any epsilon."""
    with np.errstate(divide="ignore", over="ignore"):
        values = KERNELS[kernel](distances, min(epsilon, np.finfo(float).max))
    n_sim = distances.shape[-1]
    return values[..., 0] if n_sim == 1 else np.logaddexp.reduce(values, axis=-1) - np.log(n_sim)
