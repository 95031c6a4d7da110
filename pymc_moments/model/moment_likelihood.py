"""Moment conditions as a quasi-likelihood that NUTS can sample."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.blocking import DictToArrayBijection, RaveledVars
from pytensor.graph import ancestors, graph_replace
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.sharedvar import TensorSharedVariable

from pymc_moments.common import check_choice, list_names, warn
from pymc_moments.model.moment_distance import UpdatedDistance
from pymc_moments.numerics.gmm.conditions import RESOLUTION, SINGLE_RESOLUTION, Conditions
from pymc_moments.numerics.gmm.covariance import CovarianceRule
from pymc_moments.numerics.gmm.steps import Steps
from pymc_moments.numerics.gmm.weights import DenseWeights, independent_columns

# These graphs run a few dozen times, too few to repay compiling them to machine code.
QUICK_MODE = "FAST_COMPILE"


def MomentLikelihood(
    name: str,
    moments: Any,
    *,
    weights: Any = "fixed",
    at: Mapping[str, Any] | None = None,
    covariance: str = "robust",
    center: bool = True,
    clusters: Any = None,
    kernel: str | None = None,
    bandwidth: float | str | None = None,
    prewhite: bool = False,
    model: pm.Model | None = None,
) -> pt.TensorVariable:
    """Add the quasi-likelihood −(n/2) ḡᵀS⁻¹ḡ of Chernozhukov and Hong to a model.

    ḡ is the mean of the n rows of `moments`, and S their covariance. With this efficient weight,
    credible intervals are also confidence intervals in large samples.

    Parameters
    ----------
    name : str
        The name of the ``pm.Potential`` that is added.
    moments : (rows, moments) tensor
        A function of the model's variables, with expectation zero at their true values.
    weights : "fixed", "cue" or (moments, moments) array
        ``"fixed"`` estimates S once, at `at` or at a two-step GMM estimate found here. ``"cue"``
        recomputes it at every point; ``"fixed"`` does too where there is no such estimate: with
        more parameters than moments, with discrete parameters, and after ``pm.set_data``.
        An array replaces S⁻¹, and gives calibrated intervals only if it estimates S⁻¹.
    at : dict, optional
        Values of the variables at which to estimate S, such as ``pmm.gmm(...).initvals``.
    covariance, center, clusters, kernel, bandwidth, prewhite
        How S is estimated, as in `gmm`. An automatic bandwidth is chosen once.
    model : pymc.Model, optional

    Returns
    -------
    TensorVariable

    Examples
    --------
    >>> import numpy as np
    >>> import pymc as pm
    >>> import pymc_moments as pmm
    >>> y = np.random.default_rng(0).poisson(3.0, 200)
    >>> with pm.Model() as model:
    ...     rate = pm.Exponential("rate", 0.2)
    ...     gaps = pm.math.stack([y - rate, (y - rate) ** 2 - rate], axis=1)
    ...     _ = pmm.MomentLikelihood("counts", gaps)
    >>> model.potentials
    [counts]
    """
    model = pm.modelcontext(model)
    rule = CovarianceRule.from_options(covariance, center, clusters, kernel, bandwidth, prewhite)
    if covariance == "homoskedastic":
        raise ValueError('Homoskedasticity needs instruments, as in gmm. Use covariance="robust".')
    if callable(moments):
        raise TypeError(
            "moments must be a tensor, not a function. Call it on the model's variables."
        )
    moments = pt.as_tensor_variable(moments).astype("float64")
    if moments.ndim != 2:
        raise ValueError(
            f"moments must be a (rows, moments) matrix, got {moments.ndim} dimensions. Do not "
            "average over the rows. For a single moment, pass g[:, None]."
        )
    inputs = list(ancestors([moments], blockers=model.basic_RVs))
    parents = [variable for variable in model.free_RVs if variable in inputs]
    if not parents:
        raise ValueError("moments does not depend on any free variable of the model.")
    if any(isinstance(variable.type, RandomType) for variable in inputs):
        raise ValueError("moments must not be random. For a simulator, use SyntheticLikelihood.")

    mean = moments.mean(axis=0)
    if not isinstance(weights, str):
        if at is not None or covariance != "robust" or not center:
            raise ValueError("A weight matrix replaces S, so leave out `at` and S's options.")
        size = _Evaluator(model, moments, parents).first_rows.shape[1]
        root = _root_of(weights, size)
        return pm.Potential(name, -moments.shape[0] * _squared_length(root, mean) / 2, model=model)

    check_choice("weights", weights, ("fixed", "cue"))
    is_needed = weights == "fixed" or (covariance == "hac" and isinstance(rule.bandwidth, str))
    rows, is_estimate = _reference_rows(model, moments, parents, at, rule, is_needed)
    estimate = rule(rows)
    if estimate.bandwidth is not None:
        rule = dataclasses.replace(rule, bandwidth=estimate.bandwidth)
    efficient = _efficient_weights(rows, estimate.dense())

    # The data that the moments read include those of any observed variable in them.
    observed = [model.rvs_to_values[rv] for rv in model.observed_RVs if rv in inputs]
    data = [var for var in [*inputs, *ancestors(observed)] if isinstance(var, TensorSharedVariable)]
    is_fixed = weights == "fixed" and is_estimate
    if is_fixed and not data:
        return pm.Potential(name, -_squared_length(efficient.root, mean) / 2, model=model)
    holds = pt.all([_is_unchanged(var) for var in data]) if is_fixed else np.array(False)
    used = moments if efficient.used.all() else moments[:, np.flatnonzero(efficient.used)]
    distance = UpdatedDistance(rule, len(rows), efficient.root[:, efficient.used])(used, holds)
    return pm.Potential(name, -distance / 2, model=model)


def _squared_length(root: np.ndarray, mean: Any) -> Any:
    # Numba takes seconds to compile each matrix product, and far less for a sum.
    return pt.sum((mean * root).sum(axis=1) ** 2)


class _Evaluator:
    """The moments as a NumPy function of their parents' unconstrained values."""

    def __init__(self, model: pm.Model, moments: Any, parents: list[Any]) -> None:
        (graph,) = model.replace_rvs_by_values([moments])
        # A bound of a parent may itself be a variable, whose value is then needed too.
        reached = set(ancestors([graph]))
        self.values = [value for value in model.value_vars if value in reached]
        self.is_continuous = all(value.dtype.startswith("float") for value in self.values)
        self.function = pytensor.function(self.values, graph, mode=QUICK_MODE)
        point = model.initial_point(random_seed=0)
        start = DictToArrayBijection.map({value.name: point[value.name] for value in self.values})
        self.start, self.layout = start.data.astype(float), start.point_map_info
        self.first_rows = self(self.start)

    def __call__(self, theta: np.ndarray) -> np.ndarray:
        point = DictToArrayBijection.rmap(RaveledVars(theta, self.layout))
        with np.errstate(all="ignore"):
            return self.function(*point.values())


