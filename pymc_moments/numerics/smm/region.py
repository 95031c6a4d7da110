"""Where a search by simulation may go."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import lsq_linear

from pymc_moments.numerics.distances import euclidean, robust_scale

# Takes (rows, coordinates), a key and the repeats of each row. Returns (runs, statistics), with
# NaN for failed runs. The same key gives the same random numbers.
type Simulate = Callable[[np.ndarray, int, int], np.ndarray]
# Takes (rows, coordinates) to the reported parameters, of which a simplex has one more.
type Natural = Callable[[np.ndarray], np.ndarray]

# An estimate stays this many standard errors inside a bound, where every transform is finite.
MARGIN = 1e-3
# No step or difference is wider than this many spreads of the prior.
REACH = 3.0
# Without a prior, the scale of a parameter may be so many times that of its start.
UNSCALED_REACH = 1e8


def rounded(points: np.ndarray, discrete: np.ndarray) -> np.ndarray:
    """Round the coordinates that stand for integers."""
    return np.where(discrete, np.floor(points + 0.5), points)


@dataclass(frozen=True)
class Region:
    """A box of coordinates, less whatever else the model rules out.

    Attributes
    ----------
    lower, upper : ndarray
        The box. Continuous coordinates stay strictly inside it.
    discrete : ndarray of bool
        The coordinates that stand for integers.
    candidates : ndarray of shape (rows, coordinates)
        Allowed points that cover the prior.
    is_scaled : bool
        Whether the spread of the candidates says anything about the scale of the parameters.
    supports : callable
        Marks the rows, inside the box, that the model allows.
    """

    lower: np.ndarray
    upper: np.ndarray
    discrete: np.ndarray
    candidates: np.ndarray
    is_scaled: bool
    supports: Callable[[np.ndarray], np.ndarray]

    def allows(self, points: np.ndarray) -> np.ndarray:
        """Mark the rows that may be simulated."""
        within = (points > self.lower) & (points < self.upper)
        within |= self.discrete & (points == points.clip(self.lower, self.upper))
        allowed = within.all(axis=1)
        if allowed.any():
            allowed[allowed] = self.supports(points[allowed])
        return allowed

    @cached_property
    def centre(self) -> np.ndarray:
        """The median candidate."""
        return np.median(self.candidates, axis=0)

    @cached_property
    def spread(self) -> np.ndarray:
        """The candidates' spread in each coordinate."""
        return np.maximum(robust_scale(self.candidates, self.centre), self.discrete)

    def reach(self, point: np.ndarray) -> np.ndarray:
        """Return the farthest that one move from a point may go in each coordinate."""
        farthest = self._usual_reach(point) * (1 if self.is_scaled else UNSCALED_REACH)
        return np.minimum(farthest, self.upper - self.lower)

    def _usual_reach(self, point: np.ndarray) -> np.ndarray:
        return np.maximum(REACH * self.spread, np.abs(point - self.centre))

    def limits(self, point: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the box for one step, given the standard errors.

        A distant bound is approached tenfold at a time, since a scale that lands on zero leaves no
        slope to come back by.
        """
        reach, room = self.reach(point), []
        errors = np.minimum(errors, self._usual_reach(point))
        for distance in (point - self.lower, self.upper - point):
            inside = np.where(distance > errors, 0.9 * distance, distance - MARGIN * errors)
            room.append(np.where(self.discrete, distance, inside).clip(0, reach))
        return point - room[0], point + room[1]

    def probes(self, point: np.ndarray, axes: np.ndarray) -> np.ndarray:
        """Return allowed points on both sides along each column of `axes`, as (2, axes, size)."""
        moves = np.stack([axes.T, -axes.T])
        inside = np.where(self.discrete, 1.0, 0.9)
        low, high = inside * (self.lower - point), inside * (self.upper - point)
        clipped = moves.clip(low, high)
        shares = np.divide(clipped, moves, out=np.ones_like(moves), where=moves != 0).min(axis=2)
        # Shortening keeps a probe on its ridge. In a corner that would leave nothing to measure.
        is_cornered = shares.sum(axis=0) < 0.5
        moves = np.where(is_cornered[:, None], clipped, moves * shares[..., None])
        moves = moves.reshape(-1, len(point))
        outside = np.arange(len(moves))
        for factor in (0.5, 0.5, 0.5, 0.25, 0.25, 0.0):
            outside = outside[~self.allows(point + moves[outside])]
            moves[outside] *= factor
        return point + moves.reshape(2, -1, len(point))

    def best_step(
        self, point: np.ndarray, design: np.ndarray, wanted: np.ndarray, axes: np.ndarray
    ) -> np.ndarray:
        """Return the allowed point that minimises |design (new - point) - wanted|."""
        errors = euclidean(axes)
        low, high = self.limits(point, errors)
        free, step = low < high, np.zeros(len(point))
        bounds = ((low - point) / errors)[free], ((high - point) / errors)[free]
        if free.any():
            found = lsq_linear((design * errors)[:, free], wanted, bounds, method="bvls")
            step[free] = found.x * errors[free]
        new = (point + step).clip(low, high)
        if self.allows(new[None])[0]:
            return new
        # A potential or a likelihood's support is in the way. Its shape is unknown, but testing a
        # point costs no simulation, so the best of many trials slides along it.
        rng, best = np.random.default_rng(0), point
        for width in np.geomspace(1, 0.01, 8):
            noise = width * rng.standard_normal((200, axes.shape[1])) @ axes.T
            trials = (best + rng.random((200, 1)) ** 3 * (new - best) + noise).clip(low, high)
            trials = np.vstack([best, trials[self.allows(trials)]])
            best = trials[euclidean((trials - point) @ design.T - wanted).argmin()]
        return best
