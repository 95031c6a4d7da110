"""Choosing how many simulations a synthetic likelihood needs."""

import numpy as np

from pymc_moments.model.synthetic import SyntheticEstimator
from pymc_moments.population.groups import Group

# Noisier estimates make a chain stick; quieter ones cost more than they gain.
TARGET_NOISE = 1.0
MAX_N_SIM = 5000
REPEATS = 6


def log_likelihood_noise(
    group: Group, likelihood: SyntheticEstimator, points: np.ndarray, rng: np.random.Generator
) -> float:
    """Return the usual standard deviation of repeated log-likelihood estimates at the points."""
    repeated = np.repeat(points, REPEATS, axis=0)
    values = group.outcomes(likelihood, repeated, rng).reshape(-1, REPEATS)
    # Estimates that are often zero stick a chain as surely as noisy ones do.
    variances = [
        (row[ok].var(ddof=1) if ok.sum() > 1 else 0.0) + (~ok).sum() / max(ok.sum(), 1)
        for row, ok in zip(values, np.isfinite(values), strict=True)
    ]
    # The median of sample variances is low by about this factor.
    return float(np.sqrt(np.median(variances) / (1 - 2 / (9 * (REPEATS - 1))) ** 3))


def simulations_for(likelihood: SyntheticEstimator, noise_ratio: float) -> int:
    """Return the `n_sim` that divides the present noise by `noise_ratio`."""
    wanted = likelihood.fewest - 1 + _spare(likelihood, likelihood.n_sim) * noise_ratio**2
    return int(np.clip(wanted, likelihood.least_automatic, max(MAX_N_SIM, 10 * likelihood.fewest)))


def noise_ratio(likelihood: SyntheticEstimator, n_sim: int) -> float:
    """Return what changing to `n_sim` would divide the present noise by."""
    return (_spare(likelihood, n_sim) / _spare(likelihood, likelihood.n_sim)) ** 0.5


def _spare(likelihood: SyntheticEstimator, n_sim: int) -> int:
    return n_sim - likelihood.fewest + 1
