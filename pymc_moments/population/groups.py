"""Splitting a problem into groups of parameters that share no simulator."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse.csgraph import connected_components

from pymc_moments.model.likelihoods import Likelihood
from pymc_moments.model.problem import Problem
from pymc_moments.model.recording import Origin
from pymc_moments.numerics.mixture import StudentMixture, blend
from pymc_moments.numerics.proposals import TAIL_DOF, fit_bulk
from pymc_moments.numerics.weights import clip_largest, effective_size, resample

PRIOR_DRAWS = 4000
# Values of the other variables that are tried before a point counts as outside the support.
BACKGROUNDS = 8
ANCHORS = 10
# A value that this many prior draws share is a point mass.
REPEATS = 5


@dataclass(frozen=True)
class PriorCover:
    """Points that cover the prior.

    Attributes
    ----------
    points, contexts : ndarray
        Rows in the problem's space, and in its context.
    proper : bool
        Whether they are draws from the prior, and not merely scattered around the initial point.
    """

    points: np.ndarray
    contexts: np.ndarray
    proper: bool

    @classmethod
    def of(cls, problem: Problem, rng: np.random.Generator) -> "PriorCover":
        """Draw from the prior, or scatter points on many scales if it cannot be drawn from."""
        size = problem.space.size
        count = max(PRIOR_DRAWS, 40 * size)
        try:
            rows = problem.prior.draw(count, rng)
            rows = rows[(np.abs(rows) < 1e100).all(axis=1)]  # larger squares would overflow
        except NotImplementedError:
            rows = np.empty((0, size))
        if len(rows) >= 10 * size + 50:
            return cls(
                np.ascontiguousarray(rows[:, :size]), np.ascontiguousarray(rows[:, size:]), True
            )
        start, context = (
            s.flatten(problem.initial_point) for s in (problem.space, problem.context)
        )
        reach = np.maximum(np.abs(start), 1) * 10 ** rng.uniform(-1, 2, (count, 1))
        points = start + reach * rng.standard_normal((count, size))
        return cls(points, np.tile(context, (count, 1)), False)


class Group:
    """Coordinates of a problem, with the simulator likelihoods that depend on them.

    Attributes
    ----------
    conditional : bool
        Whether the density of these coordinates depends on other variables.
    broad : StudentMixture
        A heavy-tailed likeness of the prior.
    """

    def __init__(
        self,
        problem: Problem,
        coordinates: np.ndarray,
        likelihoods: list[Likelihood],
        cover: PriorCover,
        rng: np.random.Generator,
    ) -> None:
        self.problem = problem
        self.coordinates = coordinates
        self.likelihoods = likelihoods
        self.size = len(coordinates)
        self.conditional = problem.context.size > 0 or self.size < problem.space.size
        self.proper = cover.proper
        self._backgrounds = _backgrounds(problem, cover)
        self._anchors = self._prior_anchors = np.empty((0, self.size))
        self._floor = -np.inf
        self.broad, typical = self._fit_broad(cover.points[:, coordinates], rng)
        self._prior_anchors = self._outermost(typical)
        self.anchor(typical)

    def anchor(self, points: np.ndarray) -> None:
        """Take the first few of these points, such as posterior draws, as plausible."""
        self._anchors = np.vstack([self._prior_anchors, points[:ANCHORS]])
        if not self.conditional:
            self._floor = self._floor_below(self.problem.log_density(self._anchors))

    def log_exact(
        self, points: np.ndarray, position: np.ndarray, context: np.ndarray
    ) -> np.ndarray:
        """Return the exact terms, given all other variables.

        Heavy-tailed proposals now and then reach absurd values, such as a rate of 1e18, at which a
        simulator may hang or exhaust memory. So a point that is vastly less plausible than every
        anchor, from the prior and from the posterior, counts as outside the support.
        """
        if self.conditional:
            rows = self.embed(np.vstack([points, self._anchors]), position)
            values, anchors = np.split(self.problem.log_density(rows, context), [len(points)])
            floor = self._floor_below(anchors)
        else:
            values, floor = self.problem.log_density(points), self._floor
        values[values < floor] = -np.inf
        return values

    def _outermost(self, points: np.ndarray) -> np.ndarray:
        """Return the least plausible draws, so that a prior's rare and wide part stays in."""
        if not self.proper:
            return points[-ANCHORS:]
        density = self.broad.log_density if self.conditional else self.problem.log_density
        values = density(points)
        return points[np.argsort(np.where(values > -np.inf, values, np.inf))[:ANCHORS]]

    def _floor_below(self, anchors: np.ndarray) -> float:
        inside = anchors[anchors > -np.inf]
        # For a normal density, this margin leaves out under 1e-8 of the mass in any dimension.
        return inside.min() - 15 - 3 * self.size**0.5 if len(inside) else -np.inf

    def embed(self, points: np.ndarray, position: np.ndarray) -> np.ndarray:
        """Complete this group's points with the other coordinates of `position`."""
        if self.size == len(position):
            return points
        rows = np.tile(position, (len(points), 1))
        rows[:, self.coordinates] = points
        return rows

    def log_prior(self, points: np.ndarray) -> np.ndarray:
        """Return the exact terms; for a conditional group, an approximate marginal prior.

        That approximation only guides a pilot run. Chains always use the exact conditional.
        """
        if not self.conditional:
            return self.log_exact(points, *self._backgrounds[0])
        values = self.broad.log_density(points)
        outside = np.arange(len(points))
        for position, context in self._backgrounds:
            density = self.log_exact(points[outside], position, context)
            outside = outside[density == -np.inf]
            if len(outside) == 0:
                break
        values[outside] = -np.inf
        return values

    def outcomes(
        self,
        likelihood: Likelihood,
        points: np.ndarray,
        rng: np.random.Generator,
        origin: Origin | None = None,
    ) -> np.ndarray:
        """Simulate one likelihood at this group's points."""
        return self.problem.outcomes(likelihood, self.complete(points), rng, origin)

    def complete(self, points: np.ndarray) -> np.ndarray:
        """Complete points with values of the other coordinates, which no simulator here reads."""
        return self.embed(points, self._backgrounds[0][0])

    def _fit_broad(
        self, points: np.ndarray, rng: np.random.Generator
    ) -> tuple[StudentMixture, np.ndarray]:
        """Return the likeness of the prior, and draws that are like its own."""
        if not self.proper:
            centre = np.median(points, axis=0)
            factor = np.diag(np.median(np.abs(points - centre), axis=0))
            usual = StudentMixture(np.ones(1), centre[None], factor[None], np.full(1, TAIL_DOF))
            return blend(
                [usual.widened(10.0**power) for power in range(-1, 4)], [3, 3, 2, 1, 1]
            ), points
        broad = _with_tails(_fit_every_scale(points, rng))
        if self.conditional:
            return broad, points
        # Potentials and ordinary likelihoods can shrink the prior greatly, and cost no simulation.
        adapted = broad
        for _ in range(30):
            draws = adapted.draw(len(points), rng)
            log_weights = self.log_prior(draws) - adapted.log_density(draws)
            inside = (log_weights > -np.inf).sum()
            if effective_size(log_weights) > 0.1 * len(draws) or inside < 2 * self.size + 3:
                break
            adapted = blend([_with_tails(fit_bulk(draws, log_weights, rng)), broad], [0.9, 0.1])
        if inside == 0:
            return adapted, points
        return adapted, rng.permutation(
            draws[resample(clip_largest(log_weights, 20), len(draws), rng)]
        )


