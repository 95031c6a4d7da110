"""Gauss-Newton steps on simulated statistics, with slopes measured across a standard error.

Counts and chaos make the objective rough at small scales even when the random numbers are fixed,
so SciPy's optimisers stop at the first dent. Differences that span the estimate's own uncertainty
see the trend instead, and are the slopes that the standard errors need as well.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_moments.numerics.distances import euclidean
from pymc_moments.numerics.smm.features import Features, Targets
from pymc_moments.numerics.smm.region import Natural, Region, Simulate, rounded

# Steps that reuse one set of slopes. Each costs one mean, where new slopes cost two a parameter.
STEPS_PER_SLOPE = 6
# Steps shorter than this many standard errors are not worth taking.
NEGLIGIBLE = 0.01
# However poor the fit, steps of more standard errors than this are not put down to noise.
MOST_SLACK = 5.0


@dataclass(frozen=True)
class Effort:
    """The simulations behind each mean, each side of a difference and each covariance."""

    mean: int
    slope: int
    covariance: int
    max_iter: int


@dataclass(frozen=True)
class Slopes:
    """How the features respond along the axes of the estimate's error ellipsoid.

    Attributes
    ----------
    probes : ndarray of shape (2, coordinates, coordinates)
        The points on either side at which the differences were taken.
    rotation : ndarray
        Turns those differences into the principal ones.
    directions, strengths : ndarray
        The unit response of the features to each axis, and its size in standard errors.
    resolved : ndarray of bool
        The axes whose response stands out from simulation noise.
    of_statistics : ndarray of shape (statistics, coordinates)
        The response of the mean statistics to each axis.
    of_noise : ndarray
        The response to each axis of the whitened statistics' mean log standard deviation.
    """

    probes: np.ndarray
    rotation: np.ndarray
    directions: np.ndarray
    strengths: np.ndarray
    resolved: np.ndarray
    of_statistics: np.ndarray
    of_noise: np.ndarray

    def response_of(self, natural: Natural) -> np.ndarray:
        """Return the change in a function of the coordinates (rows) along each axis."""
        size = len(self.rotation)
        ahead, behind = natural(self.probes.reshape(-1, size)).reshape(2, size, -1)
        return (ahead - behind).T / 2 @ self.rotation

    @cached_property
    def axes(self) -> np.ndarray:
        """The change in the coordinates (rows) along each axis."""
        return self.response_of(lambda points: points)

    @cached_property
    def design(self) -> np.ndarray:
        """The matrix that turns a move into standard errors along each resolved axis.

        Other axes get a stiff spring, so that noise does not push the estimate along them.
        """
        scale = euclidean(self.axes)
        scale[scale == 0] = 1
        inverse = np.linalg.pinv(self.axes / scale[:, None], rtol=1e-13) / scale
        return np.where(self.resolved, self.strengths, 0.3)[:, None] * inverse

    def wanted(self, gap: np.ndarray) -> np.ndarray:
        """Return the part of a gap in the features that the parameters can close."""
        return gap @ self.directions * self.resolved


@dataclass(frozen=True)
class Solution:
    """Where a descent ended, with the features and slopes that were measured there."""

    point: np.ndarray
    axes: np.ndarray
    features: Features
    slopes: Slopes
    converged: bool

    @property
    def is_isolated(self) -> bool:
        """Whether this is a solution from which every direction makes the fit worse."""
        return self.converged and bool(self.slopes.resolved.all())

    def distance(self, point: np.ndarray) -> float:
        """Return how many standard errors away a point is."""
        return float(
            np.linalg.norm((self.slopes.design @ (point - self.point))[self.slopes.resolved])
        )


@dataclass(frozen=True)
class Search:
    """Descents to where the mean features of simulations match those of the targets.

    Attributes
    ----------
    keys : tuple of int
        Name the fixed random numbers of the means, the slopes and the covariances. They differ, so
        that the noise in one is independent of that in the others.
    report : callable
        Hears of every point at which a descent measures weights and slopes.
    """

    region: Region
    simulate: Simulate
    targets: Targets
    keys: tuple[int, int, int]
    effort: Effort
    report: Callable[[Solution], None]

    def runs(self, point: np.ndarray, key: int, count: int) -> np.ndarray:
        """Simulate at a point. Between two integers, a matching share of runs takes each."""
        between = self.region.discrete & (point != np.round(point))
        if not between.any():
            return self.simulate(point[None], key, count)
        levels = np.tile((np.arange(count) + 0.5) / count, (len(point), 1))
        offsets = np.random.default_rng(key).permuted(levels, axis=1).T
        points = np.where(between, np.floor(point + offsets), point)
        allowed = self.region.allows(points)
        return self.simulate(np.where(allowed[:, None], points, point), key, 1)

    def features(self, point: np.ndarray) -> Features | None:
        """Learn the weights at a point."""
        runs = self.runs(point, self.keys[2], self.effort.covariance)
        return Features.fit(runs, self.targets)

    def usable_runs(self, point: np.ndarray, features: Features) -> np.ndarray:
        """Return the runs whose mean is fitted to the data."""
        runs = self.runs(point, self.keys[0], self.effort.mean)
        return runs[features.usable(runs)]

    def gap(self, point: np.ndarray, features: Features) -> np.ndarray | None:
        """Return the features of the data less those of the model, or None if the runs failed."""
        runs = self.usable_runs(point, features)
        if len(runs) < max(1, features.share * self.effort.mean / 10):
            return None
        gap = features.goal - features.average(runs)
        return gap if np.isfinite(gap @ gap) else None

    def slopes(self, point: np.ndarray, axes: np.ndarray, features: Features) -> Slopes:
        """Measure central differences along each column of `axes`."""
        probes, count = self.region.probes(point, axes), self.effort.slope / features.unit**2
        measured = [self._probe(point, probe, features) for probe in probes.reshape(-1, len(point))]
        probes, means, halves = (
            np.reshape(part, (2, len(point), *part[0].shape))
            for part in zip(*measured, strict=True)
        )
        first, second = (halves[0] - halves[1]).transpose(1, 2, 0) / 2
        padding = np.zeros((max(len(point) - len(first), 0), len(point)))
        directions, strengths, rotation = np.linalg.svd(
            np.vstack([(first + second) / 2, padding]), full_matrices=False
        )
        # The halves of the runs disagree by the noise, which is at most that of independent runs.
        noise = np.linalg.norm((first - second) / 2 @ rotation.T, axis=0)
        most = (np.sqrt(len(first)) + np.sqrt(len(point)) + 1) / np.sqrt(2 * count * features.share)
        # Runs at a probe may be far noisier than those that set the weights.
        most = np.clip(most, 0.01, 0.5) * np.exp(means[..., -1].max(initial=0))
        resolved = strengths > (3 * noise).clip(0.01, most)
        # Noise in many features lengthens a response, which would make the errors too small.
        strengths[resolved] *= np.maximum(1 - (noise[resolved] / strengths[resolved]) ** 2, 0.25)
        described = (means[0] - means[1]).T / 2 @ rotation.T
        directions = directions[: len(first)]
        return Slopes(
            probes, rotation.T, directions, strengths, resolved, described[:-1], described[-1]
        )

    def _probe(
        self, point: np.ndarray, probe: np.ndarray, features: Features
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return a probe where runs succeed, their mean and noise, and each half's features."""
        for share in (1.0, 0.3, 0.1, 0.0):
            nearer = point + share * (probe - point)
            if share < 1 and not self.region.allows(nearer[None])[0]:
                continue
            runs = self.runs(nearer, self.keys[1], self.effort.slope)
            halves = [half[features.usable(half)] for half in np.array_split(runs, 2)]
            if min(map(len, halves)) >= max(1, features.share * len(runs) / 20):
                averages = np.array([features.average(half) for half in halves])
                if np.abs(averages).max() < 1e100:
                    runs = np.vstack(halves)
                    noise = np.log(features.whiten(runs[:500]).std(axis=0).clip(0.1)).mean()
                    return nearer, np.append(runs.mean(axis=0), noise), averages
        averages = np.tile(features.average(features.sample), (2, 1))
        return point, np.append(features.mean, 0.0), averages

    def resized(self, point: np.ndarray, slopes: Slopes) -> np.ndarray:
        """Return axes of one standard error, as far as the region has room for them."""
        reach, silent = self.region.reach(point), ~slopes.resolved
        axes = slopes.axes / slopes.strengths.clip(0.01, np.where(silent, 0.3, 1e3))
        # Silent axes that lie nearly along each other would hide the direction between them.
        axes[:, silent] = axes[:, silent] @ np.linalg.svd(axes[:, silent] / reach[:, None])[2].T
        axes /= np.maximum(np.abs(axes / reach[:, None]).max(axis=0), 1)
        # Probes that a wall has flattened need some thickness to grow back from.
        scale = np.where(axes.any(axis=1), euclidean(axes), 1e-3 * self.region.spread)
        left, lengths, _ = np.linalg.svd(axes / scale[:, None])
        if lengths[-1] < 1e-12:
            return scale[:, None] * left * np.where(lengths < 1e-12, 1e-3, lengths)
        return axes

    def advance(
        self, point: np.ndarray, axes: np.ndarray, features: Features, slopes: Slopes
    ) -> tuple[np.ndarray, float, float]:
        """Step under fixed weights and slopes. Return the point, the first step and the misfit."""

        def plan(origin: np.ndarray, gap: np.ndarray) -> tuple[np.ndarray, float]:
            goal = self.region.best_step(origin, slopes.design, slopes.wanted(gap), axes)
            return goal, float(np.linalg.norm(slopes.design @ (goal - origin)))

        gap = self.gap(point, features)
        if gap is None:
            return point, np.inf, 0.0
        goal, length = plan(point, gap)
        first_length, share = length, 1.0
        for _ in range(STEPS_PER_SLOPE):
            if length < NEGLIGIBLE:
                break
            trial = point + share * (goal - point)
            new_gap = self.gap(trial, features) if self.region.allows(trial[None])[0] else None
            if new_gap is not None:
                new_goal, new_length = plan(trial, new_gap)
                # Near the end, judging by the whole misfit would pick out lucky noise and lower J.
                if new_length < length if length < 2 else new_gap @ new_gap < gap @ gap:
                    point, gap, goal, length = trial, new_gap, new_goal, new_length
                    share = min(1.0, 2 * share)
                    continue
            share /= 2 if length < 2 else 4
        return point, first_length, float(gap @ gap)

    def descend(
        self,
        point: np.ndarray,
        axes: np.ndarray,
        known: Sequence[Solution],
        features: Features | None = None,
    ) -> Solution | None:
        """Alternate new weights and slopes with steps, until the steps are no more than noise.

        Returns None if the start cannot be simulated, or the descent joins a `known` solution.
        """
        solution, last_move, volume = None, np.zeros(len(point)), -np.inf
        for _ in range(self.effort.max_iter):
            # Where the runs stop varying, as when a rate reaches zero, the last weights serve.
            features = self.features(point) or features
            if features is None:
                return None
            slopes = self.slopes(point, axes, features)
            axes = self.resized(point, slopes)
            self.report(Solution(point, axes, features, slopes, False))
            new, length, misfit = self.advance(point, axes, features, slopes)
            moved = float(np.linalg.norm(slopes.design @ (new - point)))
            variance = len(point) * self.targets.n_data_sets
            noise = np.sqrt(variance * (1 + misfit / 2) / self.effort.slope / features.share)
            slack = min(0.15 * np.sqrt(len(point)) + 2 * noise, MOST_SLACK * np.sqrt(len(point)))
            # A root of a rough mean is found only to within that mean's noise.
            settled = moved < slack and length < slack + 3 * np.sqrt(variance / self.effort.mean)
            # An axis may be short of one standard error only once it has no more room to grow.
            is_short, last_volume = slopes.strengths.min() <= 0.4, volume
            volume = np.linalg.slogdet(slopes.axes)[1] if is_short else -np.inf
            is_full = not is_short or abs(volume - last_volume) < np.log(2)
            is_sized = slopes.strengths.max() < 2 and is_full
            solution = Solution(new, axes, features, slopes, bool(settled and is_sized))
            if any(other.is_isolated and other.distance(new) < 1 + slack for other in known):
                return None
            if solution.converged:
                break
            # New weights can undo the last move, and halving stops that from going on for ever.
            move, halfway = new - point, (point + new) / 2
            turns_back = (slopes.design @ move) @ (slopes.design @ last_move) < -(moved**2) / 2
            point = halfway if turns_back and self.region.allows(halfway[None])[0] else new
            last_move = move
        return solution

    def polish(self, solution: Solution, known: Sequence[Solution]) -> Solution | None:
        """Carry on from a cheaper descent. Where the data are silent, start nearer the priors."""
        region, point = self.region, solution.point
        silent = solution.axes[:, ~solution.slopes.resolved]
        scaled = silent / region.spread[:, None], (region.centre - point) / region.spread
        central = point + silent @ np.linalg.lstsq(*scaled)[0]
        if region.allows(central[None])[0] and self.gap(central, solution.features) is not None:
            point = central
        features = replace(solution.features, targets=self.targets)
        # The covariance may respond where the means did not, along axes that have grown too long.
        is_stale = self.targets.with_products and silent.size
        axes = np.diag(region.spread / 10) if is_stale else solution.axes
        return self.descend(point, axes, known, features)

    def measured(self, point: np.ndarray, axes: np.ndarray) -> Solution | None:
        """Measure weights and slopes at a point, without moving. None if it cannot be simulated."""
        if not self.region.allows(point[None])[0] or (features := self.features(point)) is None:
            return None
        return Solution(point, axes, features, self.slopes(point, axes, features), False)

    def fix_integers(self, solution: Solution) -> Solution:
        """Fix integers at their nearest values, and refit the other coordinates around them."""
        region, slopes = self.region, solution.slopes
        point = rounded(solution.point, region.discrete)
        if not region.discrete.any():
            return solution
        fixed = replace(
            region,
            lower=np.where(region.discrete, point, region.lower),
            upper=np.where(region.discrete, point, region.upper),
        )
        search = replace(self, region=fixed)
        point = search.advance(point, solution.axes, solution.features, slopes)[0]
        return replace(solution, point=point)
