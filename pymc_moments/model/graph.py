"""Finding simulator likelihoods, and the variables that they depend on, in a model."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import pymc as pm
import pytensor
from pymc.distributions.simulator import SimulatorRV
from pytensor.compile.mode import Mode
from pytensor.graph import Variable, ancestors

from pymc_moments.model.likelihoods import Likelihood
from pymc_moments.model.ops import SimulatorLikelihoodRV

# For graphs that run a few times only, where compiling would cost more than it saves.
UNCOMPILED = Mode(linker="py", optimizer=None)


def without_c() -> AbstractContextManager[Any]:
    """Keep inner graphs in Python too. Their C code would take seconds to build for one use."""
    return pytensor.config.change_flags(cxx="")


def evaluate(
    outputs: Sequence[Variable], given: dict[Variable, Any] | None = None
) -> list[np.ndarray]:
    """Evaluate a graph once, without compiling it."""
    given = given or {}
    options = {"mode": UNCOMPILED, "on_unused_input": "ignore", "allow_input_downcast": True}
    with without_c():
        function = pytensor.function(list(given), list(outputs), **options)
        return [np.asarray(value) for value in function(*given.values())]


def simulator_likelihoods(model: pm.Model) -> list[Variable]:
    """Return the model's `ABC` and `SyntheticLikelihood` variables."""
    foreign = [rv.name for rv in model.basic_RVs if isinstance(rv.owner.op, SimulatorRV)]
    if foreign:
        raise ValueError(
            f"The model uses pm.Simulator for {foreign}. Convert it first: "
            "model = pmm.from_simulator(model)."
        )
    return [rv for rv in model.observed_RVs if isinstance(rv.owner.op, SimulatorLikelihoodRV)]


def require_simulator_likelihoods(model: pm.Model) -> list[Variable]:
    """Return the model's simulator likelihoods, and refuse a model that has none."""
    found = simulator_likelihoods(model)
    if not found:
        raise ValueError(
            "The model has no simulator likelihood. Add pmm.ABC(...) or "
            "pmm.SyntheticLikelihood(...), or use plain pm.sample()."
        )
    return found


def parameters_of(likelihood: Variable) -> list[Variable]:
    """Return the arguments of a likelihood's simulator."""
    return list(likelihood.owner.op.dist_params(likelihood.owner))


def value_variables_in(model: pm.Model, graphs: Iterable[Variable]) -> list[Variable]:
    """Return the value variables that the graphs use, in the model's order."""
    used = set(ancestors(graphs))
    return [var for var in model.value_vars if var in used]


def parents_of(model: pm.Model, likelihoods: Sequence[Variable]) -> list[Variable]:
    """Return the value variables that decide what the simulators get.

    Besides the arguments themselves, that is any variable in the bounds of their transforms.
    """
    params = [param for likelihood in likelihoods for param in parameters_of(likelihood)]
    return value_variables_in(model, model.replace_rvs_by_values(params)) if params else []


def simulator_inputs(model: pm.Model) -> list[str]:
    """Name the free variables that feed the model's simulators."""
    parents = parents_of(model, simulator_likelihoods(model))
    return [model.values_to_rvs[var].name for var in parents]


def claimed_by(model: pm.Model, likelihoods: Sequence[Variable]) -> list[Variable]:
    """Return the value variables that our step takes by default.

    They are the simulators' parents, and any single integer that governs an integer among those.
    In k ~ Binomial(N, p) each pins the other, so separate steps could hardly move them.
    """
    claimed = set(parents_of(model, likelihoods))
    for rv in reversed(model.free_RVs):
        if model.rvs_to_values[rv] in claimed and not rv.dtype.startswith("float"):
            above = set(ancestors(rv.owner.inputs, blockers=model.basic_RVs))
            claimed |= {
                model.rvs_to_values[other]
                for other in above.intersection(model.free_RVs)
                if other.ndim == 0 and not other.dtype.startswith("float")
            }
    return [var for var in model.value_vars if var in claimed]


def mark_parents(model: pm.Model) -> None:
    """Mark the variables that ``pm.sample`` must hand to our step method, and no others."""
    ours = [rv for rv in model.observed_RVs if isinstance(rv.owner.op, SimulatorLikelihoodRV)]
    parents = set(claimed_by(model, ours))
    for rv in model.free_RVs:
        rv.tag.feeds_simulator = model.rvs_to_values[rv] in parents


def bind(model: pm.Model, likelihood: Variable, executor: Any = None) -> Likelihood:
    """Read a likelihood and its current data out of the model."""
    value, shape = evaluate([model.rvs_to_values[likelihood], likelihood.owner.inputs[1]])
    return likelihood.owner.op.definition.bind(
        likelihood.name, value, tuple(shape.tolist()), executor
    )
