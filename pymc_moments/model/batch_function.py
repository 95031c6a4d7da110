"""Running a graph over batches of points, without compiling it where NumPy is as fast.

Compiling takes seconds for each new model, which is more than most fits spend on their priors.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.scalar as ps
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.graph import Apply, Constant, FunctionGraph, Variable, vectorize_graph
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.traversal import graph_inputs
from pytensor.link.c.op import COp
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor
from pytensor.tensor.utils import import_func_from_string

from pymc_moments.model.graph import without_c

type Step = Callable[..., Any]

# With larger data in a graph, compiled loops gain more than they cost, by storing no temporaries.
MOST_DATA = 200
# This many NumPy calls take about a second.
STEPS_TO_COMPILE = 500_000
REWRITES = Mode("py", "fast_run").excluding("fusion", "inplace", "BlasOpt", "scan")

# PyTensor names no vectorised NumPy function for these.
FORMULAS: dict[type, Step] = {
    ps.Sigmoid: lambda x: 1 / (1 + np.exp(-x)),
    ps.Softplus: lambda x: np.log1p(np.exp(-np.abs(x))) + np.maximum(x, 0),
    ps.Log1mexp: lambda x: np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
    ps.Second: lambda like, value: np.broadcast_arrays(like, value)[1].copy(),
    ps.Clip: lambda x, low, high: np.where(x < low, low, np.where(x > high, high, x)),
    ps.Reciprocal: lambda x: 1 / x,
    ps.Cast: np.asarray,
    ps.Identity: np.asarray,
}


class BatchFunction:
    """Maps arrays to a list of arrays, which may be views of them.

    NumPy runs the graph until the calls have cost about what compiling would. The two may round
    differently, so a count decides when to change, and each chain starts it afresh.
    """

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        self._inputs, self._outputs = list(inputs), list(outputs)
        roots = graph_inputs(outputs)
        self._shared = [var for var in roots if isinstance(var, SharedVariable)]
        self._program = self._numpy_program()
        self.restart()

    def restart(self) -> None:
        """Forget the calls so far."""
        self._calls_left = (
            0 if self._program is None else STEPS_TO_COMPILE // (len(self._program) + 1)
        )

    def __call__(self, rows: np.ndarray, *others: np.ndarray) -> list[np.ndarray]:
        """Evaluate the outputs, each of which has as many rows."""
        if len(rows) == 0:  # NumPy cannot flatten the rest of an empty array's axes
            return [out[:0] for out in self(np.zeros((1, *rows.shape[1:]), rows.dtype), *others)]
        arrays = rows, *others
        if self._program is None or not self._calls_left:
            return self._compiled(*arrays)
        self._calls_left -= 1
        with np.errstate(all="ignore"):
            return self._program(*arrays, *(var.get_value(borrow=True) for var in self._shared))

    @functools.cached_property
    def _compiled(self) -> Step:
        return pytensor.function(
            self._inputs, self._outputs, on_unused_input="ignore", trust_input=True
        )

    def _numpy_program(self) -> "_Program | None":
        graph = FunctionGraph([*self._inputs, *self._shared], self._outputs, clone=True)
        with without_c():
            REWRITES.optimizer.rewrite(graph)
        data = [var.data for var in graph.variables if isinstance(var, Constant)]
        data += [var.get_value(borrow=True) for var in self._shared]
        return _program(graph) if max(map(np.size, data), default=0) <= MOST_DATA else None


class _Program:
    """A graph as a list of NumPy calls, which frees each array after its last use."""

    def __init__(self, graph: FunctionGraph) -> None:
        self._graph, nodes = graph, graph.toposort()
        constants = [var for var in graph.variables if isinstance(var, Constant)]
        results = [var for node in nodes for var in node.outputs]
        slots = {var: slot for slot, var in enumerate([*graph.inputs, *constants, *results])}
        self._blank = [var.data if isinstance(var, Constant) else None for var in slots]
        self._outputs = [slots[var] for var in graph.outputs]
        last_use = {var: node for node in nodes for var in node.inputs if var not in graph.outputs}
        self.steps: list[tuple[Any, list[int], Any, list[int]]] = [
            (
                _step(node),
                [slots[var] for var in node.inputs],
                slots[node.out]
                if len(node.outputs) == 1
                else slice(slots[node.outputs[0]], slots[node.outputs[-1]] + 1),
                [slots[var] for var in node.inputs if last_use.get(var) is node],
            )
            for node in nodes
        ]

    def __len__(self) -> int:
        return len(self.steps)

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        values: list[Any] = [*arrays, *self._blank[len(arrays) :]]
        for step, sources, target, spent in self.steps:
            values[target] = step(*[values[slot] for slot in sources])
            for slot in spent:
                values[slot] = None
        return [values[slot] for slot in self._outputs]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Program, (self._graph,)


def _program(graph: FunctionGraph) -> _Program | None:
    program = _Program(graph)
    return program if all(step for step, *_ in program.steps) else None


def _step(node: Apply) -> Step | None:
    """Return a node as a function of arrays, or None if NumPy would have to loop in Python."""
    op = node.op
    if len(node.outputs) > 1 and isinstance(op, Elemwise | Blockwise | HasInnerGraph):
        return None
    if isinstance(op, HasInnerGraph):
        return _as_step(op.fgraph) if isinstance(op, OpFromGraph) else None
    if isinstance(op, Elemwise):
        return _elementwise(op.scalar_op, len(node.inputs), node.outputs[0].dtype)
    if isinstance(op, Blockwise):
        return _blockwise(node)
    if type(op).make_thunk not in (Op.make_thunk, COp.make_thunk):  # ifelse has no perform
        return None

    def perform(*arrays: Any) -> Any:
        storage: list[list[Any]] = [[None] for _ in node.outputs]
        op.perform(node, list(arrays), storage)
        return storage[0][0] if len(storage) == 1 else [cell[0] for cell in storage]

    return perform


def _as_step(graph: FunctionGraph) -> Step | None:
    inner = _program(graph)
    return None if inner is None else lambda *arrays: inner(*arrays)[0]


def _blockwise(node: Apply) -> Step | None:
    op = node.op
    if isinstance(op.core_op, OpFromGraph):
        cores = [var.type() for var in op.core_op.inner_inputs]
        batches = [var.type() for var in node.inputs]
        output = inline_ofg_node(op.core_op.make_node(*cores))
        output = vectorize_graph(output, dict(zip(cores, batches, strict=True)))
        return _as_step(FunctionGraph(batches, output))
    if isinstance(op.core_op, Subtensor | AdvancedSubtensor):
        indices = node.inputs[1:]
        leading = op.core_op.idx_list == tuple(range(len(indices)))
        if leading and all("int" in index.dtype for index in indices):
            return functools.partial(_gather, op.batch_ndim(node))
    return np.matmul if is_product(op) else None


def _gather(batch_ndim: int, arrays: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    """Index the leading axes of each array in a batch with its own integers."""
    grids = (*np.indices(arrays.shape[:batch_ndim], sparse=True), *indices)
    ndim = max(index.ndim for index in indices)
    new_axes = [tuple(range(batch_ndim, batch_ndim + ndim - grid.ndim)) for grid in grids]
    return arrays[tuple(map(np.expand_dims, grids, new_axes))]


def is_product(op: Op) -> bool:
    """Tell whether an operation multiplies stacks of matrices."""
    return isinstance(op, Blockwise) and isinstance(op.core_op, Dot)


def _elementwise(op: ps.ScalarOp, n_inputs: int, dtype: str) -> Step | None:
    formula = FORMULAS.get(type(op))
    if isinstance(op, ps.Pow) and "int" in dtype:  # NumPy refuses negative powers of integers
        return None
    if n_inputs == 1 and (unary := formula) is not None:
        return lambda x: np.asarray(unary(np.asarray(x, dtype)))
    if formula is None:
        name, n_arguments, _ = getattr(op, "nfunc_spec", None) or (None, 0, 0)
        if name is None:
            return None
        formula = import_func_from_string(name)
        if isinstance(formula, np.ufunc) and dtype != "bool":
            formula = functools.partial(formula, dtype=dtype)  # the log of an int8 is no float16
        if n_inputs > n_arguments:  # a sum or a product
            return lambda *arrays: np.asarray(functools.reduce(formula, arrays))
    return lambda *arrays: np.asarray(formula(*arrays), dtype)
