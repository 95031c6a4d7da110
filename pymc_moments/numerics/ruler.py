"""Measuring the steps between a statistic's values, from simulations near the observed ones.

A sample is a (simulations, k) array from one parameter value, with no failures.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pymc_moments.numerics.discrete import ROUNDING, tied_columns

# So many coincidences are not chance.
REPEATS = 5
# A value is a spike if it is clearly twice as frequent as each of this many neighbours.
NEIGHBOURS = 10


@dataclass(frozen=True)
class Tie:
    """A linear relation to earlier statistics, which holds at some parameter values."""

    index: int
    slopes: np.ndarray
    intercept: float

    def remainder(self, statistics: np.ndarray) -> np.ndarray:
        """Return what the relation leaves of the statistic, which is exactly 0 where it holds."""
        earlier = statistics[..., : self.index]
        left = statistics[..., self.index] - earlier @ self.slopes - self.intercept
        size = np.abs(earlier) @ np.abs(self.slopes) + abs(self.intercept)
        return np.where(np.abs(left) < 1e-11 * size, 0.0, left)


@dataclass(frozen=True)
class Ruler:
    """Puts statistics in the form in which a probability is also a density.

    Attributes
    ----------
    observed : ndarray
        The observed statistics, unrounded and untied, in their own units.
    steps : ndarray
        0 for a continuous statistic, and NaN for one that has only had its observed value.
    spreads : ndarray
        The units of the continuous statistics.
    ties : tuple of Tie
        Their statistics give way to their remainders, in turn.
    """

    observed: np.ndarray
    steps: np.ndarray
    spreads: np.ndarray
    ties: tuple[Tie, ...] = ()

    @property
    def stepped(self) -> np.ndarray:
        """Which statistics are not continuous."""
        return self.steps != 0

    @property
    def units(self) -> np.ndarray:
        """What each statistic is divided by."""
        return np.where(self.stepped, np.nan_to_num(self.steps, nan=1.0), self.spreads)

    @property
    def target(self) -> np.ndarray:
        """The observed statistics, in the form that `read` gives."""
        return np.where(np.isnan(self.steps), 0.0, self.observed / self.units)

    def read(self, statistics: np.ndarray) -> np.ndarray:
        """Convert simulated statistics. With no known step, any miss counts as one step."""
        statistics = untied(statistics, self.ties)
        scaled = statistics / self.units
        if (unseen := np.isnan(self.steps)).any():
            scaled[..., unseen] = np.sign(np.abs(statistics[..., unseen] - self.observed[unseen]))
        return scaled


def has_atoms(samples: Sequence[np.ndarray], observed: np.ndarray) -> bool:
    """Tell whether any value repeats or any tie holds, as never happens under a density."""
    repeats = np.diff(np.sort(np.concatenate(samples), axis=0), axis=0) == 0
    return bool(repeats.any() or find_ties(samples, observed))


def measure(samples: Sequence[np.ndarray], before: Ruler) -> Ruler:
    """Measure the samples' ties and steps. Where they never miss the data, keep the old step."""
    samples = [untied(sample, before.ties) for sample in samples]
    observed = unrounded(np.concatenate(samples), before.observed)
    ties = find_ties(samples, observed)
    errors = _rounding_errors(observed)
    for tie in ties:
        errors[tie.index] += errors[: tie.index] @ np.abs(tie.slopes)
    samples, observed = [untied(sample, ties) for sample in samples], untied(observed, ties)
    observed = np.array([*map(_unrounded, np.concatenate(samples).T, observed, errors)])
    steps = np.array([step_of([s[:, j] for s in samples], at) for j, at in enumerate(observed)])
    known = np.where(before.steps > 0, before.steps, np.nan)
    known[[tie.index for tie in ties]] = np.nan
    steps = np.where(np.isnan(steps), known, steps)
    return Ruler(observed, steps, before.spreads, before.ties + ties)


def untied(statistics: np.ndarray, ties: Sequence[Tie]) -> np.ndarray:
    """Replace tied statistics by their remainders, which leaves any density as it is."""
    statistics = statistics.copy() if ties else statistics
    for tie in ties:
        statistics[..., tie.index] = tie.remainder(statistics)
    return statistics


@np.errstate(all="ignore")
def find_ties(samples: Sequence[np.ndarray], observed: np.ndarray) -> tuple[Tie, ...]:
    """Find relations that some sample shares with the data, the last statistic's first."""
    samples = [sample for sample in samples if len(sample) > len(observed) + REPEATS]
    marks = [tied_columns(np.vstack([sample, observed])[None])[0] for sample in samples]
    ties: dict[int, Tie] = {}
    # With the fewest ties, a cumulative total follows the one before it, and not the first.
    for sample, tied in sorted(zip(samples, marks, strict=True), key=lambda pair: pair[1].sum()):
        for index in map(int, np.flatnonzero(tied)):
            if index not in ties and (tie := _fit_tie(sample, index, ~tied)):
                ties[index] = tie
    return tuple(ties[index] for index in sorted(ties, reverse=True))