def _reference_rows(
    model: pm.Model,
    moments: Any,
    parents: list[Any],
    at: Mapping[str, Any] | None,
    rule: CovarianceRule,
    needs_estimate: bool,
) -> tuple[np.ndarray, bool]:
    """Evaluate the moments where S is to be estimated. Also say if that point is an estimate."""
    if at is not None:
        if not needs_estimate:
            raise ValueError('`at` has no effect with weights="cue". Leave one of them out.')
        graph = graph_replace(moments, _constants(model, parents, at))
        rows = model.replace_rvs_by_values([graph])[0].eval(mode=QUICK_MODE)
        _check_rows(rows, rule, "`at`")
        return rows, True
    evaluator = _Evaluator(model, moments, parents)
    _check_rows(evaluator.first_rows, rule, "the model's initial point")
    theta = evaluator.start
    if not evaluator.is_continuous:
        return evaluator.first_rows, False
    if needs_estimate and len(theta) <= evaluator.first_rows.shape[1]:
        return evaluator(_two_step(evaluator, rule)), True
    # At a round point such as zero, different moments may coincide by accident.
    nudged = evaluator(theta + 0.01 * np.cos(1 + np.arange(len(theta))) * np.where(theta, theta, 1))
    return nudged if np.isfinite(nudged).all() else evaluator.first_rows, False


