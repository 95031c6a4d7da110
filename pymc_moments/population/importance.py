"""Importance sampling of simulations, a batch at a time and in bounded memory."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from pymc_moments.model.likelihoods import ABCLikelihood
from pymc_moments.model.problem import Problem
from pymc_moments.model.recording import Origin
from pymc_moments.numerics.mixture import StudentMixture
from pymc_moments.numerics.proposals import defended, fit_bulk
from pymc_moments.numerics.weights import effective_size, log_sum
from pymc_moments.population.groups import Group, whole_group
from pymc_moments.population.narrowing import narrow
from pymc_moments.population.particles import Particles, check_particles_fit, concatenate
from pymc_moments.population.results import Population

LARGEST_BATCH = 2**17
BATCH_ELEMENTS = 2**22
# Beyond this many particles, or ten for each draw, light ones are thinned out.
CAPACITY = 100_000
# Without a budget, go past the first figure only if the second promises enough samples.
SIMULATIONS_TO_JUDGE = 1_000_000
MOST_SIMULATIONS = 200_000_000
ESTIMATE_DRAWS = 4000


class Collector:
    """Draws points, simulates them, and keeps those that carry weight.

    Attributes
    ----------
    proposal : tuple of StudentMixture and Group, or None
        Where the next points come from, and what judges their support. None is the prior.
    nearest : float, optional
        If set, automatic epsilons fall as far as leaves this many effective hits.
    rejects : bool
        Whether a soft kernel accepts or rejects each particle, and does not weight it.
    """

    def __init__(
        self, problem: Problem, widths: list[float], draws: int, rng: np.random.Generator
    ) -> None:
        self.problem, self.widths, self.rng = problem, widths, rng
        self.likelihoods = [lik for lik in problem.likelihoods if isinstance(lik, ABCLikelihood)]
        self.proposal: tuple[StudentMixture, Group] | None = None
        self.nearest: float | None = None
        self.rejects = False
        self.n_drawn = 0.0
        self.closest = [np.inf] * len(widths)
        self.cost = sum(likelihood.n_sim for likelihood in self.likelihoods)
        held = problem.space.size + sum(lik.n_sim * len(lik.names) for lik in self.likelihoods)
        self.held = held
        check_particles_fit(draws, held)
        self._largest = max(1, min(LARGEST_BATCH, BATCH_ELEMENTS // held))
        self._capacity = max(min(CAPACITY, 4 * BATCH_ELEMENTS // held), 10 * draws)
        # Supplies are for one draw until the number of draws is known.
        self._kept: Particles | None = None

    def adopt(self, particles: Particles, efficiency: float) -> None:
        """Start from earlier particles, counted as the draws that would have been worth as much."""
        size = effective_size(particles.log_weights(self.likelihoods, self.widths))
        if size:
            self.n_drawn = size / efficiency
            self._kept = replace(particles, log_supply=particles.log_supply - np.log(self.n_drawn))

    @property
    def population(self) -> Population:
        """The particles so far."""
        assert self._kept is not None
        particles = replace(self._kept, log_supply=self._kept.log_supply + np.log(self.n_drawn))
        if self.rejects:
            particles = self._accepted(particles)
        return Population(self.problem, self.likelihoods, self.widths, particles, self.n_drawn)

    @property
    def size(self) -> float:
        """The effective sample size so far; under rejection, its expectation."""
        if self._kept is None:
            return 0.0
        if not self.rejects:
            return effective_size(self._kept.log_weights(self.likelihoods, self.widths))
        log_kernel = self._kept.log_likelihood(self.likelihoods, self.widths)
        log_ratio = self._kept.log_prior - self._kept.log_supply
        first, second = (log_sum(power * log_ratio + log_kernel) for power in (1, 2))
        return float(np.exp(2 * first - second)) if first > -np.inf else 0.0

    def run(self, budget: int | None, size: float) -> Iterator[None]:
        """Spend a budget that counts earlier simulations, or else reach an effective size."""
        batch, reached = 2000.0, self.size
        for _ in range(10 * MOST_SIMULATIONS // self._largest):
            spent = self.problem.n_simulations
            if budget is not None:
                wanted = float((budget - spent) // self.cost)
            elif reached >= size:
                return
            else:
                wanted = (size - reached) * self.n_drawn / reached if reached >= 10 else np.inf
                judged = self.n_drawn * self.cost >= SIMULATIONS_TO_JUDGE
                if judged and wanted * self.cost > MOST_SIMULATIONS:
                    return
                wanted = 1.02 * wanted + 20
            if wanted < 1 or (self.n_drawn > SIMULATIONS_TO_JUDGE and spent == 0):
                return
            self._add(int(min(wanted, batch, self._largest)))
            batch, reached = 2 * batch, self.size
            yield

    def _add(self, count: int) -> None:
        problem, rng = self.problem, self.rng
        if self.proposal is None:
            points, log_prior = draw_prior(problem, count, rng)
        else:
            mixture, group = self.proposal
            points = mixture.draw(count, rng)
            log_prior = group.log_prior(points)
        if not (inside := log_prior > -np.inf).all():
            points, log_prior = points[inside], log_prior[inside]
        origin = Origin(count, log_prior, None if self.proposal is None else mixture)
        outcomes = [problem.outcomes(lik, points, rng, origin) for lik in self.likelihoods]
        scores = []
        for index, likelihood in enumerate(self.likelihoods):
            if likelihood.learns_scale and self._kept is None:
                likelihood.learn_scale(outcomes[index], points)
            scores.append(likelihood.scores(outcomes[index]))
            self.closest[index] = min(self.closest[index], scores[-1].min(initial=np.inf))
        new = self._alive(Particles(points, log_prior, np.zeros(len(points)), outcomes, scores))
        if self.proposal is not None:
            new.log_supply[:] = mixture.log_density(new.points)
        kept = new if self._kept is None else concatenate([self._kept, new])
        self.n_drawn += count
        if self.nearest is not None and len(kept):
            self.widths = narrow(
                self.likelihoods, kept.scores, self.widths, self._hits(kept), self.nearest
            )
            kept = self._alive(kept)
        self._kept = self._thinned(kept)

    def _hits(self, particles: Particles) -> Callable[[list[float]], float]:
        if self.proposal is None and np.ptp(particles.log_supply) == 0:
            return particles.hits(self.likelihoods)
        return lambda widths: effective_size(particles.log_weights(self.likelihoods, widths))

    def _alive(self, particles: Particles) -> Particles:
        return particles[
            np.flatnonzero(particles.log_likelihood(self.likelihoods, self.widths) > -np.inf)
        ]

    def _thinned(self, particles: Particles) -> Particles:
        """Keep light particles by lot, and let the survivors carry the weight of the rest."""
        if len(particles) <= max(self._capacity, 10 * (self.nearest or 0)):
            return particles
        log_weights = particles.log_weights(self.likelihoods, self.widths)
        # Priority sampling (Duffield, Lund and Thorup, 2007) leaves every weighted sum unbiased.
        priority = log_weights + self.rng.standard_exponential(len(particles))
        bar = np.partition(priority, -self._capacity - 1)[-self._capacity - 1]
        rows = np.flatnonzero(priority > bar)
        survivors = particles[rows]
        survivors.log_supply[:] += np.minimum(log_weights[rows] - bar, 0)
        return survivors

    def _accepted(self, particles: Particles) -> Particles:
        """Accept each particle with the probability that its kernel gives."""
        log_kernel = particles.log_likelihood(self.likelihoods, self.widths)
        if (log_kernel == 0).all():
            return particles
        # Thinning has already made some of these decisions.
        log_chance = np.minimum(log_kernel - particles.log_supply + np.log(self.n_drawn), 0)
        rows = np.flatnonzero(log_chance + self.rng.standard_exponential(len(particles)) > 0)
        return replace(particles[rows], log_supply=(particles.log_supply + log_chance)[rows])


def draw_prior(
    problem: Problem, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return forward draws, and the log weights that potentials and other likelihoods give them."""
    try:
        points = problem.prior.draw(count, rng)
    except NotImplementedError as error:
        raise ValueError(
            f"This needs draws from the prior, which PyMC cannot make ({error}). Use proper "
            "priors, or pmm.sample_abc(method='smc')."
        ) from error
    valid = np.isfinite(points).all(axis=1)
    log_weights = np.full(count, -np.inf)
    log_weights[valid] = problem.log_beyond_prior(points[valid])
    return points, log_weights


