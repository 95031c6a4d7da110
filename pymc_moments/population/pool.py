"""Weighted particles, and how those of several rounds of simulation are pooled."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pymc_moments.numerics.mixture import StudentMixture
from pymc_moments.population.narrowing import Scored


@dataclass(frozen=True)
class Particles:
    """Particles with all that their weights need, bar the likelihoods' widths.

    Attributes
    ----------
    log_prior : ndarray
        The exact terms.
    log_supply : ndarray
        The log of how densely such points were drawn: the number of draws times their density.
    outcomes, scores : list of ndarray
        One entry for each likelihood.
    """

    points: np.ndarray
    log_prior: np.ndarray
    log_supply: np.ndarray
    outcomes: list[np.ndarray]
    scores: list[np.ndarray]

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: np.ndarray) -> "Particles":
        return Particles(
            self.points[rows],
            self.log_prior[rows],
            self.log_supply[rows],
            [outcome[rows] for outcome in self.outcomes],
            [score[rows] for score in self.scores],
        )

    def log_likelihood(self, likelihoods: Sequence[Scored], widths: Sequence[float]) -> np.ndarray:
        """Sum the likelihoods' estimates at the given widths."""
        triples = zip(likelihoods, self.scores, widths, strict=True)
        values = (likelihood.log_value(score, width) for likelihood, score, width in triples)
        return sum(values, np.zeros(len(self)))

    def log_weights(self, likelihoods: Sequence[Scored], widths: Sequence[float]) -> np.ndarray:
        """Return the importance weights, whose sum estimates the evidence."""
        return self.log_prior - self.log_supply + self.log_likelihood(likelihoods, widths)


def concatenate(parts: Sequence[Particles]) -> Particles:
    """Join sets of particles."""
    return Particles(
        np.concatenate([part.points for part in parts]),
        np.concatenate([part.log_prior for part in parts]),
        np.concatenate([part.log_supply for part in parts]),
        [np.concatenate(arrays) for arrays in zip(*(p.outcomes for p in parts), strict=True)],
        [np.concatenate(arrays) for arrays in zip(*(p.scores for p in parts), strict=True)],
    )


@dataclass
class Round:
    """The particles of one proposal that are still of use, out of `n_drawn`."""

    proposal: StudentMixture
    n_drawn: int
    particles: Particles


def gather(rounds: Sequence[Round], selections: Sequence[np.ndarray]) -> Particles:
    """Pool the selected rows of each round.

    Dividing by the supply of all rounds together, whichever a particle came from, gives steadier
    weights than dividing by that of its own round.
    """
    pooled = concatenate([r.particles[rows] for r, rows in zip(rounds, selections, strict=True)])
    supplies = [np.log(r.n_drawn) + r.proposal.log_density(pooled.points) for r in rounds]
    pooled.log_supply[:] = np.logaddexp.reduce(supplies, axis=0)
    return pooled