def _fit_tie(sample: np.ndarray, index: int, free: np.ndarray) -> Tie | None:
    """Fit a statistic to the free ones before it, unless the fit is inexact or could be chance."""
    earlier, values = sample[:, :index], sample[:, index]
    sd = sample.std(axis=0)
    used = np.flatnonzero(
        free[:index] & (np.ptp(earlier, axis=0) > 0) & np.isfinite(np.log(sd[:index]))
    )
    standard = (earlier - earlier.mean(axis=0))[:, used] / sd[used]
    effects = np.linalg.lstsq(standard, values - values.mean())[0]
    slopes = np.zeros(index)
    slopes[used] = np.where(np.abs(effects) > 1e-8 * sd[index], effects / sd[used], 0.0)
    slopes = np.where(np.isclose(slopes, slopes.round(), rtol=1e-8, atol=0), slopes.round(), slopes)
    tie = Tie(index, slopes, float(np.median(values - earlier @ slopes)))
    varied = len(np.unique(values)) > np.count_nonzero(slopes) + REPEATS
    return tie if varied and not tie.remainder(sample).any() else None


def unrounded(pooled: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Move each observed value to a repeated simulated one of which it is only a rounding."""
    return np.array([*map(_unrounded, pooled.T, observed, _rounding_errors(observed))])


def _unrounded(values: np.ndarray, observed: float, error: float) -> float:
    levels, counts = _levels(values, observed)
    if len(levels) == 0 or counts[0] == 1:
        return observed
    miss, gap = abs(levels[0] - observed), np.abs(levels[1:] - levels[0]).min(initial=np.inf)
    # A value that the simulations have skipped so far must not pass for its neighbour, so rounding
    # must explain the miss, unless the levels all repeat and so leave no room for another.
    allowed = error + 1e-12 * np.nan_to_num(gap, posinf=0.0)
    if (counts[:REPEATS] > 1).sum() == REPEATS:
        allowed = max(allowed, ROUNDING * _least_gap(levels[:REPEATS]))
    return levels[0] if miss <= min(allowed, ROUNDING * gap) else observed


@np.errstate(over="ignore")
def _rounding_errors(values: np.ndarray) -> np.ndarray:
    """Return the most that typing two or more decimals, or float32, can have moved a fraction."""
    decimals = np.array([len(np.format_float_positional(v).partition(".")[2]) for v in values])
    precision = np.where(values.astype(np.float32) == values, 5e-7, 1e-13)
    errors = 0.5 * 10.0 ** -np.maximum(decimals, 2) + precision * np.abs(values)
    return np.where(decimals > 0, errors, 0.0)


def step_of(samples: Sequence[np.ndarray], observed: float) -> float:
    """Return the gap between one statistic's values at the observed one; see `Ruler.steps`."""
    pooled = np.concatenate(samples)
    if len(np.unique(pooled)) == len(pooled):
        return 0.0
    levels, counts = _levels(pooled, observed)
    if len(levels) == 1:
        return np.nan if levels[0] == observed else 0.0
    if levels[0] == observed and counts[0] > 2 * (counts[1 : NEIGHBOURS + 1].max() + REPEATS):
        # A ratio of counts has small spikes inside its range, as at 1/2, which do not count.
        bound = observed in (levels.min(), levels.max())
        if bound or any((sample == observed).mean() > 0.5 for sample in samples if len(sample) > 1):
            return _usual_jump(samples, observed, abs(levels[1] - observed) / 2)
    if (counts > 1).sum() < min(3, len(levels) / 2):  # a continuous one may have two bounds
        return 0.0
    step, beyond = _local_gap(levels, counts), max(levels.min() - observed, observed - levels.max())
    # Small logged counts say nothing of the steps of large ones, and would blur their peak.
    return step if beyond <= NEIGHBOURS * step else 0.0


def _local_gap(levels: np.ndarray, counts: np.ndarray) -> float:
    """Return the gap between the first of `_levels` and its neighbours, seen or not."""
    # Where values coincide, others are one step apart. Looking further would underrate the steps
    # of a logged count, which change along its range.
    reach = np.searchsorted(np.cumsum(counts[1:] - 1), REPEATS) + 2
    step, gaps = _least_gap(levels[:reach]), levels - levels[0]
    # Its two gaps also differ, by under 2.5 times, and the narrower would make strays too rare.
    behind = np.flatnonzero(np.sign(gaps) == -np.sign(gaps[1]))[:1]
    wider = np.abs(gaps[behind][counts[behind] > REPEATS])
    return float(wider[wider < 2.5 * step].max(initial=step))


def _usual_jump(samples: Sequence[np.ndarray], observed: float, least: float) -> float:
    """Return the median miss, in the samples that miss the observed value least often."""
    misses = [np.abs(sample - observed) for sample in samples]
    misses = [miss for miss in misses if (miss > least).any()]
    hits = np.array([(miss <= least).mean() for miss in misses])
    pooled = np.concatenate([misses[row] for row in np.flatnonzero(hits >= hits.max() / 2)])
    return float(np.quantile(pooled[pooled > least], 0.5, method="lower"))


def _levels(values: np.ndarray, observed: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct values, the nearest first, and their counts; bar rounding errors."""
    levels, counts = np.unique(values, return_counts=True)
    if len(levels) < 2:
        return levels, counts
    distances = np.abs(levels - observed)
    errors = 1e-10 * np.maximum(distances, np.median(distances)) + 1e-14 * np.abs(levels)
    starts = np.flatnonzero(np.diff(levels, prepend=-np.inf) > errors)
    # Within each run of equal values, the nearest stands for all.
    runs = np.searchsorted(starts, np.arange(len(levels)), side="right")
    nearest = np.lexsort((distances, runs))[starts]
    order = np.argsort(distances[nearest], kind="stable")
    return levels[nearest][order], np.add.reduceat(counts, starts)[order]


def _least_gap(levels: np.ndarray) -> float:
    return float(np.diff(np.sort(levels)).min())
