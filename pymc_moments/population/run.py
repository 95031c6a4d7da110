"""The course of a population ABC run: how it spends its simulations, and when it stops."""

from collections.abc import Callable, Iterator
from copy import copy
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import pymc as pm

from pymc_moments.common import warn
from pymc_moments.model import graph
from pymc_moments.model.likelihoods import ABCLikelihood
from pymc_moments.model.problem import Problem
from pymc_moments.numerics.weights import effective_size
from pymc_moments.population.groups import whole_group
from pymc_moments.population.importance import Collector, proposal_from
from pymc_moments.population.narrowing import affordable_size, count_to_keep, lowest_hit_rate
from pymc_moments.population.particles import check_particles_fit
from pymc_moments.population.pilot import ABC_BUDGET, FEWEST_HITS
from pymc_moments.population.results import Population
from pymc_moments.population.smc import Annealer, all_failed
from pymc_moments.simulation.store import StorePath

# A proposal fitted to more effective particles than this is no better.
LARGEST_FIT = 2000


def abc_problem(
    model: pm.Model, executor: Any, store: StorePath | None = None, keeps_fixed: bool = False
) -> Problem:
    """Read a model whose simulator likelihoods must all be `ABC`."""
    graph.require_simulator_likelihoods(model)
    problem = Problem(model, executor=executor, store=store, keeps_fixed=keeps_fixed)
    others = [lik.name for lik in problem.likelihoods if not isinstance(lik, ABCLikelihood)]
    if others:
        raise ValueError(
            f"{others} are synthetic likelihoods, and this needs pmm.ABC. Use pm.sample() or "
            "pmm.sample_emulated() for them."
        )
    if not problem.likelihoods:
        raise ValueError("No free variable feeds the simulator, so there is nothing to fit.")
    return problem


class Stage(NamedTuple):
    """Where a run stands after a round."""

    epsilons: list[float]
    weighted_ess: float
    total_simulations: int


