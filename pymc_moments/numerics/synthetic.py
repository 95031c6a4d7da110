"""Estimators of a synthetic log-likelihood from simulated statistics."""

from collections.abc import Callable

import numpy as np

# Takes finite statistics (batch, simulations, k) and the observed (k,); returns (batch,).
type Estimator = Callable[[np.ndarray, np.ndarray], np.ndarray]

# A statistic is redundant when the others leave less than this share of its variance.
REDUNDANT_VARIANCE = 1e-12


def cholesky_or_nan(matrices: np.ndarray) -> np.ndarray:
    """Factorise a stack of correlation matrices. Singular ones give NaN."""
    try:
        factors = np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        if len(matrices) == 1:
            return np.full_like(matrices, np.nan)
        return np.concatenate([cholesky_or_nan(half) for half in np.array_split(matrices, 2)])
    pivots = np.diagonal(factors, axis1=1, axis2=2)
    factors[pivots.min(axis=1) ** 2 < REDUNDANT_VARIANCE] = np.nan
    return factors


def mean_and_covariance(statistics: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sample mean and covariance over the middle axis."""
    n_sim = statistics.shape[1]
    # Shifting by one simulation gives a constant statistic a variance of exactly zero.
    centred = statistics - statistics[:, :1]
    shift = np.full(n_sim, 1 / n_sim) @ centred
    centred -= shift[:, None]
    return statistics[:, 0] + shift, centred.transpose(0, 2, 1) @ centred / (n_sim - 1)


def normal_log_density(gap: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Return log N(gap; 0, covariance) for a batch, standardising before factorising.

    A statistic with no variance is a point mass: it counts as probability one where it equals the
    observed value, and zero elsewhere. Any other singular covariance gives minus infinity.
    """
    sd = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))
    constant = sd == 0
    sd = np.where(constant, 1.0, sd)
    correlation = covariance / sd[:, :, None] / sd[:, None, :]
    diagonal = np.arange(gap.shape[1])
    correlation[:, diagonal, diagonal] = 1.0
    factor = cholesky_or_nan(correlation)
    whitened = np.linalg.solve(factor, (gap / sd)[..., None])[..., 0]
    terms = whitened**2 / 2 + np.log(sd * factor[:, diagonal, diagonal] * np.sqrt(2 * np.pi))
    return -np.where(constant, np.where(gap == 0, 0, np.inf), terms).sum(axis=1)


def gaussian(statistics: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Wood's estimator: the normal density at the sample mean and covariance."""
    mean, covariance = mean_and_covariance(statistics)
    return normal_log_density(observed - mean, covariance)


ESTIMATORS: dict[str, Estimator] = {"gaussian": gaussian}


def log_synthetic_likelihood(
    estimator: Estimator, statistics: np.ndarray, observed: np.ndarray, fewest: int
) -> np.ndarray:
    """Apply an estimator to the simulations that succeeded, and scale it by their share.

    Rows with under `fewest` successes have likelihood zero.
    """
    succeeded = ~np.isnan(statistics[:, :, 0])
    whole = succeeded.all(axis=1)
    with np.errstate(all="ignore"):
        if whole.all():
            values = estimator(statistics, observed)
        else:
            values = np.full(len(statistics), -np.inf)
            if whole.any():
                values[whole] = estimator(statistics[whole], observed)
            for row in np.flatnonzero(~whole & (succeeded.sum(axis=1) >= fewest)):
                estimate = estimator(statistics[row, succeeded[row]][None], observed)[0]
                values[row] = estimate + np.log(succeeded[row].mean())
    return np.where(np.isfinite(values), values, -np.inf)


def redundant_columns(statistics: np.ndarray) -> np.ndarray:
    """Mark statistics that are constant, or linear in earlier ones, at every parameter value.

    `statistics` has shape (parameter values, simulations, k) and may hold failures.
    """
    with np.errstate(all="ignore"):
        first_success = np.isnan(statistics[:, :, 0]).argmin(axis=1)
        noise = np.nan_to_num(
            statistics - statistics[np.arange(len(statistics)), first_success, None]
        )
        noise /= np.maximum(np.abs(noise).max(axis=(0, 1)), np.finfo(float).tiny)
        # Every row gets the same say, or one huge simulation would make the rest look collinear.
        for axis in ((2,), (0, 1), (2,), (0, 1)):
            length = np.sqrt((noise**2).sum(axis=axis, keepdims=True))
            noise /= np.where(length > 0, length, 1.0)
    columns = noise.reshape(-1, noise.shape[-1]).T
    redundant = np.zeros(len(columns), bool)
    basis = np.empty((0, columns.shape[1]))
    for index, column in enumerate(columns):
        for _ in range(2):  # a second pass removes the rounding error of the first
            column = column - (basis @ column) @ basis
        redundant[index] = column @ column < REDUNDANT_VARIANCE
        if not redundant[index]:
            basis = np.vstack([basis, column / np.linalg.norm(column)])
    return redundant
