"""Weighted particles, and how those of several rounds of simulation are pooled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pymc_moments.common import check_fits
from pymc_moments.numerics.mixture import StudentMixture
from pymc_moments.numerics.weights import effective_size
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

    def hits(self, likelihoods: Sequence[Scored]) -> Callable[[list[float]], float]:
        """Return the effective number of hits as a function of the widths, whatever the prior."""
        return lambda widths: effective_size(self.log_likelihood(likelihoods, widths))


def concatenate(parts: Sequence[Particles]) -> Particles:
    """Join sets of particles."""
    return Particles(
        np.concatenate([part.points for part in parts]),
        np.concatenate([part.log_prior for part in parts]),
        np.concatenate([part.log_supply for part in parts]),
        [np.concatenate(arrays) for arrays in zip(*(p.outcomes for p in parts), strict=True)],
        [np.concatenate(arrays) for arrays in zip(*(p.scores for p in parts), strict=True)],
    )


@dataclass(eq=False)
class Round:
    """The particles of one proposal that are still of use, out of `n_drawn`."""

    proposal: StudentMixture
    n_drawn: int
    particles: Particles
    # Each round's proposal density at these particles; NaN where it was not yet needed.
    _densities: dict["Round", np.ndarray] = field(default_factory=dict)

    def keep(self, rows: np.ndarray) -> None:
        """Discard all other particles."""
        self.particles = self.particles[rows]
        self._densities = {other: values[rows] for other, values in self._densities.items()}

    def supplied_by(self, rounds: Sequence["Round"], rows: np.ndarray) -> Particles:
        """Return some particles, with the supply of all the rounds together."""
        self._densities = {r: self._densities[r] for r in rounds if r in self._densities}
        chosen, supplies = self.particles[rows], []
        for other in rounds:
            if other not in self._densities:
                self._densities[other] = np.full(len(self.particles), np.nan)
            known = self._densities[other]
            if len(new := rows[np.isnan(known[rows])]):
                known[new] = other.proposal.log_density(self.particles.points[new])
            supplies.append(np.log(other.n_drawn) + known[rows])
        return replace(chosen, log_supply=np.logaddexp.reduce(supplies, axis=0))


def gather(rounds: Sequence[Round], selections: Sequence[np.ndarray]) -> Particles:
    """Pool the selected rows of each round.

    Dividing by the supply of all rounds together, whichever a particle came from, gives steadier
    weights than dividing by that of its own round.
    """
    pairs = zip(rounds, selections, strict=True)
    return concatenate([round_.supplied_by(rounds, rows) for round_, rows in pairs])


def check_particles_fit(count: float, held: int) -> None:
    """Refuse more particles than memory allows, if each holds so many numbers."""
    check_fits(3 * count * (held + 3), f"{count:,.0f} draws or particles", "Ask for fewer.")
