"""A second route to a synthetic posterior, for the quiet peak that tempering can lose.

A tempered likelihood favours parameters whose statistics are noisy, since those miss the data by
few standard deviations. The scout follows the statistics' distances from the data instead.
"""

from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from scipy.stats import rankdata

from pymc_moments.numerics.mixture import StudentMixture, blend
from pymc_moments.numerics.proposals import fit_bulk
from pymc_moments.numerics.regression import separate_modes
from pymc_moments.numerics.weights import clip_largest, effective_size, log_sum
from pymc_moments.population.groups import ANCHORS
from pymc_moments.population.particles import Particles
from pymc_moments.simulation.streams import new_key

if TYPE_CHECKING:
    from pymc_moments.population.smc import Annealer

BUDGET_SHARE = 0.2
MOST_APPROACHES = 40
MOST_CLIMBS = 30
MOST_PEAKS = 8
# Beyond this many sd of the prior, a simulator is not run merely to come nearer to the data.
REACH = 10.0
# Two simulations at one point agree less than this once the region is as small as noise allows.
AGREEMENT = 0.3
PROBES = 24
# A fit misses the points where the target is this many times denser, if they hold this share.
UNDERSUPPLY = 30.0
MISSED_SHARE = 0.01
# A lead in log mass that leaves nothing of note to the other region.
DECISIVE = 10.0