def proposal_from(
    problem: Problem, source: Any, rng: np.random.Generator
) -> tuple[StudentMixture, Group]:
    """Fit a heavy-tailed proposal to an `Estimate`, an earlier result, or a dict of draws."""
    if isinstance(source, xr.DataTree):
        draws = source["posterior"].data_vars
        source = {name: v.values.reshape(-1, *v.shape[2:]) for name, v in draws.items()}
    elif hasattr(source, "initvals"):
        drawn = _draws_of_estimate(source, rng)
        if len(drawn) < len(source.initvals):
            # Variables that feed no data have a starting value, but no estimate.
            broad = whole_group(problem, rng).broad.draw(ESTIMATE_DRAWS, rng)
            drawn = problem.values(broad, deterministics=False) | drawn
        source = drawn
    elif not isinstance(source, Mapping):
        raise TypeError(
            f"proposal must be an Estimate, a DataTree or a dict of draws, got {source!r:.100}."
        )
    points = problem.points(source, rng)
    points = points[np.isfinite(points).all(axis=1)]
    if len(points) < 2 * problem.space.size + 3 or (np.ptp(points, axis=0) == 0).any():
        raise ValueError(
            f"Only {len(points)} distinct draws of the proposal lie inside the priors' support. "
            "Give a proposal with spread in every parameter, or use method='smc'."
        )
    bulk = fit_bulk(points, np.zeros(len(points)), rng).widened(1.5)
    group = whole_group(problem, rng)
    group.anchor(rng.permutation(points))
    return defended(bulk, group.broad), group


def _draws_of_estimate(estimate: Any, rng: np.random.Generator) -> dict[str, np.ndarray]:
    errors = np.asarray(estimate.std_errors)
    if not np.isfinite(errors).all():
        raise ValueError(
            "The Estimate has no finite standard errors to propose from. Use method='smc'."
        )
    units = np.where(errors > 0, errors, 1.0)
    correlation = np.asarray(estimate.cov) / np.outer(units, units)
    normal = rng.multivariate_normal(
        np.zeros(len(units)), correlation, ESTIMATE_DRAWS, check_valid="ignore"
    )
    rows = np.asarray(estimate.params) + normal * units
    shapes = {name: np.shape(value) for name, value in estimate.initvals.items()}
    parts = np.split(
        rows, np.cumsum([int(np.prod(shape)) for shape in shapes.values()])[:-1], axis=1
    )
    return {
        name: part.reshape(-1, *shape)
        for (name, shape), part in zip(shapes.items(), parts, strict=True)
        if part.size
    }
