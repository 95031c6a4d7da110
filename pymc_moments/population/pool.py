"""Particles from several rounds of simulation, weighted as one sample."""

from dataclasses import dataclass, field

import numpy as np

from pymc_moments.numerics.mixture import StudentMixture


@dataclass
class Round:
    """The particles of one proposal that are still of use.

    Attributes
    ----------
    n_drawn : int
        How many were drawn, those outside the support and those pruned included.
    outcomes, scores : list of ndarray
        One entry for each likelihood.
    """

    proposal: StudentMixture
    n_drawn: int
    points: np.ndarray
    log_prior: np.ndarray
    outcomes: list[np.ndarray]
    scores: list[np.ndarray] = field(default_factory=list)

    def keep(self, rows: np.ndarray) -> None:
        """Discard all other particles."""
        self.points, self.log_prior = self.points[rows], self.log_prior[rows]
        self.outcomes = [outcome[rows] for outcome in self.outcomes]
        self.scores = [score[rows] for score in self.scores]


@dataclass(frozen=True)
class Particles:
    """Particles with all that their weights need, bar the likelihoods' widths.

    Attributes
    ----------
    log_supply : ndarray
        The log of Σ n q(point) over the rounds. Dividing by it, whichever round a particle came
        from, gives steadier weights than dividing by that round's own proposal.
    """

    points: np.ndarray
    log_prior: np.ndarray
    log_supply: np.ndarray
    outcomes: list[np.ndarray]
    scores: list[np.ndarray]


def gather(rounds: list[Round], selections: list[np.ndarray]) -> Particles:
    """Pool the selected rows of each round."""

    def joined(arrays: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([a[rows] for a, rows in zip(arrays, selections, strict=True)])

    points = joined([r.points for r in rounds])
    supplies = [np.log(r.n_drawn) + r.proposal.log_density(points) for r in rounds]
    likelihoods = range(len(rounds[0].outcomes))
    return Particles(
        points,
        joined([r.log_prior for r in rounds]),
        np.logaddexp.reduce(supplies, axis=0),
        [joined([r.outcomes[index] for r in rounds]) for index in likelihoods],
        [joined([r.scores[index] for r in rounds]) for index in likelihoods],
    )
