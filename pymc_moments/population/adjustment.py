"""Regression adjustment of a model's particles: which coordinates move, and when none do."""

from collections.abc import Sequence

import numpy as np

from pymc_moments.common import warn
from pymc_moments.model.problem import Problem
from pymc_moments.numerics.regression import adjust_by_mode, lies_beyond
from pymc_moments.numerics.weights import effective_size, normalise, weighted_variance

ADJUSTMENTS = (None, "linear", "ridge")
# A line cannot be trusted out to an observed statistic this many sd from the particles' own.
FARTHEST = 4


def adjustable(problem: Problem, points: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Mark the coordinates that may move. A count that spans many values is as good as real."""
    sd = np.sqrt(weighted_variance(points, weights))
    return problem.linear & (sd > 2 * problem.space.discrete)


def adjusted_particles(
    problem: Problem,
    points: np.ndarray,
    log_weights: np.ndarray,
    gaps: np.ndarray,
    names: Sequence[str],
    adjust: str,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the points and their log weights after adjustment. `names` label the gaps."""
    weights = normalise(log_weights)
    moving = adjustable(problem, points, weights)
    if not moving.any() or effective_size(log_weights) < 10:
        return points, log_weights
    beyond = lies_beyond(gaps, weights, FARTHEST)
    if beyond.any():
        warn(
            f"The observed statistics {np.array(names)[beyond].tolist()} lie far outside the "
            "accepted simulations, so the adjustment leaves them out. The model may be unable to "
            "match them."
        )
    if beyond.all():
        return points, log_weights
    adjusted = points.copy()
    adjusted[:, moving] = adjust_by_mode(
        points[:, moving], gaps[:, ~beyond], log_weights, adjust == "ridge", rng
    )
    # Transforms keep bounds, but a potential can still rule a point out.
    inside = problem.log_density(adjusted) > -np.inf
    if weights[inside].sum() < 0.5:
        warn("The adjustment was skipped: it moved most particles outside the prior's support.")
        return points, log_weights
    return np.where(inside[:, None], adjusted, points), np.where(inside, log_weights, -np.inf)
