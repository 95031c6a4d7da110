"""Pseudo-marginal Metropolis moves that simulate a batch at a time, and stay exact.

The current state keeps its likelihood estimate and is never simulated again.
"""

from dataclasses import dataclass
from math import ceil

import numpy as np

from pymc_moments.model.likelihoods import ABCLikelihood
from pymc_moments.numerics.mixture import StudentMixture
from pymc_moments.numerics.proposals import leverage, rejection_threshold
from pymc_moments.population.groups import Group

# Simulations to run ahead of need: enough to hide the cost of a call, few enough to hold.
BATCH_SIMULATIONS = 16_384
BATCH_ELEMENTS = 2**22
# An iteration gives up after this many times the proposals that it should take at most.
PATIENCE = 5


@dataclass
class Candidates:
    """Points with their simulations.

    Attributes
    ----------
    log_likelihood : ndarray
        The summed estimates; NaN for a point that has not been simulated.
    outcomes : list of ndarray
        What each likelihood keeps of its simulations.
    """

    points: np.ndarray
    log_exact: np.ndarray
    log_likelihood: np.ndarray
    outcomes: list[np.ndarray]

    def __getitem__(self, rows: slice | np.ndarray) -> "Candidates":
        outcomes = [outcome[rows] for outcome in self.outcomes]
        return Candidates(
            self.points[rows], self.log_exact[rows], self.log_likelihood[rows], outcomes
        )


@dataclass
class Record:
    """What a kind of move has achieved."""

    proposals: int = 0
    accepted: int = 0
    squared_jumps: np.ndarray | float = 0.0

    def add(self, start: np.ndarray, path: np.ndarray) -> None:
        """Count the moves from the row `start` along the rows of `path`."""
        self.accepted += len(path)
        self.squared_jumps += (path[0] - start[0]) ** 2
        if len(path) > 1:
            self.squared_jumps += (np.diff(path, axis=0) ** 2).sum(axis=0)

    def jump_rate(self, variance: np.ndarray) -> float:
        """Return the slowest coordinate's mean squared jump for a proposal, in variances."""
        return float(np.min(self.squared_jumps / variance)) / max(self.proposals, 1)


class Walker:
    """The state of one group in one chain.

    Attributes
    ----------
    position, context : ndarray
        The step method's coordinates, shared by its groups, and the other steps' variables.
    state : Candidates
        The current point, as a batch of one.
    widths : list of float
        The epsilon or temperature of each likelihood.
    """

    def __init__(
        self,
        group: Group,
        position: np.ndarray,
        context: np.ndarray,
        widths: list[float],
        rng: np.random.Generator,
    ) -> None:
        self.group, self.position, self.context = group, position, context
        self.widths, self.rng = widths, rng
        points = position[group.coordinates][None]
        outcomes = [group.outcomes(likelihood, points, rng) for likelihood in group.likelihoods]
        self.state = Candidates(points, self.log_exact(points), np.zeros(1), outcomes)
        self.set_widths(widths)

    @property
    def alive(self) -> bool:
        """Whether the current state has a positive likelihood estimate."""
        return bool(self.state.log_likelihood[0] > -np.inf)

    def set_widths(self, widths: list[float]) -> None:
        """Change epsilon, and let the current state's estimate follow from its distances."""
        self.widths = widths
        triples = zip(self.group.likelihoods, self.state.outcomes, widths, strict=True)
        values = (lik.log_value(lik.scores(outcome), width) for lik, outcome, width in triples)
        self.state.log_likelihood = sum(values, np.zeros(1))

    def log_exact(self, points: np.ndarray) -> np.ndarray:
        """Return the exact terms, at the current values of all other variables."""
        return self.group.problem.log_density(self.group.embed(points, self.position), self.context)

    def simulate(self, points: np.ndarray, log_exact: np.ndarray, wanted: np.ndarray) -> Candidates:
        """Estimate the likelihood at the wanted points, stopping at each one's first miss."""
        values = np.where(wanted, 0.0, np.nan)
        outcomes = []
        triples = zip(self.group.likelihoods, self.widths, self.state.outcomes, strict=True)
        for likelihood, width, example in triples:
            alive = values > -np.inf
            rows = slice(None) if alive.all() else np.flatnonzero(alive)
            outcome = np.empty((len(points), *example.shape[1:]))
            if alive.any():
                outcome[rows] = found = self.group.outcomes(likelihood, points[rows], self.rng)
                values[rows] += likelihood.log_value(likelihood.scores(found), width)
            outcomes.append(outcome)
        return Candidates(points, log_exact, values, outcomes)

    def move_to(self, candidates: Candidates, index: int) -> None:
        """Accept one candidate."""
        self.state = candidates[index : index + 1]
        self.position[self.group.coordinates] = self.state.points[0]


