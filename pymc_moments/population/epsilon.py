"""Deciding where an automatic epsilon stops falling."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from pymc_moments.numerics.weights import effective_size, log_sum
from pymc_moments.population.narrowing import (
    below_tie,
    dominant_tie,
    first_true,
    lowest_hit_rate,
)
from pymc_moments.population.particles import Particles

if TYPE_CHECKING:
    from pymc_moments.population.smc import Annealer


class EpsilonRule:
    """Follows an annealer's rounds, and fixes its automatic epsilons once hits grow too rare."""

    def __init__(self, annealer: "Annealer") -> None:
        self.annealer = annealer

    @property
    def open(self) -> list[int]:
        """The likelihoods whose epsilon is still to be chosen."""
        return [index for index, lik in self.annealer.abc.items() if lik.width is None]

    def lowest_rate(self) -> float:
        """Return the hit rate, or under a budget the efficiency, at which to stop."""
        run = self.annealer
        if run.reserve is not None:
            return max(run.reserve - run.size, 1) / (max(run.budget - run.spent, 1) / run.cost)
        n_statistics = sum(len(run.abc[index].names) for index in self.open)
        # A simulator that mostly fails must not be mistaken for a small epsilon.
        succeeded = self._latest_hit_rate([np.inf] * len(run.widths))
        return lowest_hit_rate(n_statistics) * max(succeeded, 1e-3)

    def below_ties(self) -> list[float]:
        """Return widths that step off any plateau of ties, though few particles may be left."""
        run, widths = self.annealer, list(self.annealer.widths)
        for index, likelihood in run.abc.items():
            distances = run.particles.scores[index]
            widths[index] = below_tie(likelihood, distances, widths[index], run.fewest)
        return widths

    def review(self, before: list[float]) -> None:
        """Fix the epsilons, just lowered from `before`, if they can usefully go no further."""
        run, automatic = self.annealer, self.open
        floor, log_chances = self.lowest_rate(), run.log_chances()
        rate = self._hit_rate if run.reserve is None else run.efficiency_at
        if run.reserve is None and len(automatic) < len(run.likelihoods):
            # The pool lacks the hits that other likelihoods ruled out.
            seen = self._hit_rate(before, log_chances) / max(self._latest_hit_rate(before), 1e-9)
            floor *= min(seen, 1.0)
        hits = self._log_kernel(run.particles, run.widths) > -9
        exact = hits.any() and not any(run.particles.scores[i][hits].any() for i in automatic)
        centre = np.abs(run.bulk.mean)
        collapsed = (np.sqrt(run.bulk.variance) < 1e-10 * centre).any()
        # At the lowest rate, the draws since the last cut would have given this many populations.
        effort = run.drawn_since_cut * floor / run.size
        if effort < 10 and not exact and run.steady_size(run.widths) < run.size / 2:
            return  # a proposal fitted to so few particles says little about the hit rate
        if rate(run.widths, log_chances) < floor:
            path = self._path_back_to(before)
            run.widths = path[first_true(lambda i: rate(path[i], log_chances) >= floor, len(path))]
            run.refit()
        elif not (exact or collapsed or effort >= 1 or run.cuts >= 40 + 20 * run.group.size):
            return
        if self._leaves_tie(floor, effort) or self._finds_better_region(floor):
            return
        for index in automatic:
            run.abc[index].width, run.abc[index].learns_scale = run.widths[index], False

    def _path_back_to(self, before: list[float]) -> list[list[float]]:
        run = self.annealer
        rise = np.zeros(len(before))
        for index in self.open:
            distances = run.particles.scores[index]
            widest = min(before[index], distances[distances < np.inf].max())
            rise[index] = max(widest - run.widths[index], 0)
        return (run.widths + np.linspace(0, 1, 1024)[:, None] ** 2 * rise).tolist()

    def _leaves_tie(self, floor: float, effort: float) -> bool:
        """Work ten times harder before settling on a tie, which may span the whole prior."""
        run = self.annealer
        if not any(
            dominant_tie(run.abc[i], run.particles.scores[i], run.widths[i]) for i in self.open
        ):
            return False
        below = self.below_ties()
        return effort < 10 if below == run.widths else self._try(below, floor / 10)

    def _finds_better_region(self, floor: float) -> bool:
        """Go on if a search turns up a region where hits are closer, or more common."""
        run = self.annealer
        before = self._hit_rate(run.widths, run.log_chances())
        if not run.search.run_if_one_sided():
            return False
        closer = [width / 2 if i in self.open else width for i, width in enumerate(run.widths)]
        if effective_size(self._log_kernel(run.particles, closer)) >= run.size / 3:
            return self._try(closer, floor)
        return self._try(run.widths, 2 * max(floor, before))

    def _try(self, widths: list[float], floor: float) -> bool:
        """Go on from lower widths, if a proposal fitted there would hit often enough."""
        run = self.annealer
        before, run.widths, run.drawn_since_cut = run.widths, widths, 0
        run.refit()
        if self._hit_rate(widths, run.log_chances()) >= floor:
            return True
        run.widths = before
        run.refit()
        return False

    def _log_kernel(self, particles: Particles, widths: Sequence[float]) -> np.ndarray:
        abc = self.annealer.abc
        return np.sum([abc[i].log_value(particles.scores[i], widths[i]) for i in self.open], axis=0)

    def _hit_rate(self, widths: Sequence[float], log_chances: np.ndarray) -> float:
        """Return (E K)² / E K² under the proposal: with a hard kernel, the share of hits."""
        log_kernel = self._log_kernel(self.annealer.particles, widths)
        first, second = (log_sum(power * log_kernel + log_chances) for power in (1, 2))
        return float(np.exp(2 * first - second)) if first > -np.inf else 0.0

    def _latest_hit_rate(self, widths: Sequence[float]) -> float:
        latest = self.annealer.rounds[-1]
        return effective_size(self._log_kernel(latest.particles, widths)) / latest.n_drawn