class Scout:
    """Finds where simulations come nearest to the data, and watches that an annealer covers that.

    It has its own random numbers, so it changes nothing unless the annealer misses a peak.

    Attributes
    ----------
    peaks : list of StudentMixture
        A fit to each local peak of the posterior that it found.
    spent : int
        The simulations that it has run.
    """

    def __init__(self, annealer: "Annealer") -> None:
        self.annealer = annealer
        self.peaks: list[StudentMixture] = []
        self.spent = 0
        self._group = copy(annealer.group)  # its anchors must not move the annealer's
        self._rng = annealer.rng.spawn(1)[0]
        self._elite = 5 * annealer.group.size + 10
        self._limit, self._crossed = 0.0, False
        self._probes: list[Particles] = []
        self._probed_at: tuple[int, bool, int] | None = None

    def explore(self) -> None:
        """Find the peaks, within a share of the budget."""
        run = self.annealer
        allowed = min(BUDGET_SHARE * run.budget, run.left)
        self._limit = run.spent + allowed / 2
        regions = self._regions()
        self._limit += allowed / 2
        for region in regions:
            if not any(is_within(region, peak) for peak in self.peaks):
                self.peaks.append(self._climb(region))

    def cross_with(self, bulk: StudentMixture) -> None:
        """Look, once, for peaks that take some coordinates from the noisy region in `bulk`.

        Where each statistic has its own parameter, each of those can be quiet or noisy by itself.
        """
        run, size = self.annealer, self._group.size
        if self._crossed or size == 1:
            return
        self._crossed, self._limit = True, run.spent + BUDGET_SHARE * run.left
        best = max(self._mass(probes, run.untempered) for probes in self._probe())
        for peak in self.peaks:  # new ones are crossed in their turn
            for coordinate in range(size):
                if len(self.peaks) >= MOST_PEAKS or run.spent + PROBES * run.cost > self._limit:
                    return
                hybrid = crossed(peak, bulk, coordinate)
                if any(is_within(hybrid, known) for known in self.peaks):
                    continue
                if self._mass(self._evaluate(hybrid, PROBES), run.untempered) > best - DECISIVE:
                    self.peaks.append(self._climb(hybrid))
                    self._probed_at = None

    def missed_by(self, bulk: StudentMixture) -> StudentMixture | None:
        """Return a proposal for the peaks with mass at the present widths that `bulk` misses."""
        run, probed = self.annealer, self._probe()
        pooled = log_sum(run.log_weights())
        least = max([pooled, *(self._mass(p, run.widths) for p in probed)]) + np.log(MISSED_SHARE)
        missed = []
        for peak, probes in zip(self.peaks, probed, strict=False):
            log_targets = probes.log_weights(run.likelihoods, run.widths) + probes.log_supply
            short = log_targets - pooled - bulk.log_density(probes.points) > np.log(UNDERSUPPLY)
            if self._mass(probes[short], run.widths) > least:
                missed.append(peak.widened(1.3))
        return blend(missed, [1] * len(missed)) if missed else None

    def is_far_ahead(self) -> bool:
        """Tell whether a peak has more mass than cooling can give the annealer's particles."""
        run = self.annealer
        mass = max((self._mass(p, run.untempered) for p in self._probe()), default=-np.inf)
        # A normal peak lies less than this above the best of the tempered particles.
        headroom = max(run.widths[index] for index in run.synthetic) * run.group.size / 4
        return mass > log_sum(run.log_weights(run.untempered)) + headroom + DECISIVE

    def _mass(self, probes: Particles, widths: list[float]) -> float:
        """Return the log mass, without trusting one or two weights that noise may have raised."""
        log_weights = probes.log_weights(self.annealer.likelihoods, widths)
        return log_sum(clip_largest(log_weights, 3)) if len(probes) > 2 else -np.inf

    def _regions(self) -> list[StudentMixture]:
        """Refit to the points nearest to the data, until only noise tells them apart.

        Separate modes are followed separately, or the one that shrinks first would take over.
        """
        group, regions = self._group, []
        branches = [(group.broad, group.broad, 0)]
        while branches:
            fit, proposal, turn = branches.pop(0)
            count = (8 if turn else 40) * self._elite + 100
            if (found := self._nearest(proposal, count)) is None:
                regions += [fit] if turn else []
                continue
            points, log_weights, agreement = found
            if turn == MOST_APPROACHES or (agreement < AGREEMENT and turn > 1):
                regions.append(fit_bulk(points, log_weights, self._rng))
                continue
            modes = self._modes(points, log_weights, MOST_PEAKS - len(branches) - len(regions))
            for rows in modes:
                new = fit_bulk(points[rows], log_weights[rows], self._rng)
                branches.append((new, onward(new, fit) if len(modes) == 1 else new, turn + 1))
        return regions

    def _nearest(
        self, proposal: StudentMixture, count: int
    ) -> tuple[np.ndarray, np.ndarray, float] | None:
        """Return the nearest of some draws, their log weights, and the agreement among all."""
        if self.annealer.spent + 2 * count * len(self._group.likelihoods) > self._limit:
            return None
        self._reach_for(proposal)
        points, log_prior = self._draw(proposal, count)
        if len(points) < 4 * self._elite:
            return None
        distances, agreement = rank_distances(self._gaps(points))
        nearest = np.argsort(distances, kind="stable")[: max(2 * self._elite + 25, count // 8)]
        # Levelled weights hold free directions to the prior, yet let the data pull far from it.
        log_weights = (log_prior - proposal.log_density(points))[nearest]
        return points[nearest], clip_largest(log_weights, len(nearest) * 2 // 3), agreement

    def _modes(self, points: np.ndarray, log_weights: np.ndarray, most: int) -> list[np.ndarray]:
        """Return a mask for each mode if all can be followed, or else one for all points."""
        labels = separate_modes(points, log_weights, self._rng)
        modes = [labels == label for label in np.unique(labels)]
        fit = len(modes) <= most and min(map(np.sum, modes)) >= self.annealer.fewest
        return modes if fit else [np.ones(len(points), bool)]

    def _climb(self, fit: StudentMixture) -> StudentMixture:
        """Refit to the untempered posterior nearby, until its mass stops growing."""
        run, proposal, best = self.annealer, fit, -np.inf
        count = 4 * self._elite
        self._reach_for(fit)
        for _ in range(MOST_CLIMBS):
            if run.spent + count * run.cost > self._limit:
                break
            particles = self._evaluate(proposal, count)
            log_weights = particles.log_weights(run.likelihoods, run.untempered)
            if (log_weights > -np.inf).sum() < self._elite:
                break
            previous, fit = fit, fit_bulk(particles.points, log_weights, self._rng)
            self._group.anchor(particles.points[np.argsort(-log_weights)[:ANCHORS]])
            mass = log_sum(clip_largest(log_weights, self._elite // 2))
            if mass < best + 0.5 or effective_size(log_weights) > self._elite:
                break
            proposal, best = onward(fit, previous), mass
        return fit

    def _probe(self) -> list[Particles]:
        """Return draws from each peak, with estimates like those that the annealer now makes."""
        run = self.annealer
        state = run.cost, run.arrived, sum(tuner.changes for tuner in run.tuners)
        if state != self._probed_at and run.affordable >= PROBES * len(self.peaks):
            self._probes = [self._evaluate(peak, PROBES) for peak in self.peaks]
            self._probed_at = state
        return [replace(probes, scores=self._scores(probes.outcomes)) for probes in self._probes]

    def _scores(self, outcomes: list[np.ndarray]) -> list[np.ndarray]:
        pairs = zip(self._group.likelihoods, outcomes, strict=True)
        return [likelihood.scores(found) for likelihood, found in pairs]

    def _reach_for(self, region: StudentMixture) -> None:
        """Count a region as plausible, though it may lie far in the prior's tail."""
        broad = self._group.broad
        centre, reach = broad.mean, REACH * np.sqrt(broad.variance)
        self._group.anchor(np.clip(region.means, centre - reach, centre + reach))

    def _draw(self, proposal: StudentMixture, count: int) -> tuple[np.ndarray, np.ndarray]:
        points = proposal.draw(count, self._rng)
        log_prior = self._group.log_prior(points)
        inside = log_prior > -np.inf
        return points[inside], log_prior[inside]

    def _evaluate(self, proposal: StudentMixture, count: int) -> Particles:
        points, log_prior = self._draw(proposal, count)
        likelihoods = self._group.likelihoods
        self.spent += len(points) * self.annealer.cost
        outcomes = [self._group.outcomes(lik, points, self._rng) for lik in likelihoods]
        log_supply = np.log(count) + proposal.log_density(points)
        return Particles(points, log_prior, log_supply, outcomes, self._scores(outcomes))

    def _gaps(self, points: np.ndarray) -> np.ndarray:
        """Return the (points, 2, statistics) gaps between two simulations and the data."""
        problem, rows = self._group.problem, self._group.complete(points)
        self.spent += 2 * len(points) * len(self._group.likelihoods)
        gaps = [
            problem.statistics(lik, rows, new_key(self._rng), 2) - lik.simulation.observed
            for lik in self._group.likelihoods
        ]
        return np.concatenate(gaps, axis=2)


def rank_distances(gaps: np.ndarray) -> tuple[np.ndarray, float]:
    """Return each point's distance from the data, and the best agreement between its two gaps.

    Ranks need no scale. A statistic counts as far as its two gaps agree, so pure noise does not.
    """
    sizes = np.where(np.isnan(gaps), np.inf, np.abs(gaps))
    ranks = rankdata(sizes, axis=0) / len(gaps)
    centred = ranks - ranks.mean(axis=0)
    variances = np.maximum((centred**2).mean(axis=(0, 1)), np.finfo(float).tiny)
    agreements = np.maximum(centred.prod(axis=1).mean(axis=0) / variances, 0.05)
    return (ranks**2).sum(axis=1) @ agreements**2, float(agreements.max())


def onward(fit: StudentMixture, previous: StudentMixture) -> StudentMixture:
    """Add a copy further along the way that the fit has come, or it would shrink and stall."""
    shift = fit.mean - previous.mean
    return blend([fit, replace(fit, means=fit.means + 2 * shift)], [0.7, 0.3])


def crossed(peak: StudentMixture, other: StudentMixture, coordinate: int) -> StudentMixture:
    """Give one coordinate of a peak the centre and spread that it has in another mixture."""
    taken = np.arange(peak.means.shape[1]) == coordinate
    factors = np.where(taken[:, None], np.diag(np.sqrt(other.variance)), peak.factors)
    means = np.where(taken, other.mean, peak.means)
    return replace(peak, means=means, factors=factors)


def is_within(region: StudentMixture, peak: StudentMixture) -> bool:
    """Tell whether the centre of a region lies in the body of a peak."""
    height = peak.log_density(region.mean[None])[0]
    return bool(height > peak.log_density(peak.means).max() - peak.means.shape[1])
