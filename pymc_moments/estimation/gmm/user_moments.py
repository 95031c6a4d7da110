"""A user's moment function and Jacobian, checked and wrapped as `Conditions`."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError, pushforward

from pymc_moments.common import list_names
from pymc_moments.estimation.inputs import (
    ParameterLayout,
    as_columns,
    as_numbers,
    check_aligned,
    check_finite,
    checked_columns,
    column_names,
)
from pymc_moments.numerics.columns import reciprocal
from pymc_moments.numerics.gmm.conditions import (
    RESOLUTION,
    SINGLE_RESOLUTION,
    ArrayFunction,
    Conditions,
    Instrumented,
)
from pymc_moments.numerics.gmm.steps import Steps

type UserFunction = Callable[[Any], Any]


def wrap_moments(
    moments: UserFunction,
    jacobian: UserFunction | str | None,
    layout: ParameterLayout,
    bounds: Any,
    instruments: Any,
    clusters: Any,
) -> tuple[Conditions, list[Hashable]]:
    """Evaluate the moments at the start and check them. Return them with their labels."""
    if not callable(moments):
        raise TypeError(f"moments must be a function of the parameters, got {type(moments)}.")
    if not (jacobian is None or callable(jacobian) or str(jacobian) == "pytensor"):
        raise ValueError(f'jacobian must be a function or "pytensor", got {jacobian!r}.')
    lower, upper = layout.limits(bounds)
    outside = (layout.start < lower) | (layout.start > upper)
    if outside.any():
        raise ValueError(
            f"The start of {list_names(layout.labels, outside)} is outside its bounds: "
            f"{layout.start[outside]} against {lower[outside]} to {upper[outside]}."
        )

    def call(theta: np.ndarray) -> Any:
        return moments(layout.unpack(theta))

    first = None if jacobian == "pytensor" else call(layout.start)
    slope_along, labelled = None, first
    if jacobian == "pytensor" or _is_symbolic(first):
        call, slope_along, labelled = _compile(moments, layout)  # type: ignore[assignment]
        first = call(layout.start)
    values = _first_values(first, instrumented=instruments is not None)

    plain_shape = first.shape if isinstance(first, np.ndarray) else None

    def function(theta: np.ndarray) -> np.ndarray:
        try:
            result = call(theta)
        except OverflowError:
            return np.full(values.shape, np.nan)
        if type(result) is np.ndarray and result.dtype == float and result.shape == plain_shape:
            result = result.reshape(values.shape)
        else:
            result = as_columns("The moments", result)
        if result.shape != values.shape:
            raise ValueError(
                f"The moments had shape {values.shape} at the start and {result.shape} at {theta}. "
                "The shape must not depend on the parameters."
            )
        # A function that fills the same buffer every time would overwrite results still in use.
        return result.copy() if np.may_share_memory(result, values) else result

    names = column_names(labelled, values.shape[1], "g" if instruments is None else "u")
    remedy = "Drop rows with missing data, or start where the moments are defined."
    check_finite("moments(start)", values, names, remedy)
    rows = first if isinstance(first, pd.Series | pd.DataFrame) else values
    check_aligned(moments=rows, instruments=instruments, clusters=clusters)

    resolution = SINGLE_RESOLUTION if _is_single_precision(first) else RESOLUTION
    if instruments is None:
        conditions = Conditions(function, len(values), lower, upper, resolution)
    else:
        matrix, tools = checked_columns("instruments", instruments, "z")
        check_aligned(moments=values, instruments=matrix)
        conditions = Instrumented(function, matrix, lower, upper, resolution)
        names = tools if len(names) == 1 else [f"{eq}:{z}" for eq in names for z in tools]
    conditions.remember(layout.start, values.copy())
    if callable(jacobian):
        conditions.derivative = _wrap_jacobian(jacobian, layout, conditions, values.shape)
    elif slope_along is not None:
        conditions.derivative = lambda theta: np.column_stack(
            [
                conditions.mean_of(slope_along(theta, unit).reshape(values.shape))
                for unit in np.eye(len(theta))
            ]
        )
    return conditions, names


def _first_values(result: Any, instrumented: bool) -> np.ndarray:
    if isinstance(result, Mapping):
        shape: tuple[int, ...] = (
            *np.broadcast_shapes(*map(np.shape, result.values())),
            len(result),
        )
    else:
        shape = as_numbers("The moments", result).shape
    if len(shape) != 2 and not (instrumented and len(shape) == 1):
        expected = "one residual a row" if instrumented else "a (rows, moments) matrix"
        raise ValueError(
            f"moments must return {expected}, got shape {shape}. Do not average over the rows: "
            "standard errors come from their spread. For a single moment, return g[:, None]."
        )
    values = as_columns("The moments", result)
    if not instrumented and (values[-1] == values[0]).all() and (values == values[0]).all():
        raise ValueError(
            f"moments(start) has no two different rows (shape {shape}), as if it had been "
            "averaged. Return one row for each observation, or start where the rows differ."
        )
    return values


def _is_single_precision(result: Any) -> bool:
    if isinstance(result, pd.DataFrame | Mapping):
        return any(_is_single_precision(column) for _, column in result.items())
    return getattr(result, "dtype", None) == np.float32


def _is_symbolic(result: Any) -> bool:
    columns = result.values() if isinstance(result, Mapping) else [result]
    return any(isinstance(column, pytensor.graph.Variable) for column in columns)


def _compile(
    moments: UserFunction, layout: ParameterLayout
) -> tuple[Callable, Callable | None, Any]:
    """Compile PyTensor moments and their directional derivative, where there is one."""
    theta, direction = (pt.tensor(shape=layout.start.shape, dtype="float64") for _ in range(2))
    result = moments(layout.unpack(theta))
    rows = pt.stack(list(result.values()), axis=1) if isinstance(result, Mapping) else result
    evaluate = pytensor.function([theta], rows, on_unused_input="ignore")
    try:
        slope = pushforward(rows, theta, direction, disconnected_outputs="ignore")
    except (NullTypeGradError, NotImplementedError):
        return evaluate, None, result
    return evaluate, pytensor.function([theta, direction], slope, on_unused_input="ignore"), result


def _wrap_jacobian(
    jacobian: UserFunction, layout: ParameterLayout, conditions: Conditions, shape: tuple[int, ...]
) -> ArrayFunction:
    n_params = len(layout.start)
    of_means = (len(conditions.at(layout.start)[1]), n_params)
    is_residual = isinstance(conditions, Instrumented) and shape[1] == 1
    of_rows = (shape[0], n_params) if is_residual else (*shape, n_params)

    def derivative(theta: np.ndarray) -> np.ndarray:
        matrix = as_numbers("The Jacobian", jacobian(layout.unpack(theta)))
        if matrix.shape == of_rows:
            slopes = conditions.mean_of(matrix.reshape(shape[0], -1))
            if isinstance(conditions, Instrumented):
                slopes = slopes.reshape(shape[1], n_params, -1).swapaxes(1, 2)
            matrix = slopes.reshape(of_means)
        if matrix.shape != of_means:
            raise ValueError(
                f"jacobian must return shape {of_means}, the derivative of the mean moments, or "
                f"{of_rows}, the derivative of what moments returns; got {matrix.shape}."
            )
        if not np.isfinite(matrix).all():
            raise ValueError(f"jacobian is not finite at {theta}, although the moments are.")
        return matrix.copy()

    return derivative


def check_jacobian(steps: Steps) -> None:
    """Refuse a Jacobian that disagrees with the moments, since the errors would be wrong."""
    conditions, theta = steps.conditions, steps.theta
    per_spread = reciprocal(conditions.spread_of(conditions.at(theta)[0]))
    move = steps.probe() * min(10 * conditions.resolution * np.sqrt(conditions.n_rows), 0.1)
    move = np.sign(move) * np.maximum(np.abs(move), 1e-10 * np.abs(theta))
    ahead, behind = (conditions.mean_of(conditions.function(theta + d)) for d in (move, -move))
    slopes = conditions.jacobian(theta)
    allowed = 0.01 * (np.abs(slopes) @ np.abs(2 * move) * per_spread).max()
    wrong = np.abs(ahead - behind - slopes @ (2 * move)) * per_spread > allowed
    if wrong.any():
        raise ValueError(
            f"jacobian disagrees with finite differences of {list_names(steps.names, wrong)} at "
            f"{theta}. Check its sign and scale, or leave it out."
        )
