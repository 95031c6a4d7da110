"""Checking standard errors at the ends of their intervals.

The sandwich takes the noise and the slopes at the estimate to hold at the truth too. Where they
change within a few errors, its intervals miss too often. As in Wilson's interval for a proportion,
each end is judged here by simulations at that end: how often would they give this estimate?
"""

import numpy as np
from scipy import optimize, special

from pymc_moments.numerics.columns import reciprocal
from pymc_moments.numerics.distances import euclidean
from pymc_moments.numerics.smm.region import Natural
from pymc_moments.numerics.smm.search import Search, Solution

OUTSIDE = 0.05
QUANTILE = float(special.ndtri(1 - OUTSIDE / 2))
# Checking one parameter costs as much as two rounds of the search, so their number is limited.
MOST_CHECKED = 6
# Noise that changes by less than this share across a standard error counts as constant.
STEADY_NOISE = 0.04
# The ends are measured again if they move by more than this share, up to so many times.
SETTLED, ROUNDS = 0.1, 3
LARGEST_FACTOR = 4.0
# That of an exponential variable, beyond which the normal score is poor.
MOST_SKEW = 2.0


def normal_score(z: float, skewness: float) -> float:
    """Map a standardised value to the normal one with the same tails (Wilson and Hilferty)."""
    if abs(skewness) < 1e-6:
        return z
    return float(6 / skewness * (np.cbrt(1 + skewness * z / 2) - 1) + skewness / 6)


def surprise(fitted: np.ndarray, end: Solution, response: np.ndarray) -> float:
    """Return the normal score of the mean of the `fitted` runs among those simulated at an end.

    Both are reduced to the step that the estimator would take in one parameter, which has this
    `response` to the end's axes. The misfit is left out, since no parameter can move it and its
    part in the step changes erratically with the weights.
    """
    features, slopes = end.features, end.slopes
    step = slopes.directions @ (response * reciprocal(slopes.strengths * slopes.resolved))
    draws = features.project(features.sample, step[:, None])[:, 0]
    if not draws.std() > 0:
        return np.nan
    draws = (draws - (mean := draws.mean())) / (sd := draws.std())
    z = (features.average(fitted) @ step - mean) / sd
    skewness = np.clip(np.mean(draws**3) / features.unit, -MOST_SKEW, MOST_SKEW)
    return normal_score(z * features.unit, skewness)


def half_width(sides: list[dict[float, float]]) -> float:
    """Return the distance at which the tails beyond an interval's two ends add up to 5%.

    Each side maps distances from the estimate to the errors that they imply, all in units of the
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
    natural: Natural,
    errors: np.ndarray,
) -> np.ndarray:
    """Return the factor by which to widen the sandwich error of each reported parameter.

    `errors` are those errors without the noise of the simulated mean.
    """
    slopes, errors = solution.slopes, np.nan_to_num(errors)
    inverse = reciprocal(slopes.strengths * slopes.resolved)
    moves = slopes.response_of(natural) * inverse
    # Each column raises one parameter by its standard error, with the others refitted.
    lengths = reciprocal(euclidean(moves))
    profiles = (moves * lengths[:, None] * inverse).T * (lengths * errors)
    # The solution's own runs date from before its last step.
    fitted = (search.features(solution.point) or solution.features).sample

    def implied_error(index: int, distance: float) -> float:
        point = solution.point + distance * slopes.axes @ profiles[:, index]
        end = search.measured(point, solution.axes)
        z = surprise(fitted, end, end.slopes.response_of(natural)[index]) if end else np.nan
        # Past a bound, or where runs fail, the error at the estimate is all there is to go by.
        return 1.0 if np.isnan(z) else 1 / max(-z / distance, 1 / LARGEST_FACTOR)

    def factor(index: int) -> float:
        above: dict[float, float] = {}
        below: dict[float, float] = {}
        width = QUANTILE
        for _ in range(ROUNDS):
            above[width], below[width] = implied_error(index, width), implied_error(index, -width)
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
