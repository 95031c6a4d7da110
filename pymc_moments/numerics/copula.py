"""The semi-parametric synthetic likelihood: kernel marginals, joined by a Gaussian copula."""

import numpy as np
from scipy.special import log_ndtr, logsumexp, ndtri, ndtri_exp
from scipy.stats import rankdata

from pymc_moments.numerics.discrete import LEAST_SD
from pymc_moments.numerics.synthetic import mahalanobis, mean_and_covariance, standardise


def semiparametric(statistics: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Return the estimator of An, Nott and Drovandi, with marginals that keep their variance."""
    log_densities, scores = kernel_marginals(statistics, observed)
    return log_densities.sum(axis=1) + log_copula(scores, rank_correlation(statistics))


def bandwidth(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return Silverman's bandwidth along the last axis, raised for counts, and the least step."""
    ordered = np.sort(values, axis=-1)
    n_sim, sd = ordered.shape[-1], ordered.std(axis=-1)
    spread = (ordered[..., -1 - n_sim // 4] - ordered[..., n_sim // 4]) / 1.34
    silverman = 0.9 * np.where(spread > 0, np.minimum(sd, spread), sd) * n_sim**-0.2
    steps = np.diff(ordered, axis=-1)
    # A narrower kernel would make the density at a count depend on the bandwidth.
    spacing = steps.min(axis=-1, where=steps > 0, initial=np.inf)
    return np.maximum(silverman, spacing / 2), spacing


def kernel_marginals(statistics: np.ndarray, observed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each statistic's log density at its observed value, and that value's normal score.

    A constant statistic is a point mass, with score zero.
    """
    gaps = np.ascontiguousarray((statistics - observed).mT)
    n_sim, constant = gaps.shape[2], np.ptp(gaps, axis=2) == 0
    width, spacing = (np.where(constant, 1.0, part)[..., None] for part in bandwidth(gaps))
    mean, sd = gaps.mean(axis=2, keepdims=True), gaps.std(axis=2, keepdims=True)
    # Smoothing adds variance, which would widen the posterior, so the estimate is scaled back.
    # That must stop before it raises the probability of a rare count's usual value.
    contraction = np.maximum(sd / np.hypot(sd, width), LEAST_SD * spacing / width)
    contraction[constant] = 1.0
    units = (gaps - mean + mean / contraction) / width
    log_densities = logsumexp(-(units**2) / 2, axis=2)
    log_densities -= np.log(n_sim * np.sqrt(2 * np.pi) * width * contraction)[..., 0]
    # Only the smaller tail can be told from 1 in floating point.
    side = np.where((units > 0).mean(axis=2) > 0.5, 1.0, -1.0)
    log_tails = logsumexp(log_ndtr(-side[..., None] * units), axis=2) - np.log(n_sim)
    point_masses = np.where(gaps[..., 0] == 0, 0.0, -np.inf)
    return (
        np.where(constant, point_masses, log_densities),
        np.where(constant, 0.0, side * ndtri_exp(log_tails)),
    )


def rank_correlation(statistics: np.ndarray) -> np.ndarray:
    """Return the correlation of the normal scores of the ranks, which ties share."""
    scores = ndtri(rankdata(statistics, axis=1) / (statistics.shape[1] + 1))
    return standardise(mean_and_covariance(scores)[1])[1]


def log_copula(scores: np.ndarray, correlation: np.ndarray) -> np.ndarray:
    """Return the log density of a Gaussian copula, given the normal scores."""
    squares, log_determinant, _ = mahalanobis(scores[:, None], correlation)
    return ((scores**2).sum(axis=1) - squares[:, 0] - log_determinant) / 2
