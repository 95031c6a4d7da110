"""Choosing the axes and the penalty of a shrinkage estimator.

Shrinking correlations costs information only as far as they change across the posterior. So the
axes are those on which they change least, and the penalty follows from the change that is left.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymc_moments.numerics.synthetic import REDUNDANT_VARIANCE, mean_and_covariance, standardise

# The information that a penalty may discard, where each parameter has 1. If one parameter bore
# all of the loss, its posterior would be 5% wider.
TOLERATED_LOSS = 0.1
SWEEPS = 6


class Whitening(NamedTuple):
    """A matrix that decorrelates statistics, and the information in the correlations it leaves."""

    matrix: np.ndarray
    information: float


def fit_whitening(samples: Sequence[np.ndarray]) -> Whitening | None:
    """Fit to one (simulations, k) array for each of several posterior draws.

    Returns None if the statistics are collinear.
    """
    sd, correlation = standardise(_covariances(samples))
    varies = (sd > 0).any(axis=0)
    matrix = np.eye(len(varies))
    if not varies.any():
        return Whitening(matrix, 0.0)
    # Medians and correlations keep a draw with huge variances from deciding alone.
    scale = np.nanmedian(np.where(sd > 0, sd, np.nan)[:, varies], axis=0)
    variances, components = np.linalg.eigh(correlation.mean(axis=0)[np.ix_(varies, varies)])
    if not variances[0] > REDUNDANT_VARIANCE:
        return None
    principal = components / np.sqrt(variances) / scale[:, None]
    whitened = [sample[:, varies] @ principal for sample in samples]
    matrix[np.ix_(varies, varies)] = principal @ common_axes(main_changes(_covariances(whitened)))
    # Axes flatter the simulations that shaped them, so half shape a trial set and half judge it.
    trial = common_axes(main_changes(_covariances([sample[::2] for sample in whitened])))
    first, second = (_covariances([s[start::4] @ trial for s in whitened]) for start in (1, 3))
    return Whitening(matrix, correlation_information(first, second))


def main_changes(covariances: np.ndarray) -> np.ndarray:
    """Return the ways in which a stack of covariances varies in shape by more than noise."""
    sizes = np.trace(covariances, axis1=1, axis2=2)
    shapes = covariances / np.where(sizes > 0, sizes, 1.0)[:, None, None]
    changes = (shapes - shapes.mean(axis=0)).reshape(len(shapes), -1)
    _, strengths, directions = np.linalg.svd(changes, full_matrices=False)
    count = max(int((strengths > 1.3 * np.median(strengths)).sum()), 1)
    return (strengths[:count, None] * directions[:count]).reshape(count, *shapes.shape[1:])


def common_axes(matrices: np.ndarray) -> np.ndarray:
    """Return the rotation that brings a stack of symmetric matrices nearest to diagonal.

    These are Cardoso and Souloumiac's Jacobi rotations, for many disjoint pairs of axes at once.
    """
    k = matrices.shape[1]
    axes = np.linalg.eigh(matrices[0]).eigenvectors
    rotated, indices = axes.T @ matrices @ axes, np.arange(k)
    for turn in range(SWEEPS * k):
        partners = (turn - indices) % k
        i, j = indices[indices < partners], partners[indices < partners]
        apart, across = rotated[:, i, i] - rotated[:, j, j], 2 * rotated[:, i, j]
        angles = np.arctan2(2 * (apart * across).sum(axis=0), (apart**2 - across**2).sum(axis=0))
        cos, sin = np.cos(angles / 4), np.sin(angles / 4)
        for array in (axes, rotated, rotated.mT):
            one, other = array[..., i], array[..., j]
            array[..., i], array[..., j] = cos * one + sin * other, cos * other - sin * one
    return axes


def correlation_information(first: np.ndarray, second: np.ndarray) -> float:
    """Sum the correlations' variances across draws, and add a standard error for safety.

    For small correlations, that is their Fisher information in units of the draws' spread. The two
    stacks are independent estimates of the same covariances, so that their noise cancels.
    """
    one, other = (standardise(stack)[1] for stack in (first, second))
    products = ((one - one.mean(axis=0)) * (other - other.mean(axis=0))).sum(axis=(1, 2)) / 2
    count = len(products)
    return max(float(products.sum() + count**0.5 * products.std()) / (count - 1), 0.0)


def largest_penalty(information: float) -> float:
    """Return the penalty that loses `TOLERATED_LOSS`. It keeps (1 - penalty)² of `information`."""
    return 1 - (1 - TOLERATED_LOSS / max(information, TOLERATED_LOSS)) ** 0.5


def share_lifted(plain: np.ndarray, shrunk: np.ndarray, noise: float) -> float:
    """Return the share of draws that shrinkage favours far more than it does the likeliest ones.

    The arrays hold the two log-likelihoods at each draw, and `noise` is the plain one's sd.
    """
    usable = np.isfinite(plain) & np.isfinite(shrunk)
    if not usable.any():
        return 0.0
    lifts = (shrunk[usable] - plain[usable])[np.argsort(-plain[usable])]
    return float(np.mean(lifts - np.median(lifts[: len(lifts) // 3 + 1]) > 2 + 3 * noise))


def _covariances(samples: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([mean_and_covariance(sample[None])[1] for sample in samples])
