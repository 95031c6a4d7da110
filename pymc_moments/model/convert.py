"""Bringing over models that use ``pm.Simulator``."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions import simulator as pymc_simulator
from pymc.model.fgraph import ModelObservedRV, fgraph_from_model, model_from_fgraph
from pytensor.graph import FunctionGraph, Variable, vectorize_graph

from pymc_moments.internals import log_kernel_of
from pymc_moments.model.definition import Definition, as_array
from pymc_moments.model.distributions import build_variable, parameter_names
from pymc_moments.model.graph import UNCOMPILED, evaluate, mark_parents
from pymc_moments.model.likelihoods import ABCSettings
from pymc_moments.simulation.functions import UserFunctions
from pymc_moments.simulation.marks import batched


def from_simulator(model: pm.Model | None = None) -> pm.Model:
    """Copy a model, turning each ``pm.Simulator`` into the `ABC` with the same likelihood.

    Parameters
    ----------
    model : pm.Model, optional
        By default, the model in context. It is left unchanged.

    Returns
    -------
    pm.Model
        A model that ``pm.sample`` samples correctly.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc as pm
    >>> import pymc_moments as pmm
    >>> def simulate(rng, mu, size):
    ...     return rng.normal(mu, 1, size)
    >>> with pm.Model() as old:
    ...     mu = pm.Normal("mu", 0, 3)
    ...     y = pm.Simulator("y", simulate, mu, sum_stat="mean", epsilon=0.1, observed=np.ones(25))
    >>> pmm.from_simulator(old)["y"].owner.op.name
    'ABC'
    """
    model = pm.modelcontext(model)
    latent = [rv.name for rv in model.free_RVs if _is_simulator(rv)]
    if latent:
        raise ValueError(
            f"pm.Simulator {latent} is not fully observed. Give it complete data, or rewrite it "
            "with pmm.ABC and a summary that skips missing cells."
        )

    def convert(graph: FunctionGraph) -> None:
        for node in graph.toposort():
            if isinstance(node.op, ModelObservedRV) and _is_simulator(node.inputs[0]):
                old, value = node.inputs[:2]
                original = model[node.outputs[0].name or node.op.name]
                definition = _definition(original, evaluate([model.rvs_to_values[original]])[0])
                new = build_variable(definition, value.shape, old.owner.op.dist_params(old.owner))
                graph.replace(node.outputs[0], node.op(new, *node.inputs[1:]), import_missing=True)

    return edited_copy(model, convert)


def edited_copy(model: pm.Model, edit: Callable[[FunctionGraph], None]) -> pm.Model:
    """Copy a model, letting `edit` change its graph on the way."""
    # PyMC cannot copy a model that has initial values, so they travel separately.
    initvals = model.rvs_to_initial_values.copy()
    try:
        model.rvs_to_initial_values.update(dict.fromkeys(initvals))
        graph, _ = fgraph_from_model(model)
    finally:
        model.rvs_to_initial_values.update(initvals)
    edit(graph)
    converted = model_from_fgraph(graph, mutate_fgraph=True)
    for rv, initval in initvals.items():
        converted.set_initval(converted[rv.name], initval)
    mark_parents(converted)
    return converted


def _is_simulator(rv: Variable) -> bool:
    return rv.owner is not None and isinstance(rv.owner.op, pymc_simulator.SimulatorRV)


def _definition(rv: Variable, data: np.ndarray) -> Definition:
    op = type(rv.owner.op)  # on the instance, the user's functions would be bound methods
    simulate, n_core = op.fn, rv.owner.op.ndim_supp

    def simulator(rng: np.random.Generator, *arguments: Any) -> Any:
        *params, shape = arguments
        return simulate(rng, *params, shape[: len(shape) - n_core])

    variable = pt.tensor(dtype="float64", shape=(None,) * data.ndim)
    statistics = op.sum_stat(variable)
    shape = evaluate([statistics], {variable: data})[0].shape
    (epsilon,) = evaluate([op.epsilon])
    summary = None if statistics is variable else _vectorised([variable], statistics)
    if log_kernel_of(op) in (pymc_simulator.gaussian, pymc_simulator.laplace):
        kernel = log_kernel_of(op).__name__
        distance = "euclidean" if kernel == "gaussian" else "manhattan"
        if epsilon.size == 1:
            settings = ABCSettings(kernel, float(epsilon.item()), distance, None, 1)
        else:
            settings = ABCSettings(kernel, 1.0, distance, np.broadcast_to(epsilon, shape), 1)
    else:
        # A custom "distance" of pm.Simulator is a log kernel, and exp(-d) undoes the sign.
        simulated, observed = pt.dvector(), pt.dvector()
        log_kernel = op.distance(op.epsilon, observed.reshape(shape), simulated.reshape(shape))
        settings = ABCSettings(
            "laplace", 1.0, _vectorised([simulated, observed], -log_kernel.sum()), None, 1
        )
    names = tuple(parameter_names(rv.owner.op.dist_params(rv.owner)))
    functions = UserFunctions(simulator, summary, names, size=data.shape)
    return Definition(functions, settings, "data", as_array(data))


def _vectorised(inputs: list[Variable], output: Variable) -> Callable[..., np.ndarray]:
    """Turn a PyTensor expression into a batched function."""
    batches = [pt.tensor(dtype="float64", shape=(None,) * (var.ndim + 1)) for var in inputs]
    result = vectorize_graph(output, dict(zip(inputs, batches, strict=True)))
    function = pytensor.function(batches, result, mode=UNCOMPILED, allow_input_downcast=True)
    return batched(lambda *arrays: function(*arrays))
