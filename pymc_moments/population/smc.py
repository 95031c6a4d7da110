"""Sequential Monte Carlo that anneals simulator likelihoods down to their final widths.

Each round draws from a mixture fitted to the particles so far, and then narrows the likelihoods
as far as the pooled particles can bear. Every choice rests on counts, never on time.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from pymc_moments.model.likelihoods import ABCLikelihood
from pymc_moments.model.problem import Problem
from pymc_moments.model.recording import Origin
from pymc_moments.model.synthetic import SyntheticEstimator
from pymc_moments.numerics.mixture import StudentMixture, blend
from pymc_moments.numerics.proposals import defended, fit_bulk, widen_for_sampling
from pymc_moments.numerics.weights import clip_largest, effective_size, log_sum, resample
from pymc_moments.population.epsilon import EpsilonRule
from pymc_moments.population.groups import ANCHORS, Group
from pymc_moments.population.narrowing import narrow
from pymc_moments.population.noise import Tuner
from pymc_moments.population.particles import Particles, Round, gather
from pymc_moments.population.scout import Scout
from pymc_moments.population.search import Search

# Each round multiplies the effective sample size by this, and narrowing then divides it again.
GROWTH = 3
# Log-likelihoods this far below the best add nothing that matters to a weighted sum.
NEGLIGIBLE = 20.0
# Hits this rare may mean that the particles are in the wrong place.
RARE = 0.02
POOL_ELEMENTS = 2**24
SIMULATIONS_TO_GIVE_UP = 20_000


class Annealer:
    """The state of one SMC run.

    Parameters
    ----------
    group : Group
    rng : Generator
    budget : int
        The most simulations to run.
    reserve : float, optional
        Stop lowering an automatic epsilon where the rest of the budget would just give this many
        effective samples. By default, stop at `lowest_hit_rate`.

    Attributes
    ----------
    size : int
        The effective sample size that narrowing leaves: enough to fit a proposal.
    widths : list of float
        The present epsilon or temperature of each likelihood.
    particles : Particles
        All that carry weight at those widths.
    bulk, proposal : StudentMixture
        The fit to the particles, and the same with defensive tails.
    stages : list of StudentMixture
        The fits at earlier epsilons. Proposals of a synthetic likelihood are too dear for them.
    efficiency : float
        The effective samples that a draw from `proposal` is expected to give.
    closest, typical : dict
        For each ABC likelihood, the least distance seen and the median one under the prior.
    """

    def __init__(
        self, group: Group, rng: np.random.Generator, budget: int, reserve: float | None = None
    ) -> None:
        self.group, self.rng, self.budget, self.reserve = group, rng, budget, reserve
        self.likelihoods = group.likelihoods
        numbered = list(enumerate(self.likelihoods))
        self.abc = {i: lik for i, lik in numbered if isinstance(lik, ABCLikelihood)}
        self.synthetic = {i: lik for i, lik in numbered if isinstance(lik, SyntheticEstimator)}
        wanted = max(100, 15 * group.size) if self.synthetic else max(300, 40 * group.size)
        self.size = max(min(wanted, budget // (80 * self.cost)), 15 * group.size + 10)
        self.widths = [np.inf] * len(self.likelihoods)
        self.bulk = self.proposal = group.broad
        self.stages: list[StudentMixture] = []
        self.rounds: list[Round] = []
        self.rule, self.search = EpsilonRule(self), Search(self)
        self.particles: Particles
        self.efficiency = 1.0
        self.closest = dict.fromkeys(self.abc, np.inf)
        self.typical = dict.fromkeys(self.abc, 0.0)
        self.tuners = [Tuner(self, index, lik) for index, lik in self.synthetic.items()]
        self.scout = Scout(self) if self.synthetic else None
        self._spent_before = group.problem.n_simulations
        self.fewest = 2 * group.size + 3
        self.cuts = self.drawn_since_cut = 0
        self._first_outcomes: list[np.ndarray] = []

    @property
    def spent(self) -> int:
        """Simulations run so far."""
        return self.group.problem.n_simulations - self._spent_before

    @property
    def left(self) -> int:
        """Simulations that are still free to spend."""
        return self.budget - self.spent - sum(tuner.reserved for tuner in self.tuners)

    @property
    def cost(self) -> int:
        """The simulations that one particle takes."""
        return max(1, sum(likelihood.n_sim for likelihood in self.likelihoods))

    @property
    def arrived(self) -> bool:
        """Whether every likelihood is at its final width."""
        return self.widths == [likelihood.width for likelihood in self.likelihoods]

    @property
    def untempered(self) -> list[float]:
        """The present widths, but with every temperature at 1."""
        return [1.0 if i in self.synthetic else width for i, width in enumerate(self.widths)]

    def log_weights(self, widths: Sequence[float] | None = None) -> np.ndarray:
        """Return the particles' weights, by default at the present widths."""
        return self.particles.log_weights(self.likelihoods, widths or self.widths)

    def run(self) -> Iterator[None]:
        """Run rounds until the widths are final or the budget is spent, pausing after each."""
        for tuner in self.tuners:
            tuner.start()
        if self.scout:
            self.scout.explore()
        count = (1 if self.synthetic else 2) * GROWTH * self.size
        for _ in range(200 + 20 * self.group.size):
            if (count := min(count, self.affordable)) < 1:
                break
            self.add_round(count)
            if len(self.particles) >= self.fewest:
                self._advance()
            elif len(self.particles) == 0 and self.spent >= SIMULATIONS_TO_GIVE_UP:
                break
            yield
            if self.arrived and self.rounds and self.steady_size(self.widths) >= 0.8 * self.size:
                break
            count = self._next_count(count)
        self._conclude()

    def refit(self) -> None:
        """Fit the proposal to the particles at the present widths."""
        points, log_weights = self.particles.points, self.log_weights()
        if (log_weights > -np.inf).sum() < self.fewest:
            return
        broad, log_targets = self.group.broad, log_weights + self.particles.log_supply
        self.group.anchor(points[resample(clip_largest(log_weights, ANCHORS), ANCHORS, self.rng)])
        bulk = fit_bulk(points, log_weights, self.rng)
        self.bulk = widen_for_sampling(bulk, broad, points, log_weights, log_targets, self.rng)
        self.proposal = defended(self.bulk, broad, self.stages)
        self.efficiency = self.efficiency_at(self.widths, self.log_chances())

    @property
    def affordable(self) -> int:
        """The most particles that a round may have, for the budget and for memory."""
        held = self.group.size + sum(lik.n_sim * len(lik.names) for lik in self.abc.values())
        return min(self.left // self.cost, max(POOL_ELEMENTS // held, self.size))

    def add_round(self, count: int) -> None:
        """Simulate draws from the proposal, and pool them with the earlier ones."""
        points = self.proposal.draw(count, self.rng)
        log_prior = self.group.log_prior(points)
        inside = log_prior > -np.inf
        points, log_prior = points[inside], log_prior[inside]
        origin = Origin(count, log_prior, self.proposal)
        outcomes = [self.group.outcomes(lik, points, self.rng, origin) for lik in self.likelihoods]
        scores = [lik.scores(found) for lik, found in zip(self.likelihoods, outcomes, strict=True)]
        self._prune()
        particles = Particles(points, log_prior, np.zeros(len(points)), outcomes, scores)
        self.rounds.append(Round(self.proposal, count, particles))
        self._first_outcomes = self._first_outcomes or [found[:200].copy() for found in outcomes]
        self.drawn_since_cut += count
        for index, likelihood in self.abc.items():
            if likelihood.learns_scale:
                self._rescale(index, likelihood)
            self.closest[index] = min(self.closest[index], scores[index].min(initial=np.inf))
        self.particles = gather(self.rounds, self._selections())

    def _selections(self) -> list[np.ndarray]:
        """Return the rows of each round that carry weight at the present widths."""
        values = [r.particles.log_likelihood(self.likelihoods, self.widths) for r in self.rounds]
        # Measuring from the size-th best keeps enough particles for a fit, however steep the fall.
        reference = clip_largest(np.concatenate(values), self.size).max(initial=-np.inf)
        return [np.flatnonzero(value > reference - NEGLIGIBLE) for value in values]

    def _prune(self) -> None:
        """Forget particles that no later width can use, and early rounds that add little."""
        if not self.rounds:
            return
        if sum(a.size for r in self.rounds for a in r.particles.outcomes) > POOL_ELEMENTS:
            for likelihood in self.abc.values():
                likelihood.learns_scale = False
        selections = self._selections()
        total = sum(map(len, selections))
        # A new scale could bring distant particles back, so they stay until the scale is final.
        if not any(likelihood.learns_scale for likelihood in self.abc.values()):
            for round_, rows in zip(self.rounds, selections, strict=True):
                round_.keep(rows)
        while len(self.rounds) > 3 and len(selections.pop(0)) < 0.01 * total:
            del self.rounds[0]

    def _rescale(self, index: int, likelihood: ABCLikelihood) -> None:
        latest = self.rounds[-1].particles
        if not likelihood.learn_scale(latest.outcomes[index], latest.points):
            return
        # A user's epsilon must keep one meaning, so its scale is that of the prior predictive.
        likelihood.learns_scale = likelihood.width is None
        before = np.concatenate([r.particles.scores[index] for r in self.rounds])
        for round_ in self.rounds:
            round_.particles.scores[index] = likelihood.scores(round_.particles.outcomes[index])
        after = np.concatenate([r.particles.scores[index] for r in self.rounds])
        self.closest[index] = after.min()
        if 0 < (width := self.widths[index]) < np.inf:
            # Keep epsilon at the same rank among the distances.
            rank = int(np.clip((before <= width).sum(), self.size, np.isfinite(after).sum())) - 1
            old, new = (np.partition(side, rank, axis=None)[rank] for side in (before, after))
            if new > 0 and old > 0:
                hard = likelihood.settings.kernel == "uniform"
                self.widths[index] = float(new if hard else width * new / old)

    def steady_size(self, widths: list[float]) -> float:
        """Return an effective sample size that a few huge weights cannot ruin."""
        log_weights = values = self.particles.log_likelihood(self.likelihoods, widths)
        if self.group.proper or self.cuts:  # weights under a flat prior have no mean
            log_weights = values + self.particles.log_prior - self.particles.log_supply
        size = effective_size(clip_largest(log_weights, int(self.size**0.5 / 2)))
        # A few close matches under a soft kernel are no outliers, so they must not be levelled.
        return size if self.synthetic else min(size, 10 * effective_size(values))

    def _advance(self) -> None:
        """Narrow the likelihoods, refit the proposal, and settle what can now be settled."""
        before, scores = self.widths, self.particles.scores
        self.widths = narrow(self.likelihoods, scores, before, self.steady_size, self.size)
        if self.widths == before and self.drawn_since_cut >= 30 * self.size:
            self.widths = self.rule.below_ties()
        if self.widths != before:
            if self.cuts and not self.synthetic:
                self.stages.append(self.bulk)
            self.cuts += 1
            self.drawn_since_cut = 0
        self.refit()
        self._recover()
        if self.rule.open and self.cuts:
            self.rule.review(before)
        elif not (self.synthetic or self.search.count) and (self.arrived or self.efficiency < RARE):
            self.search.run_if_one_sided()
        for tuner in self.tuners:
            tuner.advance()

    def leap(self) -> bool:
        """End tempering if the scout's peaks will clearly win, and tell whether it did."""
        if self.widths == self.untempered or not (self.scout and self.scout.is_far_ahead()):
            return False
        self.widths = self.untempered
        self.refit()
        self._recover()
        return True

    def _recover(self) -> None:
        """Bring in the scout's peaks, if the particles have lost them."""
        if not (self.scout and (lost := self.scout.missed_by(self.bulk))):
            return
        self.scout.cross_with(self.bulk)
        # Tempering on would have to pass slowly from one region to the other.
        if self.scout.is_far_ahead():
            self.widths = self.untempered
        lost = self.scout.missed_by(self.bulk) or lost
        self.group.anchor(lost.means)
        self.proposal = defended(lost, self.group.broad)
        if (count := min(2 * self.size, self.affordable)) > 0:
            self.add_round(count)
        self.refit()
        if lost := self.scout.missed_by(self.bulk):  # a fit can blur narrow modes, or skip them
            self.bulk = blend([self.bulk, lost], [1, 1])
            self.proposal = defended(self.bulk, self.group.broad)
            self.efficiency = self.efficiency_at(self.widths, self.log_chances())

    def log_chances(self) -> np.ndarray:
        """Return weights that turn the particles into draws from the present proposal."""
        return self.proposal.log_density(self.particles.points) - self.particles.log_supply

    def efficiency_at(self, widths: Sequence[float], log_chances: np.ndarray) -> float:
        """Return the effective samples that one draw would give at these widths."""
        log_weights = clip_largest(self.log_weights(widths), 3)
        log_efficiency = 2 * log_sum(log_weights) - log_sum(2 * log_weights - log_chances)
        return float(np.exp(np.clip(log_efficiency, -20, 0)))

    def _next_count(self, previous: int) -> int:
        """Return the size of the next round."""
        if len(self.particles) < self.fewest:
            return 2 * previous
        held = min(self.steady_size(self.widths), self.size) if self.rounds else 0
        count = ((1.2 if self.arrived else GROWTH) * self.size - held) / self.efficiency
        if self.rule.open and self.rounds:
            count = min(count, self.size / self.rule.lowest_rate())
        # Ties among distances can hold epsilon up for long, so such rounds grow geometrically.
        count = max(count, self.drawn_since_cut / 2, self.size)
        annealed = self.spent - (self.scout.spent if self.scout else 0)
        # No round takes the lion's share, since a better proposal may follow it.
        return int(
            min(
                count,
                2 * annealed / self.cost + 10 * self.size,
                max(self.affordable / 2, self.size),
            )
        )

    def _conclude(self) -> None:
        """Fix whatever is still automatic at the value that was reached."""
        if not self._first_outcomes and self.likelihoods:
            raise ValueError(
                f"The budget {self.budget} is too small: a particle takes {self.cost} simulations."
            )
        if len(self.particles) == 0:
            raise all_failed(self.group.problem, self.spent)
        self.leap()
        for index, likelihood in self.abc.items():
            likelihood.learns_scale = False
            if likelihood.width is None and np.isfinite(self.widths[index]):
                likelihood.width = self.widths[index]
            distances = likelihood.scores(self._first_outcomes[index])
            if len(finite := distances[distances < np.inf]):
                self.typical[index] = float(np.median(finite))
        for tuner in self.tuners:
            tuner.finish()


def all_failed(problem: Problem, spent: int) -> RuntimeError:
    """Explain why no simulation gave a positive likelihood at any width."""
    cause = "failed, or gave statistics that are not finite"
    if problem.n_failed < spent / 2:
        cause = "gave no finite distance, or statistics that are constant or tied unlike the data"
    return RuntimeError(
        f"All {spent:,} simulations of {[lik.name for lik in problem.likelihoods]} {cause}; the "
        "best distance is infinite. Check the simulator and the summary on prior predictive draws."
    )
