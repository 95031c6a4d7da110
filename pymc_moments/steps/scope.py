"""Which variables a step moves together: each simulator's own, or in a small model all of them."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
from pytensor.graph import Variable

from pymc_moments.common import is_auto, warn
from pymc_moments.model.likelihoods import ABCLikelihood
from pymc_moments.model.problem import Problem
from pymc_moments.model.space import Space
from pymc_moments.population.groups import PriorCover
from pymc_moments.population.pilot import Pilot

# Joint proposals fade beyond about this many coordinates.
MOST_JOINT_COORDINATES = 20
# Likelihoods that are joined must all hit at once, which blurs an automatic epsilon or slows a run.
MOST_JOINT_STATISTICS, LEAST_JOINT_EFFICIENCY = 6, 1e-4
# An integer is pinned if two prior draws can trade its values less often than this.
LEAST_TRADE_RATE = 0.05
TRADES = 32


def pilot_in_scope(
    problem: Problem, executor: Any, run_pilots: Callable[[Problem, bool], list[Pilot]]
) -> tuple[Problem, list[Pilot], int]:
    """Run the pilot, on the whole model if that is needed. Return also the simulations it took.

    Given the other variables, a chain cannot leave a mode that they have followed it into, and its
    pilot cannot see ordinary data that involve them. Our step then proposes those variables too.
    Their own steps go on updating them, which leaves the simulations valid.
    """
    model, own = problem.model, problem.space.variables
    small = Space(model.value_vars, problem.initial_point).size <= MOST_JOINT_COORDINATES
    joinable = small and len(problem.likelihoods) == problem.n_model_likelihoods

    def whole_problem() -> Problem:
        whole = Problem(model, executor=executor)
        whole.shared = {var.name for var in model.value_vars if var not in own}
        return whole

    if joinable and problem.shares_data_with_context:
        problem = whole_problem()
    pilots = run_pilots(problem, True)
    if holders := _holders(problem, pilots):
        if joinable and _can_hit_together(pilots):
            whole = whole_problem()
            return whole, run_pilots(whole, False), problem.n_simulations + whole.n_simulations
        names = [model.values_to_rvs[var].name for var in holders]
        warn(
            f"The posterior may have separate modes, and {names} are updated apart, which can hold "
            "a chain in one of them. Check that every chain changes mode often. If not, use a "
            "non-centred prior, or for ABC pmm.sample_abc."
        )
    return problem, pilots, problem.n_simulations


def _holders(problem: Problem, pilots: Sequence[Pilot]) -> Sequence[Variable]:
    """Return the variables that could hold a chain in one mode, if there are any."""
    modal = [pilot.group.coordinates for pilot in pilots if pilot.has_modes]
    integers = problem.space.size + np.flatnonzero(problem.context.discrete)
    if modal and problem.context.size:
        return problem.context.variables
    if not (modal or len(integers)):
        return []
    rng = np.random.default_rng(0)
    cover = PriorCover.of(problem, rng)
    if any(_trade_rate(problem, cover, columns) < 0.999 for columns in modal):
        return problem.space.variables
    # A spike shows no valley beside its slab, yet its indicator can hardly change by itself.
    tried = rng.permutation(integers)[:MOST_JOINT_COORDINATES, None]
    pinned = cover.proper and any(_trade_rate(problem, cover, i) < LEAST_TRADE_RATE for i in tried)
    return problem.context.variables if pinned else []


def _trade_rate(problem: Problem, cover: PriorCover, columns: np.ndarray) -> float:
    """Return how often Metropolis would let two prior draws trade these coordinates.

    It is 1 if they are independent of the rest, and 0 if no pair of draws is allowed.
    """
    rows, size = np.c_[cover.points, cover.contexts], problem.space.size
    rows[:, size:] = np.where(problem.context.discrete, rows[:, size:].round(), rows[:, size:])

    def log_density(pair: np.ndarray) -> float:
        return sum(problem.log_density(row[None, :size], row[size:])[0] for row in pair)

    pairs = rows[: len(rows) // 2 * 2].reshape(-1, 2, rows.shape[1])
    pairs = pairs[(pairs[:, 0, columns] != pairs[:, 1, columns]).any(axis=1)]
    chances = []
    for pair in pairs:
        if (before := log_density(pair)) > -np.inf:
            pair[:, columns] = pair[::-1, columns]
            chances.append(np.exp(min(log_density(pair) - before, 0)))
        if len(chances) == TRADES:
            break
    return float(np.mean(chances or [len(pairs) == 0]))


def _can_hit_together(pilots: Sequence[Pilot]) -> bool:
    """Tell whether the groups can be joined, at a bearable cost in epsilon and in simulations."""
    automatic = [
        sum(
            len(lik.names)
            for lik in pilot.group.likelihoods
            if isinstance(lik, ABCLikelihood) and is_auto(lik.settings.epsilon)
        )
        for pilot in pilots
    ]
    fixed = [pilot.efficiency for pilot, count in zip(pilots, automatic, strict=True) if not count]
    return len(pilots) == 1 or (
        sum(automatic) <= MOST_JOINT_STATISTICS and prod(fixed) >= LEAST_JOINT_EFFICIENCY
    )