def _cover_for_proposals(problem: Problem, rng: np.random.Generator) -> PriorCover:
    """Cover the prior, refusing a point mass in a continuous one: no proposal would land on it."""
    model, space, cover = problem.model, problem.space, PriorCover.of(problem, rng)
    for var, part in zip(space.variables, space.slices, strict=True):
        rv = model.values_to_rvs[var]
        if model.rvs_to_transforms[rv] or space.discrete[part].any():
            continue
        ordered = np.sort(cover.points[:, part], axis=0)
        later = ordered[REPEATS - 1 :]
        if len(masses := later[later == ordered[: len(later)]]):
            raise ValueError(
                f"The prior of {rv.name!r} has a point mass at {masses[0]:g}, which this sampler "
                "would miss. Build it from a Bernoulli indicator times a continuous variable, or "
                "with pm.math.clip, or use pmm.sample_abc(method='rejection')."
            )
    return cover


def _fit_every_scale(points: np.ndarray, rng: np.random.Generator) -> StudentMixture:
    """Fit the points, and also their core wherever that is far smaller, as under a vague scale."""
    fits = [fit_bulk(points, np.zeros(len(points)), rng)]
    gaps = np.abs(points - np.median(points, axis=0))
    widest = (gaps.max(axis=0) / np.maximum(np.quantile(gaps, 0.01, axis=0), 1e-200)).argmax()
    inner, reach = points[np.argsort(gaps[:, widest])], np.sort(gaps[:, widest])
    count, covered = len(points), reach[-1]
    while (count := count * 2 // 3) >= 5 * points.shape[1] + 10:
        if 0 < reach[count] < covered / 1000:
            fits.append(fit_bulk(inner[:count], np.zeros(count), rng))
            covered = reach[count]
    return blend(fits, [1.0] * len(fits))


def _with_tails(bulk: StudentMixture) -> StudentMixture:
    return blend([bulk, bulk.widened(1.5, TAIL_DOF)], [0.85, 0.15])


def _backgrounds(problem: Problem, cover: PriorCover) -> list[tuple[np.ndarray, np.ndarray]]:
    """Pick rows of the cover that lie inside the support."""
    found = []
    for position, context in zip(cover.points, cover.contexts, strict=True):
        if problem.log_density(position[None], context)[0] > -np.inf:
            found.append((position, context))
            if len(found) == BACKGROUNDS:
                break
    if not found:
        raise ValueError(
            f"None of {len(cover.points)} points from the prior has a finite log density. Check "
            "the potentials and observed values with model.debug(), or narrow the priors to the "
            "region that they allow."
        )
    return found


def whole_group(problem: Problem, rng: np.random.Generator) -> Group:
    """Treat the problem as one group."""
    cover = _cover_for_proposals(problem, rng)
    return Group(problem, np.arange(problem.space.size), problem.likelihoods, cover, rng)


def independent_groups(problem: Problem, rng: np.random.Generator) -> list[Group]:
    """Split the problem as finely as its simulators allow, because hit rates multiply."""
    if len(problem.likelihoods) < 2:
        return [whole_group(problem, rng)]
    cover = _cover_for_proposals(problem, rng)
    reads = _reads(problem, cover)
    if not reads.any(axis=1).all():
        return [whole_group(problem, rng)]
    count, labels = connected_components(reads @ reads.T)
    # Coordinates that no simulator seems to read join the first group.
    owners = labels[reads.argmax(axis=0)]
    return [
        Group(
            problem,
            np.flatnonzero(owners == label),
            [lik for lik, own in zip(problem.likelihoods, labels, strict=True) if own == label],
            cover,
            rng,
        )
        for label in range(count)
    ]


def _reads(problem: Problem, cover: PriorCover) -> np.ndarray:
    """Mark which coordinates change which likelihood's arguments, as (likelihoods, coordinates).

    Variables are too coarse a unit: ``theta[j]`` often feeds the simulator of group j alone.
    """
    reads = np.zeros((len(problem.likelihoods), problem.space.size), bool)
    if not cover.proper and problem.space.discrete.any():
        return ~reads  # scattered integers may not be valid indices
    points = cover.points[:256]
    before = problem.parameters(points)
    for coordinate in range(problem.space.size):
        changed = points.copy()
        changed[:, coordinate] = np.roll(points[:, coordinate], 1)
        for index, (old, new) in enumerate(zip(before, problem.parameters(changed), strict=True)):
            reads[index, coordinate] = not all(map(np.array_equal, old, new))
    return reads
