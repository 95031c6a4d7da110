"""The PyTensor side of a simulator likelihood: a variable that draws, and a logp that refuses.

The simulator never enters the logp graph. There, PyMC's samplers would simulate the current state
afresh at every step, and return a wrong posterior with clean diagnostics.
"""

import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pytensor.gradient import grad_undefined
from pytensor.graph import Apply, FunctionGraph, Op, Variable, ancestors, node_rewriter
from pytensor.graph.traversal import explicit_graph_inputs
from pytensor.scalar import Add
from pytensor.tensor.rewriting.basic import register_canonicalize

from pymc_moments.internals import PrintedAs, register_logp, register_support_point, run_in_python
from pymc_moments.model.definition import Definition


class Holder(Protocol):
    """A running chain that samples a simulator's parameters."""

    def holds(self, token: str, params: Sequence[np.ndarray]) -> bool:
        """Tell whether the chain currently stands at these parameter values."""


# Gibbs steps evaluate the whole logp, even for a variable that no simulator depends on. The
# placeholder is a harmless constant to them, as long as one of our chains vouches for its inputs.
HOLDERS: weakref.WeakValueDictionary[str, Holder] = weakref.WeakValueDictionary()


class PythonOp(Op):
    """An operation that calls back into Python for one simulator likelihood."""

    __props__ = ("definition",)

    def __init__(self, definition: Definition) -> None:
        self.definition = definition

    def __str__(self) -> str:
        return type(self).__name__

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        """Never run at compile time."""
        return False


run_in_python(PythonOp)


class Summarise(PythonOp):
    """The statistics of observed data that ``pm.set_data`` may change."""

    def make_node(self, data: Variable) -> Apply:
        """Build the node."""
        return Apply(self, [data], [pt.dvector(shape=self.definition.statistics.shape)])

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: list[list[Any]]) -> None:
        """Apply the summary."""
        _, statistics = self.definition.summarise(inputs[0])
        outputs[0][0] = node.outputs[0].type.filter(statistics.copy())


class Simulate(PythonOp):
    """One predictive draw, from a key, the data's shape and the parameters."""

    def make_node(self, key: Variable, shape: Variable, *params: Variable) -> Apply:
        """Build the node."""
        ndim = 1 if self.definition.record == "summary" else shape.type.shape[0]
        return Apply(
            self, [key, shape, *params], [pt.tensor(dtype="float64", shape=(None,) * ndim)]
        )

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: list[list[Any]]) -> None:
        """Run the simulator."""
        key, shape, *params = inputs
        draw = self.definition.draw(int(key), tuple(shape.tolist()), [*map(np.asarray, params)])
        outputs[0][0] = np.array(draw, order="C")

    def infer_shape(self, *args: Any) -> list[tuple[Any, ...]]:
        """Give the shape without simulating."""
        node = args[-2]  # older versions of PyTensor pass the graph first
        if self.definition.record == "summary":
            return [self.definition.statistics.shape]
        return [tuple(node.inputs[1][axis] for axis in range(node.outputs[0].ndim))]


class Placeholder(PythonOp):
    """Stands for a simulator likelihood in logp, and refuses to be sampled or differentiated."""

    def make_node(self, value: Variable, *params: Variable) -> Apply:
        """Build the node."""
        return Apply(self, [value, *params], [pt.dscalar()])

    def __str__(self) -> str:
        # Backends that cannot compile the operation show this text.
        return f"[{self._refusal}]"

    @property
    def _refusal(self) -> str:
        return (
            "A simulator likelihood of "
            f"({', '.join(self.definition.functions.parameter_names)}) has no logp, and its "
            "statistics are not pointwise observations. Sample these variables with "
            "pmm.ABCMetropolis or pmm.SyntheticMetropolis, as plain pm.sample() does; other "
            "samplers would give a wrong posterior. For noisy values, use pmm.log_likelihood."
        )

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: list[list[Any]]) -> None:
        """Count as zero where one of our chains stands; refuse anywhere else."""
        holder = HOLDERS.get(self.definition.token)
        if holder is None or not holder.holds(self.definition.token, inputs[1:]):
            raise NotImplementedError(self._refusal)
        outputs[0][0] = np.zeros(())

    def pullback(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list[Variable]:
        """Leave the gradient undefined, which keeps NUTS off the parameters."""
        return [grad_undefined(self, index, var) for index, var in enumerate(inputs)]


@register_canonicalize
@node_rewriter([Placeholder])
def drop_constant_placeholder(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Drop an additive placeholder that no input reaches, so that NUTS can run on the rest."""
    if not list(explicit_graph_inputs(fgraph.outputs)) or list(explicit_graph_inputs(node.inputs)):
        return None
    clients = fgraph.clients[node.outputs[0]]
    if all(isinstance(getattr(client.op, "scalar_op", None), Add) for client, _ in clients):
        return [pt.zeros((), dtype="float64")]
    return None


class SimulatorLikelihoodRV(PrintedAs, SymbolicRandomVariable):
    """The random variable behind `ABC` and `SyntheticLikelihood`. Inputs: rng, shape, params."""

    @classmethod
    def build(cls, definition: Definition, shape: Variable, params: Sequence[Variable]) -> Variable:
        """Return a variable that draws from the simulator."""
        rng = pt.random.shared_rng(seed=None)
        inputs = [rng, shape, *params]
        inner_rng, *inner = (var.type() for var in inputs)
        next_rng, key = pt.random.integers(0, 2**63 - 1, rng=inner_rng, return_next_rng=True)
        draw = Simulate(definition)(key, *inner)
        op = cls(
            inputs=[inner_rng, *inner],
            outputs=[next_rng, draw],
            ndim_supp=draw.ndim,
            name=cls.label,
        )
        return op(*inputs)

    default_output = 1

    @property
    def definition(self) -> Definition:
        """The user's functions and options."""
        return next(
            var.owner.op.definition
            for var in ancestors(self.inner_outputs)
            if var.owner and isinstance(var.owner.op, Simulate)
        )

    def dist_params(self, node: Apply) -> tuple[Variable, ...]:
        """Return the simulator's parameters."""
        return tuple(node.inputs[2:])

    def update(self, node: Apply) -> dict[Variable, Variable]:
        """Say which output advances the generator."""
        return {node.inputs[0]: node.outputs[0]}


class ABCRV(SimulatorLikelihoodRV):
    """The variable that `ABC` makes."""

    label = "ABC"


class SyntheticLikelihoodRV(SimulatorLikelihoodRV):
    """The variable that `SyntheticLikelihood` makes."""

    label = "SyntheticLikelihood"


@register_logp(SimulatorLikelihoodRV)
def _placeholder_logp(
    op: SimulatorLikelihoodRV, values: Sequence[Variable], *inputs: Variable, **kwargs: Any
) -> Variable:
    return Placeholder(op.definition)(*values, *inputs[2:])


@register_support_point(SimulatorLikelihoodRV)
def _no_support_point(op: SimulatorLikelihoodRV, *args: Variable) -> Variable:
    raise NotImplementedError("A simulator likelihood must be observed. Give it observed=data.")
