"""Moves whose proposals ignore the current state, so that they can be simulated in advance.

A proposal is a point with its simulations. Its weight w is the exact terms times the likelihood
estimate, over the proposal's density. Proposals are used once, in order.
"""

from math import ceil

import numpy as np

from pymc_moments.numerics.mixture import StudentMixture
from pymc_moments.numerics.proposals import Threshold, leverage, weight_threshold
from pymc_moments.steps.walker import Candidates, Record, Walker

# Simulations to run ahead of need: enough to hide the cost of a call, few enough to hold.
BATCH_SIMULATIONS = 32_768
BATCH_ELEMENTS = 2**22
# An iteration gives up after this many times the proposals that it should take at most.
PATIENCE = 5


class IndependenceMove:
    """Tierney's (1994) rejection-sampling chain.

    Proposals are drawn until one passes, which each does with probability min(1, w / c). The chain
    then moves with probability min(1, max(w', c) / max(w, c)). The unknown pass rate cancels, and
    most iterations move. With c near zero and a hard kernel, to pass is to hit.

    Where other variables change the exact terms, w holds a fixed likeness of the prior, and the
    second stage corrects for the difference.

    Attributes
    ----------
    adapting : bool
        Whether new proposals still move the threshold c.
    most : float
        The most proposals that an iteration should take on average.
    threshold : Threshold
        c, and the proposals that an iteration is expected to take.
    """

    def __init__(
        self, walker: Walker, proposal: StudentMixture, bulk: StudentMixture, cost: float
    ) -> None:
        self.walker, self.proposal, self.bulk = walker, proposal, bulk
        self.threshold, self.most = Threshold(-np.inf, cost, cost), 2 * cost
        self.adapting = True
        simulations = max(1, sum(likelihood.n_sim for likelihood in walker.group.likelihoods))
        held = walker.group.size + sum(outcome.size for outcome in walker.state.outcomes)
        self._batch = max(1, min(max(BATCH_SIMULATIONS // simulations, 64), BATCH_ELEMENTS // held))
        self._seen: list[np.ndarray] = []
        self._n_seen = self._n_used = 0
        self._known: tuple[Candidates | None, float] = (None, 0.0)
        self._turns: list[int] = []
        self._next = self._turn = self._size = 0

    @property
    def cost(self) -> float:
        """The proposals that it takes for one to pass."""
        return min(self.threshold.pass_cost, PATIENCE * self.most)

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
            self.threshold = weight_threshold(log_weights, leverages, self._n_seen, self.most)
            self._n_used = self._n_seen

    def _learn(self, points: np.ndarray, log_weights: np.ndarray, size: int) -> None:
        self._n_seen += size
        # Weights far below the threshold change nothing, and soft kernels give many.
        useful = log_weights > self.threshold.log_value - 12
        if useful.any():
            self._seen.append(np.array([log_weights[useful], leverage(points[useful], self.bulk)]))
        if self._n_seen > 1.2 * self._n_used:
            self._choose_threshold()

    def _log_ratio(self, points: np.ndarray, log_exact: np.ndarray) -> np.ndarray:
        """Return the part of log w that needs no simulation."""
        group = self.walker.group
        log_prior = group.broad.log_density(points) if group.conditional else log_exact
        return log_prior - self.proposal.log_density(points)

    def _simulated(self, size: int) -> Candidates:
        walker = self.walker
        points = self.proposal.draw(size, walker.rng)
        log_exact = walker.log_exact(points)
        return walker.simulate(points, log_exact, log_exact > -np.inf)

    def _propose(self, size: int) -> tuple[Candidates, np.ndarray, np.ndarray]:
        """Return new proposals, the rows of those that did not miss, and those rows' log ratios."""
        candidates = self._simulated(size)
        useful = candidates.log_likelihood > -np.inf
        if self.walker.group.conditional:  # the support may have grown by the time their turn comes
            useful |= np.isnan(candidates.log_likelihood)
        turns = np.flatnonzero(useful)
        log_ratio = self._log_ratio(candidates.points[turns], candidates.log_exact[turns])
        return candidates, turns, log_ratio

    def _queue(self, candidates: Candidates, turns: np.ndarray, size: int) -> None:
        self._waiting, self._turns, self._size = candidates[turns], turns.tolist(), size
        self._next = self._turn = 0

    def _refill(self, size: int) -> None:
        walker = self.walker
        candidates, turns, log_ratio = self._propose(size)
        log_weights = log_ratio + candidates.log_likelihood[turns]
        if self.adapting:
            self._learn(candidates.points[turns], log_weights, size)
        # Passing with probability min(1, w / c) is the same as log w + Exponential > log c.
        bar = self.threshold.log_value - walker.rng.standard_exponential(len(turns))
        kept = (log_weights > bar) | np.isnan(log_weights)
        self._ratio, self._bar = log_ratio[kept], bar[kept]
        self._luck = walker.rng.standard_exponential(kept.sum())
        self._queue(candidates, turns[kept], size)

    def _scan(self, rows: slice, record: Record) -> int:
        """Give waiting proposals their turn, and return how many of them passed."""
        walker, state = self.walker, self.walker.state
        candidates = self._waiting[rows]
        if self._known[0] is not state:
            self._known = (state, self._log_ratio(state.points, state.log_exact)[0])
        current = (
            max(self._known[1] + state.log_likelihood[0], self.threshold.log_value)
            if walker.alive
            else -np.inf
        )
        if walker.group.conditional:
            self._update_for_context(candidates)
        log_weights = self._ratio[rows] + candidates.log_likelihood
        passed = np.flatnonzero((log_weights > self._bar[rows]) & (candidates.log_exact > -np.inf))
        log_weights = np.maximum(log_weights, self.threshold.log_value)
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
            pairs = zip(
                candidates.outcomes + candidates.scores, found.outcomes + found.scores, strict=True
            )
            for array, new in pairs:
                array[late] = new[late]


class AnnealingMove(IndependenceMove):
    """The move at one of several falling widths, whose proposals are all simulated together.

    Attributes
    ----------
    stock : Candidates or None
        Proposals that no width has used yet, for the next move to take over.
    """

    def __init__(
        self,
        walker: Walker,
        proposal: StudentMixture,
        bulk: StudentMixture,
        cost: float,
        stock: Candidates | None,
        widths_left: int,
    ) -> None:
        super().__init__(walker, proposal, bulk, cost)
        self.stock = stock
        self._sure_need = min(ceil(cost) * (widths_left - 1), self._batch)

    def _simulated(self, size: int) -> Candidates:
        if self.stock is None or len(self.stock.points) < size:
            self.stock = super()._simulated(size + self._sure_need)
        taken, self.stock = self.stock[:size], self.stock[size:]
        # What missed at a wider width misses now too.
        alive = np.flatnonzero(taken.log_likelihood > -np.inf)
        taken.log_likelihood[alive] = self.walker.log_likelihood(taken[alive])
        return taken


class ImportanceMove(IndependenceMove):
    """The importance Markov chain (Andral, Douc, Marival and Robert, 2024), for use after tuning.

    The chain stands at each fresh proposal for w / c draws, rounded at random. Metropolis stands
    for a geometric time, and so needs up to twice the simulations for the same precision. The
    draws that are left are part of the state, so no other move may change w.
    """

    def __init__(self, tuned: IndependenceMove) -> None:
        super().__init__(tuned.walker, tuned.proposal, tuned.bulk, tuned.cost)
        self.threshold, self.most = tuned.threshold, tuned.most
        state = self.walker.state
        log_weights = self._log_ratio(state.points, state.log_exact) + state.log_likelihood
        # Under the target, the chain is at a uniform point of its stand.
        self._left = int(self.walker.rng.random() * self._stands(log_weights)[0])
        self._repeats: list[int] = []

    def run(self, iterations: int, ahead: int, record: Record) -> None:
        """Run one draw, knowing that `ahead` in all are to come."""
        if self._left:
            self._left -= 1
            return
        deadline = record.proposals + 1000 * self.most
        while self._next == len(self._turns):
            record.proposals += self._size - self._turn
            if record.proposals > deadline:
                raise RuntimeError("The simulator no longer gives hits. Did its behaviour change?")
            self._refill(min(ceil(ahead * self.threshold.draw_cost) + 1, self._batch))
        row, turn = self._next, self._turns[self._next] + 1
        record.proposals += turn - self._turn
        record.accepted += 1
        self._left, self._next, self._turn = self._repeats[row] - 1, row + 1, turn
        self.walker.move_to(self._waiting, row)

    def _stands(self, log_weights: np.ndarray) -> np.ndarray:
        return np.exp(np.minimum(log_weights - self.threshold.log_value, 40))

    def _refill(self, size: int) -> None:
        candidates, turns, log_ratio = self._propose(size)
        stands = self._stands(log_ratio + candidates.log_likelihood[turns])
        repeats = (stands + self.walker.rng.random(len(turns))).astype(np.int64)
        self._repeats = repeats[repeats > 0].tolist()
        self._queue(candidates, turns[repeats > 0], size)
