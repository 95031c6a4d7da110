"""Estimators of a synthetic log-likelihood from simulated statistics."""

from collections.abc import Callable

import numpy as np
from scipy.special import gammaln, xlogy

# Takes finite statistics (batch, simulations, k) and the observed (k,); returns (batch,).
type Estimator = Callable[[np.ndarray, np.ndarray], np.ndarray]

# A statistic is redundant when the others leave less than this share of its variance.
REDUNDANT_VARIANCE = 1e-12
# The same within one estimate, where Cholesky factors round less kindly.
SINGULAR = 1e-9


def cholesky_or_nan(matrices: np.ndarray) -> np.ndarray:
    """Factorise a stack of correlation matrices. Singular ones give NaN."""
    try:
        factors = np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        if len(matrices) == 1:
            return np.full_like(matrices, np.nan)
        return np.concatenate([cholesky_or_nan(half) for half in np.array_split(matrices, 2)])
    pivots = np.diagonal(factors, axis1=1, axis2=2)
    factors[pivots.min(axis=1) ** 2 < SINGULAR] = np.nan
    return factors


def mean_and_covariance(statistics: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sample mean and covariance over the middle axis."""
    n_sim = statistics.shape[1]
    # Shifting by one simulation gives a constant statistic a variance of exactly zero.
    centred = statistics - statistics[:, :1]
    shift = np.full(n_sim, 1 / n_sim) @ centred
    centred -= shift[:, None]
    return statistics[:, 0] + shift, centred.transpose(0, 2, 1) @ centred / (n_sim - 1)


def standardise(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split covariances into standard deviations and correlations, where a constant has none."""
    sd = np.sqrt(np.diagonal(covariance, axis1=-2, axis2=-1))
    scale = np.where(sd > 0, sd, 1.0)
    correlation = covariance / scale[..., :, None] / scale[..., None, :]
    diagonal = np.arange(sd.shape[-1])
    correlation[..., diagonal, diagonal] = 1.0
    return sd, correlation


def mahalanobis(
    gaps: np.ndarray, covariance: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the squared lengths of (batch, n, k) gaps, the log determinant and the dimension.

    A statistic with no variance is a point mass: it counts for nothing where its gap is zero, and
    is infinitely far elsewhere. Any other singular covariance gives NaN.
    """
    sd, correlation = standardise(covariance)
    varies = sd > 0
    sd = np.where(varies, sd, 1.0)
    factor = cholesky_or_nan(correlation)
    whitened = np.linalg.solve(factor, (gaps / sd[:, None]).mT)
    squares = (whitened**2).sum(axis=1)
    squares[((gaps != 0) & ~varies[:, None]).any(axis=2)] = np.inf
    pivots = np.diagonal(factor, axis1=1, axis2=2)
    return squares, 2 * np.log(sd * pivots).sum(axis=1), varies.sum(axis=1)


def normal_log_density(gap: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Return log N(gap; 0, covariance) for a batch."""
    squares, log_determinant, k = mahalanobis(gap[:, None], covariance)
    return -(squares[:, 0] + log_determinant + k * np.log(2 * np.pi)) / 2


def gaussian(statistics: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Wood's estimator: the normal density at the sample mean and covariance."""
    mean, covariance = mean_and_covariance(statistics)
    return normal_log_density(observed - mean, covariance)


def unbiased(statistics: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Ghurye and Olkin's estimator, whose mean is the density itself for normal statistics.

    It is the density of one simulation given the sample mean and covariance, so it is zero beyond
    the farthest that one of them could lie.
    """
    n_sim = statistics.shape[1]
    mean, covariance = mean_and_covariance(statistics)
    squares, log_determinant, k = mahalanobis((observed - mean)[:, None], covariance)
    reach = (n_sim - 1) ** 2 / n_sim
    constant = gammaln((n_sim - 1) / 2) - gammaln((n_sim - k - 1) / 2)
    shape = xlogy(n_sim - k - 3, np.maximum(1 - squares[:, 0] / reach, 0))
    return constant + (shape - log_determinant - k * np.log(np.pi * reach)) / 2


def robust(
    statistics: np.ndarray,
    observed: np.ndarray,
    floor: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> np.ndarray:
    """Centre a normal density at the medians, with a covariance that gives outliers less weight.

    The weights are Campbell's, as in Fasiolo and Wood's R package synlik. They would remove all
    the variance of a rare count, so `floor` may raise the weighted covariance.
    """
    centre = np.median(statistics, axis=1)
    gaps = statistics - centre[:, None]
    squares, _, k = mahalanobis(gaps, gaps.mT @ gaps / (gaps.shape[1] - 1))
    limit = np.sqrt(k)[:, None] + np.sqrt(2)
    distances = np.maximum(np.sqrt(squares), limit)
    weights = limit / distances * np.exp(-((distances - limit) ** 2) / 2.5)
    gaps *= weights[:, :, None]
    total = (weights**2).sum(axis=1)[:, None, None]
    return normal_log_density(observed - centre, floor(gaps.mT @ gaps / (total - 1)))


def shrunk(
    statistics: np.ndarray, observed: np.ndarray, whitening: np.ndarray, penalty: float
) -> np.ndarray:
    """Multiply the statistics by a matrix, and then their correlations by 1 - penalty."""
    mean, covariance = mean_and_covariance(statistics)
    # Whitening would mix a point mass into the rest, so it becomes a normal whose peak is 1.
    constant = np.diagonal(covariance, axis1=1, axis2=2) == 0
    covariance += constant[:, None] * np.eye(len(observed)) / (2 * np.pi)
    missed = (constant & (mean != observed)).any(axis=1)
    # Whitening the moments costs k³, and whitening each simulation n_sim k².
    covariance = whitening.T @ covariance @ whitening
    covariance *= np.where(np.eye(len(observed), dtype=bool), 1.0, 1 - penalty)
    log_jacobian = np.linalg.slogdet(whitening).logabsdet
    values = normal_log_density((observed - mean) @ whitening, covariance) + log_jacobian
    return np.where(missed, -np.inf, values)


def inflated(statistics: np.ndarray, observed: np.ndarray, inflation: np.ndarray) -> np.ndarray:
    """Add independent noise to each statistic, of `inflation` times its standard deviation."""
    mean, covariance = mean_and_covariance(statistics)
    return normal_log_density(observed - mean, covariance * (1 + np.diag(inflation**2)))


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
                estimate = estimator(statistics[row, succeeded[row]][None], observed)
                values[row] = estimate[0] + np.log(succeeded[row].mean())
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


def noise_variances(estimates: np.ndarray) -> np.ndarray:
    """Return the variance of each row of repeated log-likelihood estimates.

    Estimates that are often zero stick a chain as surely as noisy ones do, so their odds are added.
    """
    return np.array(
        [
            (row[ok].var(ddof=1) if ok.sum() > 1 else 0.0) + (~ok).sum() / max(ok.sum(), 1)
            for row, ok in zip(estimates, np.isfinite(estimates), strict=True)
        ]
    )
