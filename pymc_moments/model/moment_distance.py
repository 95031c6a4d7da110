"""The continuously updated distance n ḡᵀS⁻¹ḡ, as one PyTensor operation.

Written out in PyTensor, its products, factorisations and their gradients take numba about a minute
to compile. So NumPy does the work, and the written-out graph serves JAX and second derivatives.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.gradient import DisconnectedType, disconnected_grad
from pytensor.graph import Apply, FunctionGraph, Op, Variable, node_rewriter
from pytensor.graph.rewriting.basic import in2out
from pytensor.tensor.signal import convolve1d
from scipy import linalg

from pymc_moments.internals import run_in_python
from pymc_moments.numerics.columns import column_means, column_rms
from pymc_moments.numerics.gmm.covariance import CovarianceRule, lag_weights, smooth


class UpdatedDistance(Op):
    """The distance of a (rows, moments) matrix. A second output holds its gradient.

    While a second input is true, the fixed weights with this `root` serve in place of S⁻¹. The
    choice is made in here, because a switch in the graph would pay for both at every point.
    """

    default_output = 0

    def __init__(self, rule: CovarianceRule, n_rows: int, root: np.ndarray) -> None:
        self.root = root
        self.rule, self.n_units, self.weights = rule, rule.count_units(n_rows), None
        if rule.kind == "hac":
            self.weights = lag_weights(rule.kernel, float(rule.bandwidth), n_rows)

    def make_node(self, moments: Any, is_fixed: Any) -> Apply:
        """Build the node."""
        return Apply(self, [moments, pt.as_tensor(is_fixed)], [pt.dscalar(), moments.type()])

    def infer_shape(self, *args: Any) -> list[Any]:
        """Give the shapes without evaluating."""
        return [(), args[-1][0]]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        """Say that only the moments have a gradient."""
        return [[True, True], [False, False]]

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: list[list[Any]]) -> None:
        """Evaluate both outputs. Where S has no inverse, the distance is infinite."""
        moments, is_fixed = inputs
        try:
            with np.errstate(all="ignore"):
                distance, gradient = self._fixed(moments) if is_fixed else self._updated(moments)
        except np.linalg.LinAlgError:
            distance, gradient = np.nan, np.zeros(moments.shape)
        outputs[0][0] = np.array(np.inf if np.isnan(distance) else distance)
        outputs[1][0] = np.ascontiguousarray(gradient)

    def _fixed(self, moments: np.ndarray) -> tuple[float, np.ndarray]:
        white = self.root @ column_means(moments)
        return white @ white, np.tile(2 * white @ self.root / len(moments), (len(moments), 1))

    def _updated(self, moments: np.ndarray) -> tuple[float, np.ndarray]:
        rule, mean = self.rule, column_means(moments)
        # NumPy broadcasts along contiguous columns several times faster than along short rows.
        rows, total = np.subtract(moments, mean * rule.center, order="F"), len(moments) * mean
        if rule.prewhite:
            scale = column_rms(rows)
            distance, by_rows, by_total = _prewhitened(rows / scale, total / scale, self.weights)
            return distance, (by_rows + by_total - rule.center * column_means(by_rows)) / scale
        if rule.clusters is not None:
            rows = np.column_stack([np.bincount(rule.clusters, column) for column in rows.T])
        distance, solved, scores = _distance(rows, total, self.weights)
        if rule.clusters is not None:
            scores = scores[rule.clusters]
        shares = 1 - scores + rule.center * scores.mean()
        return distance, np.dot(shares[:, None], 2 * solved[None])

    def pullback(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list[Variable]:
        """Use the second output, unless it is itself being differentiated."""
        of_distance, of_gradient = (
            None if isinstance(cotangent.type, DisconnectedType) else cotangent
            for cotangent in cotangents
        )
        terms = [] if of_distance is None else [pt.mul(of_distance, outputs[1])]
        if of_gradient is not None:
            gradient = self.written_out(*inputs)[1]
            terms.append(pytensor.grad(None, inputs[0], known_grads={gradient: of_gradient}))
        return [pt.add(*terms), DisconnectedType()()]

    def written_out(self, moments: Any, is_fixed: Any) -> list[Any]:
        """Return both outputs in PyTensor's own operations."""
        rule, weights = self.rule, self.weights
        total = moments.sum(axis=0)
        rows = moments - total / moments.shape[0] if rule.center else moments
        scale = disconnected_grad(pt.sqrt((rows**2).sum(axis=0)))
        rows, total = rows / scale, total / scale
        if rule.clusters is not None:
            rows = pt.zeros((self.n_units, rows.shape[1]))[rule.clusters].inc(rows)
        if rule.prewhite:
            now, before = rows[1:], rows[:-1]
            slopes = pt.linalg.solve(before.T @ before, before.T @ now, assume_a="pos")
            rows, total = now - before @ slopes, total - total @ slopes
        smoothed = rows
        if weights is not None:
            full = convolve1d(rows.T, np.concatenate([weights[:0:-1], weights]), mode="full")
            smoothed = full[:, len(weights) - 1 : 1 - len(weights) or None].T
        product = rows.T @ smoothed
        factor = pt.linalg.cholesky((product + product.T) / 2)
        distance = pt.sum(pt.linalg.solve_triangular(factor, total, lower=True) ** 2)
        fixed = pt.sum(pt.dot(self.root, moments.mean(axis=0)) ** 2)
        distance = pt.switch(is_fixed, fixed, distance)
        distance = pt.switch(pt.isnan(distance), np.inf, distance)
        return [distance, pytensor.grad(distance, moments)]


def _distance(
    rows: np.ndarray, total: np.ndarray, weights: np.ndarray | None
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return totalᵀ (rowsᵀ K rows)⁻¹ total, with the solution x and the scores K rows x.

    The gradient by the total is 2 x, and that by the rows is −2 scores xᵀ.
    """
    smoothed = rows if weights is None else smooth(rows, weights)
    factor = np.linalg.cholesky(rows.T @ smoothed)
    solved = linalg.cho_solve((factor, True), total, check_finite=False)
    return total @ solved, solved, smoothed @ solved


def _prewhitened(
    rows: np.ndarray, total: np.ndarray, weights: np.ndarray | None
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the distance after a VAR(1) filter, and its gradients by the rows and the total."""
    now, before = rows[1:], rows[:-1]
    gram = before.T @ before
    slopes = np.linalg.solve(gram, before.T @ now)
    residuals = now - before @ slopes
    distance, solved, scores = _distance(residuals, total - total @ slopes, weights)
    by_residuals, by_total = np.outer(scores, -2 * solved), 2 * solved
    by_cross = -np.linalg.solve(gram, np.outer(total, by_total) + before.T @ by_residuals)
    by_now = by_residuals + before @ by_cross
    by_rows = np.vstack([np.zeros_like(total), by_now])
    by_rows[:-1] += residuals @ by_cross.T - by_now @ slopes.T
    return distance, by_rows, by_total - slopes @ by_total


@node_rewriter([UpdatedDistance])
def write_out_distance(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    """Spell the operation out for JAX, which cannot call NumPy."""
    assert isinstance(node.op, UpdatedDistance)
    return node.op.written_out(*node.inputs)


run_in_python(UpdatedDistance)
optdb.register("write_out_distance", in2out(write_out_distance), "jax", position=0.05)
