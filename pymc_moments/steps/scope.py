"""Which variables a step moves: its own, or in a small model all of them."""

from collections.abc import Callable, Sequence
from typing import Any

import pymc as pm
from pytensor.graph import Variable

from pymc_moments.common import warn
from pymc_moments.model.problem import Problem
from pymc_moments.model.space import Space
from pymc_moments.population.pilot import Pilot

# Joint proposals fade beyond about this many coordinates.
MOST_JOINT_COORDINATES = 20


def pilot_in_scope(
    problem: Problem, executor: Any, run_pilots: Callable[[Problem], list[Pilot]]
) -> tuple[Problem, list[Pilot], int]:
    """Run the pilot, on the whole model if that is needed. Return also the simulations it took.

    Given the other variables, a chain cannot leave a mode that a hyperparameter has followed it
    into, and its pilot cannot see ordinary data that involve them. Our step then proposes those
    variables too. Their own steps go on updating them, which leaves the simulations valid.
    """
    model, spent = problem.model, 0
    small = Space(model.value_vars, problem.initial_point).size <= MOST_JOINT_COORDINATES
    joinable = small and len(problem.likelihoods) == problem.n_model_likelihoods
    if not (joinable and problem.shares_data_with_context):
        pilots = run_pilots(problem)
        spent = problem.n_simulations
        if not any(pilot.has_modes for pilot in pilots):
            return problem, pilots, spent
        if not joinable or len(pilots) > 1:
            warn(
                "The posterior has separate modes, and other step methods update "
                f"{_names(model, problem.context.variables)}, which can hold a chain in one of "
                "them. Check that every chain changes mode often. If not, use a non-centred "
                "prior, so that those variables feed the simulator too."
            )
            return problem, pilots, spent
    whole = Problem(model, executor=executor)
    whole.shared = {var.name for var in model.value_vars if var not in problem.space.variables}
    return whole, run_pilots(whole), spent + whole.n_simulations


def _names(model: pm.Model, variables: Sequence[Variable]) -> list[str]:
    return [model.values_to_rvs[var].name for var in variables]