class IndependenceMove:
    """Metropolis with proposals that ignore the current state, so that they can be run ahead.

    This is Tierney's (1994) rejection-sampling chain. Fresh pairs of a point and its simulations
    are drawn until one passes, which a pair of weight w does with probability min(1, w / c). The
    chain then moves with probability min(1, max(w', c) / max(w, c)). The unknown pass rate cancels,
    and most iterations move. With c near zero and a hard kernel, to pass is to hit.

    Where other variables change the exact terms, w holds a fixed likeness of the prior, and the
    second stage corrects for the difference.

    Attributes
    ----------
    adapting : bool
        Whether new proposals still move the threshold c.
    most : float
        The most proposals that an iteration should take on average.
    cost : float
        The proposals that it is expected to take.
    """

    def __init__(
        self, walker: Walker, proposal: StudentMixture, bulk: StudentMixture, cost: float
    ) -> None:
        self.walker, self.proposal, self._bulk = walker, proposal, bulk
        self.cost, self.most = cost, 2 * cost
        self.adapting = True
        self._log_threshold = -np.inf
        simulations = max(1, sum(likelihood.n_sim for likelihood in walker.group.likelihoods))
        held = walker.group.size + sum(outcome.size for outcome in walker.state.outcomes)
        self._batch = max(1, min(max(BATCH_SIMULATIONS // simulations, 64), BATCH_ELEMENTS // held))
        self._seen: list[np.ndarray] = []
        self._n_seen = self._n_used = 0
        self._known: tuple[Candidates | None, float] = (None, 0.0)
        self._turns: list[int] = []
        self._next = self._turn = self._size = 0

    def run(self, iterations: int, ahead: int, record: Record) -> None:
        """Run `iterations`, knowing that `ahead` in all are to come."""
        # Giving up counts as a rejection. It is exact, since it ignores the current state.
        deadline = record.proposals + PATIENCE * self.most * iterations
        while iterations and record.proposals < deadline:
            if self._next == len(self._turns):
                record.proposals += self._size - self._turn
                self._refill(min(ceil(max(ahead, iterations) * self.cost), self._batch))
                continue
            stop = min(self._next + iterations, len(self._turns))
            passed = self._scan(slice(self._next, stop), record)
            record.proposals += self._turns[stop - 1] + 1 - self._turn
            self._next, self._turn = stop, self._turns[stop - 1] + 1
            iterations, ahead = iterations - passed, ahead - passed

    def limit(self, most: float, adapting: bool) -> None:
        """Choose the threshold from all proposals so far, and drop those that wait."""
        self.most, self.adapting = most, adapting
        self._choose_threshold()
        self._turns = []
        self._next = self._turn = self._size = 0

    def _choose_threshold(self) -> None:
        if self._seen:
            log_weights, leverages = np.concatenate(self._seen, axis=1)
            self._log_threshold, cost = rejection_threshold(
                log_weights, leverages, self._n_seen, self.most
            )
            self.cost, self._n_used = min(cost, PATIENCE * self.most), self._n_seen

    def _learn(self, points: np.ndarray, log_weights: np.ndarray, size: int) -> None:
        self._n_seen += size
        # Weights far below the threshold change nothing, and soft kernels give many.
        useful = log_weights > self._log_threshold - 12
        if useful.any():
            self._seen.append(np.array([log_weights[useful], leverage(points[useful], self._bulk)]))
        if self._n_seen > 1.2 * self._n_used:
            self._choose_threshold()

    def _log_ratio(self, points: np.ndarray, log_exact: np.ndarray) -> np.ndarray:
        """Return the part of log w that needs no simulation."""
        group = self.walker.group
        log_prior = group.broad.log_density(points) if group.conditional else log_exact
        return log_prior - self.proposal.log_density(points)

    def _refill(self, size: int) -> None:
        walker = self.walker
        points = self.proposal.draw(size, walker.rng)
        log_exact = walker.log_exact(points)
        candidates = walker.simulate(points, log_exact, log_exact > -np.inf)
        useful = candidates.log_likelihood > -np.inf
        if walker.group.conditional:  # the support may have grown by the time their turn comes
            useful |= np.isnan(candidates.log_likelihood)
        turns = np.flatnonzero(useful)
        log_ratio = self._log_ratio(points[turns], log_exact[turns])
        log_weights = log_ratio + candidates.log_likelihood[turns]
        if self.adapting:
            self._learn(points[turns], log_weights, size)
        # Passing with probability min(1, w / c) is the same as log w + Exponential > log c.
        bar = self._log_threshold - walker.rng.standard_exponential(len(turns))
        kept = (log_weights > bar) | np.isnan(log_weights)
        self._waiting = candidates[turns[kept]]
        self._ratio, self._bar = log_ratio[kept], bar[kept]
        self._luck = walker.rng.standard_exponential(kept.sum())
        self._turns, self._size = turns[kept].tolist(), size
        self._next = self._turn = 0

    def _scan(self, rows: slice, record: Record) -> int:
        """Give waiting proposals their turn, and return how many of them passed."""
        walker, state = self.walker, self.walker.state
        candidates = self._waiting[rows]
        if self._known[0] is not state:
            self._known = (state, self._log_ratio(state.points, state.log_exact)[0])
        current = (
            max(self._known[1] + state.log_likelihood[0], self._log_threshold)
            if walker.alive
            else -np.inf
        )
        if walker.group.conditional:
            self._update_for_context(candidates)
        log_weights = self._ratio[rows] + candidates.log_likelihood
        passed = np.flatnonzero((log_weights > self._bar[rows]) & (candidates.log_exact > -np.inf))
        log_weights = np.maximum(log_weights, self._log_threshold)
        if walker.group.conditional:
            likeness = walker.group.broad.log_density(np.vstack([state.points, candidates.points]))
            current += state.log_exact[0] - likeness[0]
            log_weights += candidates.log_exact - likeness[1:]
        path, luck = [], self._luck[rows]
        for index in passed.tolist():
            if log_weights[index] + luck[index] > current:
                current = log_weights[index]
                path.append(index)
        if path:
            record.add(state.points, candidates.points[path])
            walker.move_to(candidates, path[-1])
            self._known = (walker.state, self._ratio[rows][path[-1]])
        return len(passed)

    def _update_for_context(self, candidates: Candidates) -> None:
        walker = self.walker
        candidates.log_exact = walker.log_exact(candidates.points)
        late = np.isnan(candidates.log_likelihood) & (candidates.log_exact > -np.inf)
        if late.any():
            found = walker.simulate(candidates.points, candidates.log_exact, late)
            candidates.log_likelihood[late] = found.log_likelihood[late]
            for outcome, new in zip(candidates.outcomes, found.outcomes, strict=True):
                outcome[late] = new[late]


class RandomWalkMove:
    """Metropolis with local proposals, for posteriors that no mixture fits well.

    Several proposals from the current point are simulated at once. Each rejected one counts as an
    iteration, and those after the first accepted one are thrown away uncounted.

    Attributes
    ----------
    scale : float
        The usual step, in units of `factor`. Each step's own is scattered around it.
    batch : int
        Proposals to simulate at once.
    """

    def __init__(self, walker: Walker, bulk: StudentMixture, batch: int) -> None:
        self.walker, self.batch = walker, batch
        self.scale = 1.7 / np.sqrt(walker.group.size)
        self.set_shape(bulk)
        self._bounded = all(isinstance(lik, ABCLikelihood) for lik in walker.group.likelihoods)
        self._evidence = np.zeros(3)

    def set_shape(self, bulk: StudentMixture) -> None:
        """Shape the steps like a typical component of the mixture."""
        rows = np.concatenate(
            bulk.factors.transpose(0, 2, 1) * np.sqrt(bulk.weights)[:, None, None]
        )
        self.factor = np.linalg.qr(rows, mode="r")

    def run(self, iterations: int, record: Record) -> None:
        """Run `iterations`."""
        walker, rng = self.walker, self.walker.rng
        record.proposals += iterations
        while iterations:
            size, state = min(iterations, self.batch), walker.state
            log_stretch = 0.7 * rng.standard_normal(size)
            normal = rng.standard_normal((size, walker.group.size))
            steps = (self.scale * np.exp(log_stretch))[:, None] * normal
            points = state.points + steps @ self.factor
            log_exact = walker.log_exact(points)
            hurdle = state.log_exact + state.log_likelihood - rng.standard_exponential(size)
            # A kernel is at most 1, so some proposals are lost before they are simulated.
            hopeful = log_exact > (hurdle if self._bounded else -np.inf)
            candidates = walker.simulate(points, log_exact, hopeful)
            winners = np.flatnonzero(log_exact + candidates.log_likelihood > hurdle)
            if len(winners) == 0:
                iterations -= size
                continue
            first = int(winners[0])
            iterations -= first + 1
            record.add(state.points, points[first : first + 1])
            distance = steps[first] @ steps[first]
            self._evidence += (1, distance, distance * log_stretch[first])
            walker.move_to(candidates, first)

    def adapt(self, record: Record) -> None:
        """Move the scale toward the steps that went farthest, and size the batch to one move."""
        moves, distance, weighted_stretch = self._evidence
        if moves:
            self.scale *= np.exp(moves / (moves + 5) * weighted_stretch / distance)
        elif record.proposals >= 10 * self.batch:
            self.scale /= 3
        self._evidence[:] = 0
        if record.proposals:
            self.batch = int(np.clip(0.7 * record.proposals / (record.accepted + 1), 1, 4096))
