"""Sequential Monte Carlo for a density that is cheap to evaluate in batches."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from pymc_moments.numerics.mixture import StudentMixture, blend
from pymc_moments.numerics.proposals import TAIL_DOF, fit_bulk
from pymc_moments.numerics.weights import effective_size, resample

type LogDensity = Callable[[np.ndarray], np.ndarray]

MOST_STAGES = 200
# The share of the effective sample size that one stage keeps.
KEPT_SHARE = 0.5


class Tempered(NamedTuple):
    """Equally weighted draws.

    Attributes
    ----------
    points : ndarray of shape (size, d)
    fit : StudentMixture
        A likeness of the target.
    memory : float
        The largest correlation of a coordinate with its value before the last stage's moves.
    """

    points: np.ndarray
    fit: StudentMixture
    memory: float


def temper(
    log_target: LogDensity,
    start: StudentMixture,
    size: int,
    rng: np.random.Generator,
    moves: tuple[int, int],
) -> Tempered:
    """Carry draws from `start` to the target, through the densities start^(1 − t) × target^t.

    The weights give each mode its share, and independence moves keep refining the shares.
    `moves` holds the least and the most Metropolis sweeps at the target itself.
    """
    points = start.draw(2 * size, rng)
    targets, power = log_target(points), 0.0
    if (targets > -np.inf).sum() < 2 * points.shape[1] + 3:
        raise ValueError(
            f"Almost none of {len(points)} points near the prior has a finite log density. Narrow "
            "the priors to the region that the potentials and other likelihoods allow."
        )
    for _ in range(MOST_STAGES):
        inside = targets > -np.inf
        points, targets = points[inside], targets[inside]
        ratios = targets - start.log_density(points)
        step = _longest_step(ratios, 1 - power)
        power = 1.0 if step == 1 - power else power + step
        fit = fit_bulk(points, step * ratios, rng)
        chosen = rng.permutation(resample(step * ratios, size, rng))
        points, targets = points[chosen], targets[chosen]
        least, most = moves if power == 1 else (1, 4 + points.shape[1] // 2)
        walk = _Walk(log_target, start, power, points, targets, fit)
        for sweep in range(1, most + 1):
            if power == 1 and sweep % 8 == 0:
                walk.fit = fit_bulk(walk.points, np.zeros(size), rng)
            walk.sweep(rng)
            memory = _memory(points, walk.points)
            if sweep >= least and memory < (0.1 if power == 1 else 0.5):
                break
        points, targets = walk.points, walk.targets
        if power == 1:
            return Tempered(points, walk.fit, memory)
    raise RuntimeError(
        f"The posterior was not reached in {MOST_STAGES} stages, so it may be improper. Give every "
        "parameter a proper prior."
    )


def _longest_step(log_ratios: np.ndarray, most: float) -> float:
    def surplus(log_step: float) -> float:
        return effective_size(np.exp(log_step) * log_ratios) - KEPT_SHARE * len(log_ratios)

    if surplus(np.log(most)) >= 0:
        return most
    return float(np.exp(brentq(surplus, -740, np.log(most), xtol=0.01)))


def _memory(before: np.ndarray, after: np.ndarray) -> float:
    """Return the largest correlation, in ranks of position or of distance from the centre."""
    old, new = (x.argsort(axis=0).argsort(axis=0) / len(x) - 0.5 for x in (before, after))
    return float(12 * (old * new).mean(axis=0).max())


class _Walk:
    """Metropolis moves of all particles at once, at one temperature."""

    def __init__(
        self,
        log_target: LogDensity,
        start: StudentMixture,
        power: float,
        points: np.ndarray,
        targets: np.ndarray,
        fit: StudentMixture,
    ) -> None:
        self.log_target, self.start, self.power, self.fit = log_target, start, power, fit
        self.points, self.targets = points.copy(), targets.copy()
        self.values = self._tempered(points, targets)
        self.stride = 2.4 / np.sqrt(points.shape[1])

    def sweep(self, rng: np.random.Generator) -> None:
        """Try a fresh draw from the fit, and then a step shaped like one of its components."""
        size = len(self.points)
        proposal = blend([self.fit, self.fit.widened(1.5, TAIL_DOF)], [0.9, 0.1])
        fresh = proposal.draw(size, rng)
        self._try(fresh, proposal.log_density(self.points) - proposal.log_density(fresh), rng)
        fit = self.fit
        steps = StudentMixture(fit.weights, 0 * fit.means, fit.factors, fit.dofs).draw(size, rng)
        rate = self._try(self.points + self.stride * steps, 0.0, rng)
        self.stride *= np.exp(2 * (rate - 0.3))

    def _try(
        self, proposed: np.ndarray, log_ratio: np.ndarray | float, rng: np.random.Generator
    ) -> float:
        targets = self.log_target(proposed)
        values = self._tempered(proposed, targets)
        moved = values - self.values + log_ratio > -rng.standard_exponential(len(values))
        self.points[moved] = proposed[moved]
        self.targets[moved], self.values[moved] = targets[moved], values[moved]
        return float(moved.mean())

    def _tempered(self, points: np.ndarray, targets: np.ndarray) -> np.ndarray:
        if self.power == 1:
            return targets.copy()
        return self.power * targets + (1 - self.power) * self.start.log_density(points)
