"""Simulating an ordinary PyMC likelihood as though it were a user's simulator."""

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.pytensorf import compile as compile_random
from pymc.pytensorf import find_rng_nodes, reseed_rngs
from pytensor.graph import Variable, ancestors, graph_replace
from pytensor.graph.op import HasInnerGraph
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.random.basic import CategoricalRV
from pytensor.tensor.type import TensorType

from pymc_moments.model import graph
from pymc_moments.model.batch_function import is_product
from pymc_moments.model.problem import Problem
from pymc_moments.numerics.auxiliary import AuxiliaryStatistics


def inputs_of(rv: Variable) -> list[Variable]:
    """Return the arrays that an observed variable is drawn from."""
    return [var for var in rv.owner.inputs if isinstance(var.type, TensorType)]


def _is_vectorised(draw: Variable) -> bool:
    """Tell whether NumPy makes a draw in a few large calls. Compiling would then only add time."""
    ops = (var.owner.op for var in ancestors([draw]) if var.owner)
    looping = (HasInnerGraph, Blockwise, CategoricalRV)
    return not any(isinstance(op, looping) and not is_product(op) for op in ops)


class OrdinarySimulator:
    """A batched simulator of one observed variable, whose parameter is a row in a problem's space.

    Other observed variables that it depends on keep their data, as regressors do.
    """

    is_batched = True

    def __init__(self, problem: Problem, rv: Variable) -> None:
        self._n_dependent_axes = rv.owner.op.ndim_supp
        self.data = graph.evaluate([problem.model.rvs_to_values[rv]])[0]
        self._row, size = pt.dvector("point"), pt.lscalar("size")
        values, given = problem.space.symbolic(self._row), inputs_of(rv)
        self._inputs = graph_replace(
            problem.model.replace_rvs_by_values(given), values, strict=False
        )
        replaced = dict(zip(given, self._inputs, strict=True))
        node = rv.owner.clone_with_new_inputs(
            [replaced.get(var, var) for var in rv.owner.inputs], strict=False
        )
        draw = node.outputs[rv.index]
        try:
            draw, self._loops = change_dist_size(draw, (size,), expand=True), False
        except NotImplementedError:
            self._loops = True
        self._draw = compile_random(
            [self._row, size],
            draw,
            random_seed=0,
            mode=graph.UNCOMPILED if _is_vectorised(draw) else None,
            accept_inplace=True,
            on_unused_input="ignore",
        )
        self._rngs = find_rng_nodes([draw])
        try:
            self._repeat(problem.space.flatten(problem.initial_point), 1)
        except NotImplementedError as error:
            raise ValueError(
                f"PyMC cannot draw from the likelihood of {rv.name!r}, so it cannot be simulated. "
                "Give its CustomDist a random= or dist= function."
            ) from error

    def __call__(self, rng: np.random.Generator, rows: np.ndarray) -> np.ndarray:
        """Return one data set for each row."""
        reseed_rngs(self._rngs, int(rng.integers(2**62)))
        if (rows == rows[0]).all():
            return self._repeat(rows[0], len(rows))
        distinct, groups, counts = np.unique(rows, axis=0, return_inverse=True, return_counts=True)
        data = np.concatenate([*map(self._repeat, distinct, counts)])
        return data[np.argsort(np.argsort(groups, kind="stable"))]

    def _repeat(self, row: np.ndarray, count: int) -> np.ndarray:
        try:
            if self._loops:
                return np.array([self._draw(row, 1) for _ in range(count)])
            return self._draw(row, count)
        except (ValueError, OverflowError, np.linalg.LinAlgError):
            # Wide priors reach values that NumPy refuses, such as a Poisson rate of 1e20.
            return np.full((count, *self.data.shape), np.nan)

    def default_summary(self, rows: np.ndarray, n_params: int) -> AuxiliaryStatistics | None:
        """Choose statistics from how the likelihood's inputs vary over `rows` and observations."""
        varying = [
            var
            for var in self._inputs
            if self._row in ancestors([var]) and not find_rng_nodes([var])
        ]
        mode = graph.UNCOMPILED if all(map(_is_vectorised, varying)) else None
        evaluate = pytensor.function([self._row], varying, mode=mode, on_unused_input="ignore")
        with np.errstate(all="ignore"):
            inputs = [np.array(values) for values in zip(*map(evaluate, rows), strict=True)]
        shape, patterns = self.data.shape, []
        for values in inputs:
            # An input may have a last axis of its own, as the probabilities of categories do.
            for spare in (values[..., None], values):
                lead = spare.shape[1:-1]
                if len(lead) == len(shape) and all(
                    n in (1, m) for n, m in zip(lead, shape, strict=True)
                ):
                    spread = np.broadcast_to(spare, (len(rows), *shape, spare.shape[-1]))
                    if np.ptp(spread.reshape(len(rows), self.data.size, -1), axis=1).any():
                        patterns.append(np.moveaxis(spread, 0, -1).reshape(self.data.size, -1))
                    break
        length = shape[-1] if self._n_dependent_axes else 1
        return AuxiliaryStatistics.of(self.data, patterns, n_params, length)
