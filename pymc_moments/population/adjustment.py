"""Regression adjustment of a model's particles: which coordinates move, and when none do."""

from collections.abc import Sequence

import numpy as np

from pymc_moments.common import check_choice, warn
from pymc_moments.model.problem import Problem
from pymc_moments.numerics.regression import adjust_by_mode, lies_beyond
from pymc_moments.numerics.weights import effective_size, normalise, weighted_variance

MOST_REGRESSORS = 2000
# A line cannot be trusted out to an observed statistic this many sd from the particles' own.
FARTHEST = 4
FEWEST_IN_CLASS = 30


def check_adjust(adjust: str | None, n_statistics: int) -> None:
    """Refuse an unknown adjustment, or one on too many statistics."""
    check_choice("adjust", adjust, (None, "linear", "ridge"))
    if adjust is not None and n_statistics > MOST_REGRESSORS:
        raise ValueError(
            f"adjust={adjust!r} takes at most {MOST_REGRESSORS:,} statistics, got "
            f"{n_statistics:,}. Give a summary with fewer, as pmm.learn_summary does."
        )


def moved_points(
    problem: Problem,
    points: np.ndarray,
    log_weights: np.ndarray,
    gaps: np.ndarray,
    adjust: str,
    rng: np.random.Generator,
) -> np.ndarray:
    """Adjust the real coordinates, for each value of the labels and small counts by itself."""
    sd = np.sqrt(weighted_variance(points, normalise(log_weights)))
    # A count that spans many values is as good as real.
    moving = problem.linear & (sd > 2 * problem.space.discrete) & (np.ptp(points, axis=0) > 0)
    moved = points.copy()
    labels = np.round(points[:, problem.space.discrete & ~moving]) + 0.0  # no negative zero
    for rows in _classes(labels, log_weights) if moving.any() else ():
        block = np.ix_(rows, moving)
        moved[block] = adjust_by_mode(
            points[block], gaps[rows], log_weights[rows], adjust == "ridge", rng
        )
    return moved


def _classes(labels: np.ndarray, log_weights: np.ndarray) -> list[np.ndarray]:
    """Mark the rows of each common value of the labels, and those of all rare values together."""
    classes = np.zeros(len(labels), int)
    if labels.size:
        classes = np.unique(labels, axis=0, return_inverse=True)[1].ravel()
        classes[np.bincount(classes)[classes] < FEWEST_IN_CLASS] = -1
    members = (classes == label for label in np.unique(classes))
    return [rows for rows in members if effective_size(log_weights[rows]) >= 10]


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
    if effective_size(log_weights) < 10:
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
    adjusted = moved_points(problem, points, log_weights, gaps[:, ~beyond], adjust, rng)
    # Transforms keep bounds, but a potential can still rule a point out.
    inside = problem.log_density(adjusted) > -np.inf
    if weights[inside].sum() < 0.5:
        warn("The adjustment was skipped: it moved most particles outside the prior's support.")
        return points, log_weights
    return np.where(inside[:, None], adjusted, points), np.where(inside, log_weights, -np.inf)