def _is_unchanged(data: TensorSharedVariable) -> Any:
    """Make a symbolic test that data still hold the values that they have now."""
    original = data.get_value()
    # Padding lets data of any new size be compared, through a slice that JAX can trace.
    current = pt.concatenate([data.ravel(), original.ravel()])[: original.size]
    return pt.all(pt.eq(current, original.ravel())) & pt.all(pt.eq(data.shape, original.shape))


def _constant(variable: Any, value: Any) -> Any:
    return variable.type.filter_variable(pt.constant(np.asarray(value, dtype=variable.dtype)))


def _constants(model: pm.Model, parents: list[Any], at: Mapping[str, Any]) -> dict[Any, Any]:
    missing = [parent.name for parent in parents if parent.name not in at]
    if missing:
        raise ValueError(
            f"`at` needs a value for every variable in the moments; it lacks {missing}."
        )
    try:
        return {parent: _constant(parent, at[parent.name]) for parent in parents}
    except TypeError as error:
        raise ValueError(
            f"The values in `at` must have their variables' shapes: {error}"
        ) from error


def _check_rows(rows: np.ndarray, rule: CovarianceRule, where: str) -> None:
    if not np.isfinite(rows).all():
        raise ValueError(
            f"moments is not finite at {where}, first in row {np.isfinite(rows).all(1).argmin()}. "
            "Drop rows with missing data, or give `at` a point where the moments are defined."
        )
    if rule.count_units(len(rows)) <= rows.shape[1]:
        raise ValueError(
            f"{rule.count_units(len(rows))} rows or clusters are too few to weigh {rows.shape[1]} "
            "moments. moments must be a (rows, moments) matrix, neither transposed nor averaged."
        )


def _two_step(evaluator: _Evaluator, rule: CovarianceRule) -> np.ndarray:
    n_rows, n_moments = evaluator.first_rows.shape
    unbounded = np.full(len(evaluator.start), np.inf)
    is_double = all(value.dtype == "float64" for value in evaluator.values)
    conditions = Conditions(
        evaluator, n_rows, -unbounded, unbounded, RESOLUTION if is_double else SINGLE_RESOLUTION
    )
    steps = Steps(conditions, rule, _column_labels(n_moments), evaluator.start)
    with np.errstate(all="ignore"):
        steps.run("two_step", None)
    if steps.exhausted:
        warn(
            "The GMM fit that sets the weights did not converge, so the posterior may have the "
            'wrong width. Pass an estimate as `at`, or use weights="cue".'
        )
    return steps.theta


def _column_labels(count: int) -> list[str]:
    return [f"column {index}" for index in range(count)]


def _efficient_weights(rows: np.ndarray, covariance: np.ndarray) -> DenseWeights:
    labels, keep = _column_labels(rows.shape[1]), independent_columns(rows.T @ rows)[0]
    weights = DenseWeights.from_covariance(covariance, keep & (np.ptp(rows, axis=0) > 0))
    singular = keep & ~weights.used if keep.any() else ~keep
    if singular.any():
        raise ValueError(
            f"The moments' covariance has no inverse: {list_names(labels, singular)} does not vary "
            "across rows or clusters, or only in step with other moments. Remove it."
        )
    if not keep.all():
        warn(
            "Redundant moments were dropped, since others determine them: "
            f"{list_names(labels, ~keep)}."
        )
    return weights


def _root_of(weights: Any, size: int) -> np.ndarray:
    matrix = np.asarray(weights, dtype=float)
    if matrix.shape != (size, size) or not np.isfinite(matrix).all():
        raise ValueError(
            f'weights must be "fixed", "cue" or a finite ({size}, {size}) matrix, got shape '
            f"{matrix.shape}."
        )
    return DenseWeights.from_matrix(matrix).root
