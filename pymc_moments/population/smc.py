"""Sequential Monte Carlo that anneals simulator likelihoods down to their final widths.

Each round draws from a mixture fitted to the particles so far, and then narrows the likelihoods
as far as the pooled particles can bear. Every choice rests on counts, never on time.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pymc_moments.model.likelihoods import ABCLikelihood, SyntheticEstimator
from pymc_moments.numerics.proposals import defended, fit_bulk, widen_for_sampling
from pymc_moments.numerics.weights import clip_largest, effective_size, log_sum, resample
from pymc_moments.population.groups import Group
from pymc_moments.population.noise import TARGET_NOISE, log_likelihood_noise, simulations_for
from pymc_moments.population.pool import Particles, Round, gather
from pymc_moments.simulation.streams import new_key

# Each round multiplies the effective sample size by this, and narrowing then divides it again.
GROWTH = 4
# Log-likelihoods this far below the best add nothing that matters to a weighted sum.
NEGLIGIBLE = 20.0
POOL_ELEMENTS = 2**25
SIMULATIONS_TO_GIVE_UP = 20_000


def lowest_hit_rate(n_statistics: int) -> float:
    """Return the share of hits at which an automatic epsilon stops falling.

    With one statistic, 3% leaves an error far below the Monte Carlo error. With more, the same
    error needs a lower rate, and cost sets the limit.
    """
    return max(0.007, 0.03 / n_statistics**1.3)


class Annealer:
    """The state of one SMC run.

    Parameters
    ----------
    group : Group
    rng : Generator
    budget : int
        The most simulations to run.
    size : int, optional
        The effective sample size to keep while narrowing. By default, enough to fit a proposal.

    Attributes
    ----------
    widths : list of float
        The present epsilon or temperature of each likelihood.
    particles : Particles
        All that carry weight at those widths.
    bulk, proposal : StudentMixture
        The fit to the particles, and the same with defensive tails.
    efficiency : float
        The effective samples that a draw from `proposal` is expected to give.
    """

    def __init__(
        self, group: Group, rng: np.random.Generator, budget: int, size: int | None = None
    ) -> None:
        self.group, self.rng, self.budget = group, rng, budget
        self.likelihoods = group.likelihoods
        self.abc = {
            i: lik for i, lik in enumerate(self.likelihoods) if isinstance(lik, ABCLikelihood)
        }
        self.synthetic = {
            i: lik for i, lik in enumerate(self.likelihoods) if isinstance(lik, SyntheticEstimator)
        }
        wanted = max(100, 15 * group.size) if self.synthetic else max(300, 40 * group.size)
        affordable = budget // (50 * self._cost)
        self.size = size or max(min(wanted, affordable), 4 * group.size + 10)
        self.widths = [np.inf] * len(self.likelihoods)
        self.bulk = self.proposal = group.broad
        self.rounds: list[Round] = []
        self.particles: Particles
        self.efficiency = 1.0
        self.closest = [np.inf] * len(self.likelihoods)
        self.farthest = [0.0] * len(self.likelihoods)
        self.noise = dict.fromkeys(self.synthetic, 0.0)
        self._spent_before = group.problem.n_simulations
        self._cuts = 0
        self._drawn_since_cut = 0
        self._first_outcomes: list[np.ndarray] = []

    @property
    def spent(self) -> int:
        """Simulations run so far."""
        return self.group.problem.n_simulations - self._spent_before

    @property
    def arrived(self) -> bool:
        """Whether every likelihood is at its final width."""
        return all(
            width == lik.width for width, lik in zip(self.widths, self.likelihoods, strict=True)
        )

    def log_likelihood(
        self, scores: Sequence[np.ndarray], widths: Sequence[float], rows: int
    ) -> np.ndarray:
        """Sum the likelihoods' estimates at the given widths."""
        triples = zip(self.likelihoods, scores, widths, strict=True)
        return sum((lik.log_value(score, width) for lik, score, width in triples), np.zeros(rows))

    def log_weights(self, widths: Sequence[float] | None = None) -> np.ndarray:
        """Return the particles' weights, whose sum estimates the evidence."""
        particles = self.particles
        values = self.log_likelihood(particles.scores, widths or self.widths, len(particles.points))
        return particles.log_prior - particles.log_supply + values

    def run(self) -> Iterator[None]:
        """Run rounds until the widths are final or the budget is spent, pausing after each."""
        self._drop_redundant_statistics()
        count = (4 if self.synthetic else 8) * self.size
        for _ in range(200 + 20 * self.group.size):
            count = min(count, self.affordable)
            if count < 1:
                break
            self.add_round(count)
            if len(self.particles.points) >= 2 * self.group.size + 3:
                self._advance()
            elif len(self.particles.points) == 0 and self.spent >= SIMULATIONS_TO_GIVE_UP:
                break
            yield
            if self.arrived and self._steady_size() >= 0.8 * self.size:
                break
            count = self._next_count()
        self._conclude()

    @property
    def affordable(self) -> int:
        """The most particles that a round may have, for the budget and for memory."""
        held = self.group.size + sum(
            lik.n_sim * len(lik.simulation.names) for lik in self.abc.values()
        )
        return min(
            (self.budget - self.spent) // self._cost, max(POOL_ELEMENTS // (2 * held), self.size)
        )

    def add_round(self, count: int) -> None:
        """Simulate `count` draws from the proposal, and pool them with the earlier ones."""
        points = self.proposal.draw(count, self.rng)
        log_prior = self.group.log_prior(points)
        inside = log_prior > -np.inf
        if not inside.all():
            points, log_prior = points[inside], log_prior[inside]
        outcomes = [self.group.outcomes(lik, points, self.rng) for lik in self.likelihoods]
        scores = [
            lik.scores(outcome) for lik, outcome in zip(self.likelihoods, outcomes, strict=True)
        ]
        self._prune()
        self.rounds.append(Round(self.proposal, count, points, log_prior, outcomes, scores))
        self._first_outcomes = self._first_outcomes or [
            outcome[:200].copy() for outcome in outcomes
        ]
        self._drawn_since_cut += count
        for index, likelihood in self.abc.items():
            if likelihood.learns_scale:
                self._rescale(index, likelihood)
            self.closest[index] = min(
                self.closest[index], self.rounds[-1].scores[index].min(initial=np.inf)
            )
        self.particles = gather(self.rounds, self._selections())

    def refit(self) -> None:
        """Fit the proposal to the particles at the present widths."""
        particles, log_weights = self.particles, self.log_weights()
        if (log_weights > -np.inf).sum() < 2 * self.group.size + 3:
            return
        log_targets = log_weights + particles.log_supply
        bulk = fit_bulk(particles.points, log_weights, self.rng)
        self.bulk = widen_for_sampling(
            bulk, self.group.broad, particles.points, log_weights, log_targets, self.rng
        )
        self.proposal = defended(self.bulk, self.group.broad)
        self._measure_efficiency()

    @property
    def _cost(self) -> int:
        return max(1, sum(likelihood.n_sim for likelihood in self.likelihoods))

    def _measure_efficiency(self) -> None:
        log_weights = clip_largest(self.log_weights(), 3)
        alive = log_weights > -np.inf
        log_ratios = self.particles.log_supply[alive] - self.proposal.log_density(
            self.particles.points[alive]
        )
        efficiency = np.exp(2 * log_sum(log_weights) - log_sum(2 * log_weights[alive] + log_ratios))
        self.efficiency = float(np.clip(efficiency, 1e-9, 1))

    def _selections(self) -> list[np.ndarray]:
        """Return the rows of each round that carry weight at the present widths."""
        values = [self.log_likelihood(r.scores, self.widths, len(r.points)) for r in self.rounds]
        # Measuring from the size-th best keeps enough particles for a fit, however steep the fall.
        pooled = np.concatenate(values)
        threshold = clip_largest(pooled, self.size).max(initial=-np.inf) - NEGLIGIBLE
        return [np.flatnonzero(value > threshold) for value in values]

    def _prune(self) -> None:
        """Forget particles that no later width can use, and early rounds that add little."""
        if not self.rounds:
            return
        held = sum(array.size for r in self.rounds for array in (r.points, *r.outcomes))
        if held > POOL_ELEMENTS // 2:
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
        if not likelihood.learn_scale(self.rounds[-1].outcomes[index]):
            return
        # A user's epsilon must keep one meaning, so its scale is that of the prior predictive.
        likelihood.learns_scale = likelihood.width is None
        before = np.concatenate([r.scores[index] for r in self.rounds])
        for round_ in self.rounds:
            round_.scores[index] = likelihood.scores(round_.outcomes[index])
        after = np.concatenate([r.scores[index] for r in self.rounds])
        self.closest[index] = after.min()
        width = self.widths[index]
        if 0 < width < np.inf:
            # Keep epsilon at the same rank among the distances.
            rank = int(np.clip((before <= width).sum(), self.size, np.isfinite(after).sum())) - 1
            old, new = (np.partition(side, rank, axis=None)[rank] for side in (before, after))
            if new > 0 and old > 0:
                self.widths[index] = (
                    new if likelihood.settings.kernel == "uniform" else width * new / old
                )

    def _steady_size(self, widths: Sequence[float] | None = None) -> float:
        """Return an effective sample size that a few huge weights cannot ruin."""
        log_weights = self.log_weights(widths)
        if not self.group.proper and self._cuts == 0:  # weights under a flat prior have no mean
            log_weights = log_weights - self.particles.log_prior + self.particles.log_supply
        return effective_size(clip_largest(log_weights, int(self.size**0.5 / 2)))

    def _advance(self) -> None:
        """Narrow the likelihoods, refit the proposal, and settle what can now be settled."""
        before = list(self.widths)
        open_ = [i for i, lik in enumerate(self.likelihoods) if self.widths[i] != lik.width]
        surplus = self._steady_size() / self.size
        if surplus > 1:
            for turn, index in enumerate(open_, start=1):
                self._narrow(index, self.size * surplus ** (1 - turn / len(open_)))
        if self.widths != before:
            self._cuts += 1
            self._drawn_since_cut = 0
        self.refit()
        self._settle_epsilons(before)
        self._quieten()

    def _narrow(self, index: int, size: float) -> None:
        """Lower one width as far as it leaves an effective sample of `size`."""
        likelihood, scores = self.likelihoods[index], self.particles.scores[index]
        finite = scores[np.isfinite(scores)]
        spread = np.ptp(finite) if index in self.synthetic else finite.max()
        hard = index in self.abc and self.abc[index].settings.kernel == "uniform"

        def bears(width: float) -> bool:
            return (
                self._steady_size([*self.widths[:index], width, *self.widths[index + 1 :]]) >= size
            )

        lowest = likelihood.width
        if lowest is None:
            lowest = 0.0 if hard else finite[finite > 0].min(initial=1.0) / 10
        if bears(lowest):
            self.widths[index] = lowest
            if likelihood.width is None and finite.min() == 0:
                likelihood.width = lowest  # exact matches leave nothing to narrow
            return
        highest = min(self.widths[index], spread * (1 if hard else 100))
        if hard:
            levels = np.unique(finite[(finite >= lowest) & (finite <= highest)])
            if len(levels):
                self.widths[index] = levels[_first_true(lambda i: bears(levels[i]), len(levels))]
        elif highest > lowest:
            grid = np.geomspace(lowest, highest, 4096)
            self.widths[index] = grid[_first_true(lambda i: bears(grid[i]), len(grid))]

    def _hit_rate(
        self, indices: Sequence[int], widths: Sequence[float], log_chances: np.ndarray
    ) -> float:
        """Return (E K)² / E K² under the proposal: for a hard kernel, the share of hits."""
        scores = self.particles.scores
        log_kernel = sum(self.likelihoods[i].log_value(scores[i], widths[i]) for i in indices)
        first, second = (log_sum(power * log_kernel + log_chances) for power in (1, 2))
        return float(np.exp(2 * first - second)) if first > -np.inf else 0.0

    def _settle_epsilons(self, before: Sequence[float]) -> None:
        """Fix the automatic epsilons once hits grow too rare, or nothing is left to gain."""
        indices = [index for index, likelihood in self.abc.items() if likelihood.width is None]
        if not indices or self._cuts == 0:
            return
        floor = self._lowest_rate()
        log_chances = self.proposal.log_density(self.particles.points) - self.particles.log_supply
        # Compare with the rate before narrowing where other likelihoods have hidden particles.
        others = [i for i in range(len(self.likelihoods)) if i not in indices]
        if others:
            reach = self._drawn_hit_rate(indices, before) / max(
                self._hit_rate(indices, before, log_chances), 1e-300
            )
            log_chances = log_chances + np.log(max(reach, 1.0))
        spread = np.sqrt(self.bulk.variance)
        collapsed = (spread < 1e-10 * np.abs(self.bulk.weights @ self.bulk.means)).any()
        stalled = self._drawn_since_cut * floor >= self.size
        if self._hit_rate(indices, self.widths, log_chances) < floor:
            path = np.linspace(self.widths, np.minimum(before, 10 * np.array(self.widths)), 256)
            path[:, others] = np.array(self.widths)[others]
            step = _first_true(
                lambda i: self._hit_rate(indices, path[i], log_chances) >= floor, len(path)
            )
            self.widths = path[step].tolist()
            self._measure_efficiency()
        elif not (collapsed or stalled or self._cuts >= 30 + 15 * self.group.size):
            return
        for index in indices:
            self.abc[index].width, self.abc[index].learns_scale = float(self.widths[index]), False

    def _drawn_hit_rate(self, indices: Sequence[int], widths: Sequence[float]) -> float:
        last = self.rounds[-1]
        log_kernel = sum(self.likelihoods[i].log_value(last.scores[i], widths[i]) for i in indices)
        return effective_size(np.asarray(log_kernel)) / last.n_drawn

    def _lowest_rate(self) -> float:
        """Return the lowest hit rate of the automatic epsilons, among all draws of a round."""
        indices = [index for index, likelihood in self.abc.items() if likelihood.width is None]
        n_statistics = sum(len(self.abc[index].simulation.names) for index in indices)
        # A simulator that mostly fails must not be mistaken for a small epsilon.
        succeeded = self._drawn_hit_rate(indices, [np.inf] * len(self.widths))
        return lowest_hit_rate(n_statistics) * max(succeeded, 1e-3)

    def _next_count(self) -> int:
        """Return the size of the next round."""
        if len(self.particles.points) < 2 * self.group.size + 3:
            return 2 * self.rounds[-1].n_drawn
        held = min(self._steady_size(), self.size)
        count = ((1.2 if self.arrived else GROWTH) * self.size - held) / self.efficiency
        if any(likelihood.width is None for likelihood in self.abc.values()):
            count = min(count, self.size / self._lowest_rate())
        # Ties among distances can hold epsilon up for long, so such rounds grow geometrically.
        count = max(count, self._drawn_since_cut / 2, self.size)
        # Half the budget stays, so that a last, better proposal can still be used.
        return int(min(count, max(self.affordable / 2, self.size)))

    def _typical_points(self, count: int) -> np.ndarray:
        log_weights = clip_largest(self.log_weights(), count)
        return self.particles.points[resample(log_weights, count, self.rng)]

    def _measure_noise(self, index: int, n_points: int) -> bool:
        """Update a synthetic likelihood's noise, and tell whether the budget allowed it."""
        likelihood = self.synthetic[index]
        if n_points * 6 * likelihood.n_sim > self.budget - self.spent:
            return False
        points = self._typical_points(n_points)
        self.noise[index] = log_likelihood_noise(self.group, likelihood, points, 6, self.rng)
        return True

    def _quieten(self) -> None:
        """Raise `n_sim` where noise, and not the posterior, has begun to set the weights."""
        for index, likelihood in self.synthetic.items():
            if not self._measure_noise(index, 6):
                continue
            excess = (
                self.noise[index] / self.widths[index] * len(self.synthetic) ** 0.5 / TARGET_NOISE
            )
            if excess < 1.2 or self.widths[index] == 1:
                continue
            n_sim = (
                likelihood.n_sim
                if likelihood.settled
                else simulations_for(likelihood, min(1.3 * excess, 2))
            )
            if n_sim > likelihood.n_sim:
                likelihood.n_sim = n_sim
                self.rounds.clear()  # their estimates belong to another target
            elif excess > 2:
                self.widths[index] = 1.0
                self.size = 1  # more rounds would only fit the noise

    def _drop_redundant_statistics(self) -> None:
        for likelihood in self.synthetic.values():
            points = self.group.broad.draw(200, self.rng)
            points = points[self.group.log_prior(points) > -np.inf][:20]
            if 0 < len(points) * likelihood.n_sim <= self.budget // 10:
                rows, key = self.group.complete(points), new_key(self.rng)
                likelihood.drop_redundant(
                    self.group.problem.statistics(likelihood, rows, key, likelihood.n_sim)
                )

    def _conclude(self) -> None:
        """Fix whatever is still automatic at the value that was reached."""
        if not hasattr(self, "particles") or len(self.particles.points) == 0:
            names = [likelihood.name for likelihood in self.likelihoods]
            cause = "failed, or gave statistics that are not finite"
            if self.synthetic and self.group.problem.n_failed < self.spent / 2:
                cause = (
                    "gave a singular covariance, or a constant statistic unlike the observed one"
                )
            raise RuntimeError(
                f"All {self.spent:,} simulations of {names} {cause}; the best distance is "
                "infinite. Check the simulator and the summary on prior predictive draws."
            )
        for index, likelihood in self.abc.items():
            likelihood.learns_scale = False
            if likelihood.width is None and np.isfinite(self.widths[index]):
                likelihood.width = float(self.widths[index])
            distances = likelihood.scores(self._first_outcomes[index])
            self.farthest[index] = (
                np.median(distances[np.isfinite(distances)])
                if np.isfinite(distances).any()
                else 0.0
            )
        for index, synthetic in self.synthetic.items():
            for _ in range(3):
                if not self._measure_noise(index, 24) or synthetic.settled:
                    break
                excess = self.noise[index] * len(self.synthetic) ** 0.5 / TARGET_NOISE
                previous, synthetic.n_sim = (
                    synthetic.n_sim,
                    simulations_for(synthetic, min(excess, 3)),
                )
                self.noise[index] *= (
                    (previous - synthetic.fewest + 1) / (synthetic.n_sim - synthetic.fewest + 1)
                ) ** 0.5
                if 0.5 < synthetic.n_sim / previous < 2:
                    break


def _first_true(holds: Callable[[int], bool], count: int) -> int:
    """Return the first index at which a condition holds, by bisection, or else the last."""
    return min(bisect_left(range(count), True, key=holds), count - 1)
