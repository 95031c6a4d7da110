"""One group's sampler within a chain: annealing, adaptation, and how much work a draw gets."""

from collections.abc import Sequence
from math import ceil

import numpy as np

from pymc_moments.model.likelihoods import ABCLikelihood
from pymc_moments.numerics.mixture import StudentMixture, blend
from pymc_moments.numerics.proposals import fit_bulk
from pymc_moments.population.pilot import Pilot
from pymc_moments.steps.independence import AnnealingMove, ImportanceMove, IndependenceMove
from pymc_moments.steps.local import RandomWalkMove
from pymc_moments.steps.walker import Candidates, Record, Walker

# The share of tuning that anneals, and the shares of the rest after which the moves are adapted.
ANNEALING = 0.2
WINDOW_ENDS = (0.2, 0.45, 1.0)
# Summed squared jumps of a draw's local moves, in posterior variances. This leaves an
# autocorrelation near 0.2.
JUMPS_PER_DRAW = 3.5
UPDATES_TO_FIND_A_HIT = 50
# Where an independent draw takes fewer simulations than this, local moves would run a few at a
# time and leave workers idle. They are then tried only if the independent ones fall short.
CHEAP_DRAW = 16


class GroupSampler:
    """Updates one group of parameters, tuning itself over the first `n_tuning` updates.

    Attributes
    ----------
    n_independent, n_local : int
        Iterations of each move in one update. They are fixed once tuning ends.
    """

    def __init__(
        self,
        pilot: Pilot,
        position: np.ndarray,
        context: np.ndarray,
        n_tuning: int,
        n_draws: int,
        schedule: Sequence[float] | None,
        rng: np.random.Generator,
    ) -> None:
        self.pilot, self.group, self.rng = pilot, pilot.group, rng
        self._final = [float(likelihood.width or 0.0) for likelihood in self.group.likelihoods]
        self._n_annealing = max(round(ANNEALING * n_tuning), len(schedule or ()))
        rest = n_tuning - round(ANNEALING * n_tuning)
        self._window_ends = [self._n_annealing + round(share * rest) for share in WINDOW_ENDS]
        self._last = self._window_ends[-1] + n_draws
        self._count = 0

        self.walker = Walker(self.group, position, context, self._final, rng)
        columns = [self._annealing_path(index, schedule) for index in range(len(self._final))]
        self._path = np.reshape(columns, (len(columns), self._n_annealing)).T.tolist()
        self.walker.set_widths(self._path[0])
        self._bulk = pilot.bulk
        self._effort = 1 / pilot.efficiency
        self._most = max(50 * self._effort, 20 * self.group.size + 60)
        self._propose_from(pilot.ladder)
        self._local = RandomWalkMove(self.walker, pilot.bulk, min(ceil(self._effort), 4096))
        simulations = self._effort * sum(likelihood.n_sim for likelihood in self.group.likelihoods)
        cheap = simulations < CHEAP_DRAW and not self.group.conditional
        self.n_independent, self.n_local = 1, 0 if cheap else ceil(self._effort / 3)
        self._local_was_tried = False
        self._stock: Candidates | None = None
        self._far, self._near = Record(), Record()
        self._visited: list[np.ndarray] = []

    @property
    def tuning(self) -> bool:
        """Whether updates still adapt."""
        return self._count < self._window_ends[-1]

    def update(self) -> tuple[int, int]:
        """Run one draw's worth of moves. Return how many were accepted, of how many proposals."""
        walker, far, near = self.walker, self._far, self._near
        accepted, proposals = far.accepted + near.accepted, far.proposals + near.proposals
        if self.group.conditional:
            walker.state.log_exact = walker.log_exact(walker.state.points)
        if not self.tuning:
            self._move(max(self._last - self._count, 1))
        elif self._count < self._n_annealing:
            self._anneal()
        else:
            end = next(end for end in self._window_ends if end > self._count)
            self._move(end - self._count)
            self._visited.append(walker.state.points[0])
            if self._count + 1 == end:
                self._adapt(last=end == self._window_ends[-1])
        self._count += 1
        return far.accepted + near.accepted - accepted, far.proposals + near.proposals - proposals

    def _move(self, updates_ahead: int) -> None:
        self._independent.run(self.n_independent, self.n_independent * updates_ahead, self._far)
        if self.n_local:
            self._local.run(self.n_local, self._near)

    def _propose_from(self, proposal: StudentMixture) -> None:
        self._independent = IndependenceMove(self.walker, proposal, self._bulk, self._effort)

    def _annealing_path(self, index: int, schedule: Sequence[float] | None) -> np.ndarray:
        """Return one likelihood's width for each annealing update."""
        likelihood, final, count = (
            self.group.likelihoods[index],
            self._final[index],
            self._n_annealing,
        )
        if not isinstance(likelihood, ABCLikelihood):
            return np.full(count, final)
        if schedule is not None:
            return np.maximum(np.array(schedule)[np.arange(count) * len(schedule) // count], final)
        # Start wide enough for the whole prior, and for the chain's own starting point.
        own = self.walker.state.scores[index].min()
        top = max(self.pilot.starting_widths[index], own if np.isfinite(own) else 0.0)
        return np.geomspace(top, final or top / 100, count) if top else np.zeros(count)

    def _anneal(self) -> None:
        """Lower epsilon one step, unless no state turns up that satisfies the new value."""
        walker, previous, was_alive = self.walker, self.walker.widths, self.walker.alive
        if self._count + 1 < self._n_annealing:
            walker.set_widths(self._path[self._count])
            left = self._n_annealing - 1 - self._count
            self._independent = move = AnnealingMove(
                walker, self.pilot.ladder, self._bulk, self._effort, self._stock, left
            )
            move.run(1, 1, self._far)
            # At a wide epsilon most steps are taken, and each throws the rest of its batch away.
            self._local.run(self.n_local, self._near, most_moves=1)
            self._stock = move.stock
            if was_alive and not walker.alive:
                walker.set_widths(previous)
            return
        walker.set_widths(self._final)
        self._stock = None
        self._propose_from(self.pilot.defended(self._bulk))
        for _ in range(UPDATES_TO_FIND_A_HIT):
            self._move(1)
            if walker.alive:
                self._far, self._near = Record(), Record()
                return
            self.n_local = ceil(self._effort / 3)
        raise RuntimeError(
            f"A chain found no simulation with a positive likelihood in {self._far.proposals:,} "
            f"proposals at the end of annealing. To go on, {self.pilot.advice}."
        )

    def _adapt(self, last: bool) -> None:
        """Share out the work of a draw by what each move has just achieved."""
        visited, far, near = np.array(self._visited), self._far, self._near
        self._far, self._near = Record(), Record()
        self._local.adapt(near)
        self._local_was_tried |= near.proposals > 0
        cost = self._independent.cost
        if not last:
            self._refit(visited)
        variance = np.maximum(visited.var(axis=0), self._bulk.variance / 2.5)
        far_rate, near_rate = far.jump_rate(variance), near.jump_rate(variance)
        most = self._most if last else min(3 * cost, self._most)
        # Local moves batch poorly, and a rejection-sampling chain makes better use of its jumps.
        if near_rate > 2 * far_rate and near.accepted >= 10:
            # Beyond this many moves, what holds the chain back is other steps' variables.
            moves = (4 * self.group.size + 6) * near.proposals / near.accepted
            self.n_local = ceil(min(JUMPS_PER_DRAW / near_rate, moves, self._most / 2))
            self.n_independent, most = 1, max(self.n_local / 4, 1)
        else:
            promising = near_rate > far_rate / 2 or far.accepted < 5
            # At the pilot's efficiency, independent proposals would jump four times this far. A few
            # jumps can fall short of it by chance, so two standard errors are allowed.
            shortfall = far_rate * self._effort * (1 + 3 / np.sqrt(far.accepted + 1)) < 0.5
            promising |= shortfall and not self._local_was_tried
            self.n_local = ceil(self._effort) if promising and not last else 0
            acceptance = min(1.0, (far.accepted + 1) * cost / max(far.proposals, 1))
            # Other variables can reject what has passed, which only more iterations make up for.
            if self.group.conditional:
                self.n_independent = int(np.clip(1.5 / acceptance, 1, max(self._most / cost, 1)))
        self._independent.limit(most, adapting=not last)
        alone = not (self.n_local or self.group.conditional or self.group.problem.shared)
        if last and alone and self._independent.threshold.log_value > -np.inf:
            self._independent = ImportanceMove(self._independent)

    def _refit(self, visited: np.ndarray) -> None:
        """Fit the proposal to the chain itself, if that clearly does better on later draws."""
        early, late = np.array_split(visited, 2)
        distinct = len(np.unique(early, axis=0))
        if distinct < 2 * self.group.size + 5 or (early.std(axis=0) == 0).any():
            return
        _, trial = self._fitted_to(early)
        gains = trial.log_density(late) - self._independent.proposal.log_density(late)
        if gains.mean() > 0.5 + 2 * gains.std() / np.sqrt(distinct):
            self._bulk, proposal = self._fitted_to(visited)
            self._propose_from(proposal)
            self._local.set_shape(self._bulk)

    def _fitted_to(self, points: np.ndarray) -> tuple[StudentMixture, StudentMixture]:
        points, counts = np.unique(points, axis=0, return_counts=True)
        bulk = fit_bulk(points, np.log(counts), self.rng).widened(1.3)
        # The pilot's fit stays in, in case the chain has not seen every mode.
        return bulk, self.pilot.defended(blend([bulk, self.pilot.bulk], [0.8, 0.2]))