class Run:
    """One run of `sample_abc`. Each method yields after every round."""

    def __init__(
        self, problem: Problem, draws: int, budget: int | None, rng: np.random.Generator
    ) -> None:
        self.problem, self.draws, self.budget, self.rng = problem, draws, budget, rng
        self.collector = Collector(problem, [np.inf] * len(problem.likelihoods), draws, rng)
        self.likelihoods = self.collector.likelihoods
        self._latest: Callable[[], Population] | None = None
        if budget is not None and budget < self.collector.cost:
            raise ValueError(
                f"n_simulations={budget} is too small: one particle takes {self.collector.cost}."
            )

    def direct(self, rejects: bool, keep: float | None, proposal: Any) -> Iterator[Stage]:
        """Sample from one proposal, which by default is the prior."""
        collector, budget = self.collector, self.budget
        collector.rejects = rejects
        if proposal is not None:
            collector.proposal = proposal_from(self.problem, proposal, self.rng)
        if keep is not None:
            for likelihood in self.likelihoods:
                likelihood.width = None
        if any(likelihood.width is None for likelihood in self.likelihoods):
            n_statistics = sum(len(lik.names) for lik in self.likelihoods)
            share = keep or lowest_hit_rate(n_statistics)
            budget = budget or ceil(self.draws / share) * collector.cost
            collector.nearest = count_to_keep(
                keep, self.draws, budget // collector.cost, n_statistics, adjusted=False
            )
            check_particles_fit(collector.nearest, collector.held)
        collector.widths = [np.inf if lik.width is None else lik.width for lik in self.likelihoods]
        for _ in collector.run(budget, self.draws):
            yield self._collected(collector.size)

    def sequential(self, adjusted: bool = False, pooled: bool = True) -> Iterator[Stage]:
        """Anneal as the step methods' pilot does, and then sample at the final epsilon."""
        collector, budget = self.collector, self.budget
        automatic = [likelihood for likelihood in self.likelihoods if likelihood.width is None]
        reserve = (
            None
            if budget is None
            else affordable_size(self.draws, budget // collector.cost, adjusted)
        )
        # With the pilot's seed, automatic settings give the very target that pm.sample has.
        as_pilot = budget is None and not all(lik.settled for lik in self.likelihoods)
        rng = np.random.default_rng(0) if as_pilot else self.rng
        annealer = Annealer(whole_group(self.problem, rng), rng, budget or ABC_BUDGET, reserve)
        for _ in annealer.run():
            yield self._annealed(annealer)

        final = [np.inf if lik.width is None else lik.width for lik in self.likelihoods]
        reachable = (
            final == annealer.widths or effective_size(annealer.log_weights(final)) >= FEWEST_HITS
        )
        collector.widths = final if reachable or not pooled else annealer.widths
        collector.closest = list(annealer.closest.values())
        collector.proposal = annealer.proposal, annealer.group
        if pooled and not (as_pilot and reachable):
            collector.adopt(annealer.particles, annealer.efficiency)
        if pooled and not reachable:
            return
        if budget is not None and automatic:
            # Should the rest of the budget give more than was reserved, epsilon falls further.
            collector.nearest = reserve
            for likelihood in automatic:
                likelihood.width = None
        annealer.widths, annealer.rng, fitted = collector.widths, self.rng, float(annealer.size)
        for _ in collector.run(budget, self.draws):
            size = collector.size
            if fitted < LARGEST_FIT and size > 2 * fitted:
                annealer.particles, fitted = collector.population.particles, size
                annealer.refit()
                collector.proposal = annealer.proposal, annealer.group
            yield self._collected(size)

    def finish(self) -> Population:
        """Return the particles, and say what fell short."""
        problem, collector = self.problem, self.collector
        if not np.isfinite(collector.closest).all():
            raise all_failed(problem, problem.n_simulations)
        population = collector.population
        closest = ", ".join(f"{distance:.3g}" for distance in collector.closest)
        asked = ", ".join(str(lik.settings.epsilon) for lik in self.likelihoods)
        remedy = "Raise epsilon or n_simulations, or use epsilon='auto'."
        if len(population.particles) == 0:
            raise RuntimeError(
                f"None of {problem.n_simulations:,} simulations was accepted at epsilon {asked}; "
                f"the best distance was {closest}. {remedy}"
            )
        if any(
            lik.width is not None and width > lik.width
            for lik, width in zip(self.likelihoods, collector.widths, strict=True)
        ):
            reached = ", ".join(f"{width:.3g}" for width in collector.widths)
            warn(
                f"Epsilon {asked} is out of reach of {problem.n_simulations:,} simulations; the "
                f"best distance was {closest}. The draws are for epsilon {reached}. {remedy}"
            )
        return population

    def interrupted(self) -> Population | None:
        """Return the particles of the last whole round, if it has any, and say so.

        Part of a round would favour the quick simulations.
        """
        population = None if self._latest is None else self._latest()
        if population is None or (size := effective_size(population.log_weights)) == 0:
            return None
        reached = ", ".join(f"{width:.3g}" for width in population.widths)
        warn(
            f"The run was interrupted. The draws are those of its last whole round, with epsilon "
            f"{reached} and a weighted ESS of {size:,.0f}. {self.problem.how_to_resume}"
        )
        return population

    def _annealed(self, annealer: Annealer) -> Stage:
        # Copies, since Ctrl-C may come while the next round is changing the scales.
        likelihoods, widths = [copy(lik) for lik in self.likelihoods], list(annealer.widths)
        n_drawn = sum(round_.n_drawn for round_ in annealer.rounds)
        population = Population(self.problem, likelihoods, widths, annealer.particles, n_drawn)
        self._latest = lambda: population
        return Stage(widths, effective_size(annealer.log_weights()), self.problem.n_simulations)

    def _collected(self, size: float) -> Stage:
        collector = copy(self.collector)
        self._latest = lambda: collector.population
        return Stage(list(collector.widths), size, self.problem.n_simulations)
