"""Checking standard errors at the ends of their intervals.

The sandwich takes the noise and the slopes at the estimate to hold at the truth too. Where errors
shrink with the parameter, a low estimate then gets a narrow interval, and misses too often. As in
Wilson's interval for a proportion, each end is judged here by the error that holds at that end.
"""

from collections.abc import Callable

import numpy as np
from scipy import optimize, special

from pymc_moments.numerics.distances import euclidean
from pymc_moments.numerics.moment_covariance import reciprocal
from pymc_moments.numerics.simulated_search import Search, Solution

OUTSIDE = 0.05
QUANTILE = float(special.ndtri(1 - OUTSIDE / 2))
# Checking one parameter costs as much as two rounds of the search, so their number is limited.
MOST_CHECKED = 6
# Noise that changes by less than this share across a standard error counts as constant.
STEADY_NOISE = 0.04
# The ends are measured again if they move by more than this share, up to so many times.
SETTLED, ROUNDS = 0.1, 3
LARGEST_FACTOR = 5.0


def half_width(sides: list[dict[float, float]]) -> float:
    """Return the distance at which the tails beyond an interval's two ends add up to 5%.

    Each side maps distances from the estimate to the errors that hold there, all in units of the
    error at the estimate. Coverage is exact for a normal estimate of a location or a scale.
    """

    def tail(side: dict[float, float], distance: float) -> float:
        distances, errors = zip((0.0, 1.0), *sorted(side.items()), strict=True)
        return special.ndtr(-distance / np.interp(distance, distances, errors))

    def excess(distance: float) -> float:
        return sum(tail(side, distance) for side in sides) - OUTSIDE

    widest = QUANTILE * LARGEST_FACTOR
    return widest if excess(widest) > 0 else optimize.brentq(excess, 0, widest)


def error_factors(
    search: Search,
    solution: Solution,
    of_parameters: np.ndarray,
    errors: np.ndarray,
    errors_at: Callable[[Solution], np.ndarray],
) -> np.ndarray:
    """Return the factor by which to widen the sandwich error of each reported parameter.

    Parameters
    ----------
    of_parameters : (parameters, axes) array
        How the reported parameters change along each axis of the solution.
    errors, errors_at
        The sandwich errors at the solution, and a function that gives them elsewhere.
    """
    slopes, errors = solution.slopes, np.nan_to_num(errors)
    inverse = reciprocal(slopes.strengths * slopes.resolved)
    lengths = reciprocal(euclidean(of_parameters * inverse))
    # Each column raises one parameter by its standard error, with the others refitted.
    profiles = (of_parameters * lengths[:, None] * inverse**2).T * (lengths * errors)

    def error_ratio(index: int, distance: float) -> float:
        end = solution.point + distance * slopes.axes @ profiles[:, index]
        there = search.measured(end, solution.axes)
        ratio = errors_at(there)[index] / errors[index] if there else np.nan
        # Past a bound, or where runs fail, the error at the estimate is all there is to go by.
        return ratio if ratio > 0 else 1.0

    def factor(index: int) -> float:
        above, below, width = {}, {}, QUANTILE
        for _ in range(ROUNDS):
            above[width], below[width] = error_ratio(index, width), error_ratio(index, -width)
            last, width = width, max(half_width([above, below]), QUANTILE)
            if abs(width / last - 1) < SETTLED:
                break
        return width / QUANTILE

    factors = np.ones(len(errors))
    trends = np.where(errors > 0, np.abs(slopes.of_noise @ profiles), -1.0)
    for index in np.argsort(-trends)[:MOST_CHECKED]:
        if trends[index] >= (STEADY_NOISE if len(errors) > MOST_CHECKED else 0):
            factors[index] = factor(index)
    return factors
