"""Lowering epsilon, or a temperature, as far as a set of particles can bear."""

import numbers
from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np

from pymc_moments.model.likelihoods import Discrepancy
from pymc_moments.model.synthetic import SyntheticEstimator
from pymc_moments.numerics.weights import log_sum, normalise

FEWEST_BELOW_TIE = 10

type Scored = Discrepancy | SyntheticEstimator


def lowest_hit_rate(n_statistics: int) -> float:
    """Return the share of hits at which an automatic epsilon stops falling.

    With one statistic, 3% leaves an error far below the Monte Carlo error. With more, the same
    error needs a lower rate, and cost sets the limit.
    """
    return max(0.007, 0.03 / n_statistics**1.3)


def check_keep(keep: float | None) -> None:
    """Refuse a share of simulations to keep that is no share."""
    if keep is not None and not (isinstance(keep, numbers.Real) and 0 < keep <= 1):
        raise ValueError(f"keep must be a share above 0 and at most 1, such as 0.01, got {keep!r}.")


def affordable_size(draws: int, n_particles: int, adjusted: bool) -> float:
    """Return the effective sample size to aim for, when a budget must also buy a small epsilon.

    Adjustment removes most of the bias of a wide epsilon, so it leaves more to the sample size.
    """
    return min(draws, (15 if adjusted else 4) * n_particles**0.5, n_particles / 5 + 1)


def count_to_keep(
    keep: float | None, draws: int, n_particles: int, n_statistics: int, adjusted: bool
) -> int:
    """Return how many of the nearest particles an epsilon is to let in."""
    if keep is not None:
        return max(round(keep * n_particles), 1)
    usual = lowest_hit_rate(n_statistics) * n_particles
    return max(round(min(draws, max(usual, affordable_size(draws, n_particles, adjusted)))), 1)


def first_true(holds: Callable[[int], bool], count: int) -> int:
    """Return the first index at which a condition holds, by bisection, or else the last."""
    return min(bisect_left(range(count), True, key=holds), count - 1)


def narrow(
    likelihoods: Sequence[Scored],
    scores: Sequence[np.ndarray],
    widths: Sequence[float],
    size_at: Callable[[list[float]], float],
    size: float,
) -> list[float]:
    """Return the smallest widths at which `size_at` still gives `size`.

    The likelihoods share the surplus equally, and none goes below its own final width.
    """
    widths = list(widths)
    surplus = size_at(widths) / size
    open_ = [index for index, lik in enumerate(likelihoods) if widths[index] != lik.width]
    for turn, index in enumerate(open_ if surplus > 1 else (), start=1):
        needed = size * surplus ** (1 - turn / len(open_)) * (1 - 1e-9)

        def bears(width: float, index: int = index, needed: float = needed) -> bool:
            return size_at([*widths[:index], width, *widths[index + 1 :]]) >= needed

        widths[index] = _narrowest(likelihoods[index], scores[index], widths[index], bears)
    return widths


def _narrowest(
    likelihood: Scored, scores: np.ndarray, width: float, bears: Callable[[float], bool]
) -> float:
    finite = scores[np.isfinite(scores)]
    hard = isinstance(likelihood, Discrepancy) and likelihood.settings.kernel == "uniform"
    lowest = likelihood.width
    if lowest is None:
        lowest = 0.0 if hard else finite[finite > 0].min(initial=np.abs(finite).max() or 1.0) / 10
    if bears(lowest):
        return float(lowest)
    if hard:
        levels = np.unique(finite[(finite >= lowest) & (finite <= width)])
    else:
        reach = finite.max() if isinstance(likelihood, Discrepancy) else np.ptp(finite)
        levels = np.geomspace(lowest, max(min(width, 100 * reach), lowest), 4096)
    return (
        float(levels[first_true(lambda i: bears(levels[i]), len(levels))]) if len(levels) else width
    )


def dominant_tie(likelihood: Discrepancy, distances: np.ndarray, width: float) -> float | None:
    """Return the positive distance that most hits share, if there is one.

    Extinctions and saturated counts give such a plateau, often across most of the prior.
    """
    distances = distances[distances < np.inf]
    levels, counts = np.unique(distances, return_counts=True)
    log_mass = np.log(counts) + likelihood.log_value(levels[:, None], width)
    if log_mass.max(initial=-np.inf) == -np.inf:
        return None
    top = log_mass.argmax()
    dominant = counts[top] >= FEWEST_BELOW_TIE and normalise(log_mass)[top] > 0.5
    return float(levels[top]) if dominant and levels[top] > 0 else None


def below_tie(
    likelihood: Discrepancy, distances: np.ndarray, width: float, fewest: int = 0
) -> float:
    """Return the widest epsilon that leaves a dominant tie behind, if enough hits are closer."""
    tie = dominant_tie(likelihood, distances, width)
    closer = distances[distances < (tie or 0.0)]
    if tie is None or len(closer) < max(fewest, FEWEST_BELOW_TIE):
        return width
    if likelihood.settings.kernel in ("uniform", "epanechnikov"):
        below = closer.max() if likelihood.settings.kernel == "uniform" else tie
    else:
        widths = np.geomspace(min(width, 100 * tie), 1e-6 * tie, 256)
        surplus = np.log(20 * (distances == tie).sum())

        def is_left_behind(index: int) -> bool:
            values = likelihood.log_value(np.append(closer, tie)[:, None], widths[index])
            return log_sum(values[:-1]) > values[-1] + surplus

        below = widths[first_true(is_left_behind, len(widths))]
    return max(float(below), likelihood.width or 0.0)
