"""Reading a model's simulators as functions of a few numbers, and swapping in their emulators."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.model.fgraph import ModelObservedRV
from pytensor.compile import SharedVariable
from pytensor.graph import (
    Constant,
    FunctionGraph,
    Variable,
    ancestors,
    graph_replace,
    vectorize_graph,
)
from pytensor.raise_op import CheckAndRaise

from pymc_moments.emulation.learning import LearnedDensity
from pymc_moments.model import graph
from pymc_moments.model.batch_function import BatchFunction
from pymc_moments.model.convert import edited_copy
from pymc_moments.model.ops import SimulatorLikelihoodRV
from pymc_moments.model.problem import Problem
from pymc_moments.model.synthetic import SemiparametricEstimator, SyntheticEstimator

MOST_ARGUMENTS = 100
MOST_STATISTICS = 200


class Sources:
    """What the emulator of each simulator likelihood is a function of.

    That is the simulator's varying arguments, which leaves out hyperparameters. Where the
    variables behind those arguments hold fewer numbers, as in ``X @ beta``, it is the variables.

    Attributes
    ----------
    vectors : list of Variable
        For each of the problem's likelihoods, a vector in the model's graph.
    sizes : list of int
        Their lengths.
    fewest_successes : list of int
        How many simulations must succeed before anything can be learned.
    normal : list of bool
        Whether the model defines the likelihood as a normal density, so that its emulator is one.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        if not problem.likelihoods:
            raise ValueError("No free variable feeds the simulator, so there is nothing to learn.")
        chosen = [self._shortest(likelihood.name) for likelihood in problem.likelihoods]
        self.sizes, self.vectors = [size for size, _ in chosen], [vector for _, vector in chosen]
        self.normal = [
            isinstance(each, SyntheticEstimator) and not isinstance(each, SemiparametricEstimator)
            for each in problem.likelihoods
        ]
        self.fewest_successes = []
        for likelihood, size in zip(problem.likelihoods, self.sizes, strict=True):
            n_statistics = len(likelihood.simulation.names)
            if size > MOST_ARGUMENTS or n_statistics > MOST_STATISTICS:
                raise ValueError(
                    f"{likelihood.name!r} has {size} parameters and {n_statistics} statistics, but "
                    f"an emulator takes at most {MOST_ARGUMENTS} and {MOST_STATISTICS}. Give it a "
                    "summary with fewer statistics, or split it into several likelihoods."
                )
            self.fewest_successes.append(30 + 3 * (size + n_statistics))
        points = pt.dmatrix("points")
        values = problem.model.replace_rvs_by_values(self.vectors)
        rows = vectorize_graph(values, problem.space.symbolic(points))
        self._function = BatchFunction([points], rows)

    def __call__(self, points: np.ndarray) -> list[np.ndarray]:
        """Return each likelihood's (points, arguments) array."""
        return self._function(self.problem.edges.clip(points))

    def _shortest(self, name: str) -> tuple[int, Variable]:
        model, start = self.problem.model, self.problem.initial_point

        def parents(variables: Sequence[Variable]) -> list[Variable]:
            used = set(ancestors(variables, blockers=model.basic_RVs))
            return [rv for rv in model.free_RVs if rv in used]

        varying = [
            param for param in graph.parameters_of(model.named_vars[name]) if parents([param])
        ]
        vectors = [
            pt.concatenate([part.ravel().astype("float64") for part in parts])
            for parts in (varying, parents(varying))
        ]
        given = {var: start[var.name] for var in model.value_vars}
        sizes = [len(row) for row in graph.evaluate(model.replace_rvs_by_values(vectors), given)]
        return min(zip(sizes, vectors, strict=True), key=lambda pair: pair[0])


def emulated_model(sources: Sources, densities: Sequence[LearnedDensity]) -> pm.Model:
    """Copy the model, with a potential of the same name for each simulator likelihood."""
    old = sources.problem.model
    new = edited_copy(old, _remove_simulator_likelihoods)
    parts = zip(sources.problem.likelihoods, sources.vectors, sources.sizes, densities, strict=True)
    for likelihood, vector, size, density in parts:
        rv = old.named_vars[likelihood.name]
        observed = {rv: old.rvs_to_values[rv] for rv in old.observed_RVs}
        vector, *inputs = graph_replace(
            [vector, observed[rv], *graph.parameters_of(rv)], observed, strict=False
        )
        data = [var for var in ancestors(inputs, old.free_RVs) if isinstance(var, SharedVariable)]
        frozen = {var: pt.constant(var.get_value(), dtype=var.dtype) for var in data}
        renamed = {rv: new.named_vars[rv.name] for rv in old.free_RVs}
        vector = graph_replace(vector, renamed | frozen, strict=False)
        coded = density.statistics.at_zero(likelihood.simulation.observed[None])
        row = vector.reshape((1, size))
        value = _with_arrays_shared(density.log_density_graph(row, coded), row)
        for var, constant in frozen.items():
            if var.name in new.named_vars:
                value = _unless_changed(value, new.named_vars[var.name], constant.data)
        pm.Potential(likelihood.name, value, model=new)
    return new


def _with_arrays_shared(value: Variable, start: Variable) -> Variable:
    """Turn the constant arrays after `start` into inputs, so that a refit finds its code cached."""
    arrays = [
        var
        for var in ancestors([value], blockers=[start])
        if isinstance(var, Constant) and np.ndim(var.data) > 0 and var.data.dtype.kind in "fb"
    ]
    shared = {var: pytensor.shared(var.data.copy(), shape=var.type.shape) for var in arrays}
    return graph_replace(value, shared)


def _remove_simulator_likelihoods(fgraph: FunctionGraph) -> None:
    """Drop the variables, and give their data to whatever depends on them."""
    for index, output in reversed(list(enumerate(fgraph.outputs))):
        node = output.owner
        if isinstance(node.op, ModelObservedRV) and isinstance(
            node.inputs[0].owner.op, SimulatorLikelihoodRV
        ):
            fgraph.remove_output(index)
            if output in fgraph.variables:
                fgraph.replace(output, node.inputs[1].astype(output.dtype), import_missing=True)


def _unless_changed(value: Variable, data: Variable, then: Any) -> Variable:
    """Make `value` raise once ``pm.set_data`` has changed what the emulator was fitted to."""
    now, then = data.ravel(), np.ravel(then)
    # Padding lets data of another length reach the comparison.
    padded = pt.concatenate([now, pt.zeros(then.size, now.dtype)])[: then.size]
    same = pt.eq(now.size, then.size) & pt.all(pt.eq(padded, then) | np.isnan(then))
    message = f"The emulator was fitted to other values of {data.name!r}. Call pmm.emulate again."
    return CheckAndRaise(ValueError, message)(value, same)
