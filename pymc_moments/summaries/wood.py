"""The two sets of statistics for noisy population dynamics that go back to Wood (2010)."""

from typing import Any

import numpy as np

from pymc_moments.summaries import loops, marginal, series
from pymc_moments.summaries.base import Statistic, Summary, combine

_RICKER_EXPONENT = 0.3
_POWERS_OF_COUNTS = np.arange(4096.0) ** _RICKER_EXPONENT


def ricker(observed: Any) -> Summary:
    """Build Wood's 13 statistics for the Ricker model, as the R package synlik defines them.

    In order: the cubic regression of `ordered_differences`; the `autoregression` of y^0.3 on its
    last value and that value's square; the mean; the number of zeros; autocovariances to lag 5.

    Parameters
    ----------
    observed : array_like
        The observed counts. Simulated series must be as long.

    Examples
    --------
    >>> counts = [95, 0, 11, 195, 0, 0, 1, 71, 4, 66]
    >>> ricker(counts).of(counts)[["mean", "zeros"]].to_dict()
    {'mean': 44.3, 'zeros': 3.0}
    """
    dynamics = Statistic(
        ["root.ar[1]", "root.ar[1]^2"],
        _autoregression_of_roots,
        np.array([1, 1]),
        np.array([1, 2]),
        min_length=3,
    )
    return combine(
        series.ordered_differences(observed),
        dynamics,
        marginal.mean(),
        marginal.zeros(),
        series.autocovariances(5),
    )


def blowfly(observed: Any) -> Summary:
    """Build Wood's 23 statistics for Nicholson's blowflies, as the R package synlik defines them.

    In order: the cubic regression of `ordered_differences`; an `autoregression`, cubic at lag 6 and
    quadratic at lag 1; the mean; the mean less the median; autocovariances to lag 11; the number
    of turning points.

    Parameters
    ----------
    observed : array_like
        The observed counts. Simulated series must be as long.

    Examples
    --------
    >>> counts = np.random.default_rng(0).poisson(400, 100)
    >>> blowfly(counts)([counts, counts[::-1]]).shape
    (2, 23)
    """
    return combine(
        series.ordered_differences(observed),
        series.autoregression([6, 6, 6, 1, 1], powers=[1, 2, 3, 1, 2]),
        marginal.mean(),
        marginal.mean_minus_median(),
        series.autocovariances(11),
        series.turning_points(),
    )


def _autoregression_of_roots(batch: np.ndarray, lags: np.ndarray, powers: np.ndarray) -> np.ndarray:
    roots = loops.power_of_counts(batch, _RICKER_EXPONENT, _POWERS_OF_COUNTS)
    return loops.autoregression(roots, lags, powers)
