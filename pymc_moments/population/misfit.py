"""Telling the user when the posterior's simulations are nothing like the data."""

import numpy as np
from scipy import stats

from pymc_moments.common import warn
from pymc_moments.model.synthetic import SyntheticEstimator, successes_at_each_point
from pymc_moments.numerics.synthetic import SINGULAR, mean_and_covariance, standardise

# Statistics are only roughly normal, so the limit is far out.
FALSE_ALARMS = 1e-6


def report_misfit(likelihood: SyntheticEstimator, statistics: np.ndarray, slack: float) -> None:
    """Warn if the data are outliers at most of the points at which `statistics` were simulated.

    `slack` is the squared distance that the points may owe to a temperature above 1.
    """
    observed = likelihood.simulation.observed
    samples = successes_at_each_point(statistics, len(observed) + 10)
    found = [_distance(rows, observed) for rows in samples]
    gross = [square for square, limit in found if square > limit + slack]
    if 2 * len(gross) > len(statistics):
        distance = np.median(gross) ** 0.5
        warn(
            f"The data of {likelihood.name!r} lie {distance:.0f} standard deviations "
            "from the simulations in the posterior, so do not trust it. Either the model cannot "
            "match them, or the priors hide the parameters that do. Check the priors, or find the "
            "statistics at fault with estimator='inflated'."
        )


def _distance(sample: np.ndarray, observed: np.ndarray) -> tuple[float, float]:
    """Return the data's squared Mahalanobis distance, and the most that chance can explain."""
    mean, covariance = mean_and_covariance(sample[None])
    sd, correlation = standardise(covariance[0])
    gaps = (np.vstack([observed, sample]) - mean) / np.where(sd > 0, sd, np.inf)
    squares = np.vecdot(gaps @ np.linalg.pinv(correlation, SINGULAR, hermitian=True), gaps)
    n, k = sample.shape
    hotelling = k * (n * n - 1) / (n * (n - k)) * stats.f.isf(FALSE_ALARMS, k, n - k)
    # Rare counts and heavy tails put simulations far out too.
    return float(squares[0]), float(max(hotelling, 2 * squares[1:].max()))
