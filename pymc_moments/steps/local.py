"""Random-walk Metropolis that simulates a batch at a time, and stays exact."""

import numpy as np

from pymc_moments.model.likelihoods import ABCLikelihood
from pymc_moments.numerics.mixture import StudentMixture
from pymc_moments.steps.walker import Record, Walker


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

    def run(self, iterations: int, record: Record, most_moves: float = np.inf) -> None:
        """Run `iterations`. Stopping at `most_moves` is not exact, and so is for annealing only."""
        walker, rng = self.walker, self.walker.rng
        record.proposals += iterations
        last = record.accepted + most_moves
        while iterations and record.accepted < last:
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
