"""The state of a pseudo-marginal chain, which keeps its likelihood estimate until it moves."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_moments.population.groups import Group


@dataclass(slots=True)
class Candidates:
    """Points with their simulations.

    Attributes
    ----------
    log_likelihood : ndarray
        The summed estimates; NaN for a point that has not been simulated.
    outcomes, scores : list of ndarray
        What each likelihood keeps of its simulations, and their distances.
    """

    points: np.ndarray
    log_exact: np.ndarray
    log_likelihood: np.ndarray
    outcomes: list[np.ndarray]
    scores: list[np.ndarray]

    def __getitem__(self, rows: slice | np.ndarray) -> "Candidates":
        return Candidates(
            self.points[rows],
            self.log_exact[rows],
            self.log_likelihood[rows],
            [outcome[rows] for outcome in self.outcomes],
            [score[rows] for score in self.scores],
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
        scores = [lik.scores(found) for lik, found in zip(group.likelihoods, outcomes, strict=True)]
        self.state = Candidates(points, self.log_exact(points), np.zeros(1), outcomes, scores)
        self.set_widths(widths)

    @property
    def alive(self) -> bool:
        """Whether the current state has a positive likelihood estimate."""
        return bool(self.state.log_likelihood[0] > -np.inf)

    def set_widths(self, widths: list[float]) -> None:
        """Change epsilon, and let the current state's estimate follow from its distances."""
        self.widths = widths
        self.state.log_likelihood = self.log_likelihood(self.state)

    def log_likelihood(self, candidates: Candidates) -> np.ndarray:
        """Return the estimates that simulated candidates have at the present widths."""
        triples = zip(self.group.likelihoods, candidates.scores, self.widths, strict=True)
        values = (lik.log_value(score, width) for lik, score, width in triples)
        return sum(values, np.zeros(len(candidates.points)))

    def log_exact(self, points: np.ndarray) -> np.ndarray:
        """Return the exact terms, at the current values of all other variables."""
        return self.group.log_exact(points, self.position, self.context)

    def simulate(self, points: np.ndarray, log_exact: np.ndarray, wanted: np.ndarray) -> Candidates:
        """Estimate the likelihood at the wanted points, stopping at each one's first miss."""
        values = np.where(wanted, 0.0, np.nan)
        outcomes, scores = [], []
        for index, likelihood in enumerate(self.group.likelihoods):
            alive = values > -np.inf
            rows = slice(None) if alive.all() else np.flatnonzero(alive)
            outcome, score = self.state.outcomes[index][:0], self.state.scores[index][:0]
            if alive.any():
                outcome = self.group.outcomes(likelihood, points[rows], self.rng)
                score = likelihood.scores(outcome)
                values[rows] += likelihood.log_value(score, self.widths[index])
            outcomes.append(_spread(outcome, rows, len(points)))
            scores.append(_spread(score, rows, len(points)))
        return Candidates(points, log_exact, values, outcomes, scores)

    def follow(self) -> None:
        """Take in a change of `position` that left the simulators' parameters alone."""
        points = self.position[self.group.coordinates][None]
        self.state = replace(self.state, points=points, log_exact=self.log_exact(points))

    def move_to(self, candidates: Candidates, index: int) -> None:
        """Accept one candidate."""
        self.state = candidates[index : index + 1]
        self.position[self.group.coordinates] = self.state.points[0]


def _spread(values: np.ndarray, rows: slice | np.ndarray, length: int) -> np.ndarray:
    """Put values at their rows of a longer array, whose other rows are never read."""
    if len(values) == length:
        return values
    spread = np.empty((length, *values.shape[1:]))
    spread[rows] = values
    return spread
