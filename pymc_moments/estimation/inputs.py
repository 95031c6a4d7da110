"""Users' parameters, bounds, data and weights, turned into plain arrays with their labels."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import Bounds

from pymc_moments.common import list_names
from pymc_moments.simulation.layout import element_names


def as_numbers(name: str, value: Any) -> np.ndarray:
    """Convert to float64, with NaN for missing cells."""
    try:
        if isinstance(value, pd.Series | pd.DataFrame):
            return value.to_numpy(dtype=float, na_value=np.nan)
        if isinstance(value, np.ma.MaskedArray):
            return np.ma.filled(value.astype(float), np.nan)
        return np.asarray(value, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from error


def as_columns(name: str, value: Any) -> np.ndarray:
    """Convert a vector, a matrix, a DataFrame or a dict of columns to a (rows, columns) array."""
    if isinstance(value, Mapping):
        value = pd.DataFrame(value)
    array = as_numbers(name, value)
    if array.ndim not in (1, 2) or array.size == 0:
        raise ValueError(f"{name} must have one row for each observation, got shape {array.shape}.")
    return array.reshape(len(array), -1)


def column_names(value: Any, count: int, stem: str) -> list[Hashable]:
    """Return the labels that the columns came with, or number them."""
    if isinstance(value, pd.DataFrame | Mapping):
        return list(value)
    if isinstance(value, pd.Series) and value.name is not None:
        return [value.name]
    return [f"{stem}[{index}]" for index in range(count)]


def check_finite(name: str, array: np.ndarray, names: Sequence[Hashable], remedy: str) -> None:
    """Refuse missing or infinite cells, and say where they are."""
    finite = np.isfinite(array)
    if not finite.all():
        rows = ~finite.all(axis=1)
        raise ValueError(
            f"{name} has missing or infinite values in {rows.sum()} of {len(rows)} rows (first in "
            f"row {rows.argmax()}; columns: {list_names(names, ~finite.all(axis=0))}). {remedy}"
        )


def checked_columns(name: str, table: Any, stem: str) -> tuple[np.ndarray, list[Hashable]]:
    """Return a table of finite numbers as a matrix, with its columns' labels."""
    matrix = as_columns(name, table)
    names = column_names(table, matrix.shape[1], stem)
    check_finite(name, matrix, names, "Drop those rows, or fill them in.")
    return matrix, names


def check_aligned(**tables: Any) -> None:
    """Refuse tables whose rows differ in number or, for pandas objects, in their labels."""
    given = {name: table for name, table in tables.items() if table is not None}
    sizes = {name: len(table) for name, table in given.items() if not isinstance(table, Mapping)}
    if len(set(sizes.values())) > 1:
        listed = ", ".join(f"{name} has {size}" for name, size in sizes.items())
        raise ValueError(
            f"The numbers of rows differ: {listed}. Each needs one row an observation."
        )
    labelled = [item for item in given.items() if isinstance(item[1], pd.Series | pd.DataFrame)]
    for name, table in labelled[1:]:
        if not table.index.equals(labelled[0][1].index):
            raise ValueError(
                f"{labelled[0][0]} and {name} have different pandas indexes, so their rows may not "
                "match. Reindex one by the other, or pass .to_numpy() to pair rows by position."
            )


class ParameterLayout:
    """How a flat vector maps to the form in which the user holds the parameters."""

    def __init__(self, start: Any, stem: str = "theta") -> None:
        self.form = type(start) if isinstance(start, pd.Series) else dict
        self.stem = None if isinstance(start, Mapping | pd.Series) else stem
        given = dict(start.items()) if self.stem is None else {stem: start}
        if self.stem is None and len(given) < len(start):
            raise ValueError(f"Parameter labels must be distinct, got {list(start.keys())}.")
        values = {name: as_numbers(f"The start of {name}", x) for name, x in given.items()}
        self.shapes = {name: value.shape for name, value in values.items()}
        self.labels: list[Hashable] = []
        self.slices = {}
        for name, value in values.items():
            self.slices[name] = slice(len(self.labels), len(self.labels) + value.size)
            if isinstance(given[name], pd.Series):
                self.labels += [f"{name}[{label}]" for label in given[name].index]
            else:
                self.labels += element_names(name, value.shape)
        if not self.labels:
            raise ValueError("start is empty. Give a value for each parameter.")
        self.start = np.concatenate([value.ravel() for value in values.values()])
        if not np.isfinite(self.start).all():
            missing = list_names(self.labels, ~np.isfinite(self.start))
            raise ValueError(f"start must be finite, and is not for {missing}.")

    def split(self, theta: Any) -> dict[Any, Any]:
        """Cut a NumPy or PyTensor vector into variables of their own shapes."""
        return {
            name: theta[part].reshape(self.shapes[name]) if self.shapes[name] else theta[part.start]
            for name, part in self.slices.items()
        }

    def unpack(self, theta: Any) -> Any:
        """Return the parameters in the form that `start` had, sharing no memory with `theta`."""
        if self.form is not dict and isinstance(theta, np.ndarray):
            return pd.Series(theta, self.labels, copy=True)
        if self.stem is not None and len(self.shapes[self.stem]) == 1:
            return theta.copy()
        parts = self.split(theta.copy())
        return parts if self.stem is None else parts[self.stem]

    def limits(self, bounds: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and the upper bound of every scalar."""
        size = len(self.labels)
        lower, upper = np.full(size, -np.inf), np.full(size, np.inf)
        for name, part, pair in self._bounded_parts(bounds):
            shape = self.shapes.get(name, ()) if isinstance(part, slice) else ()
            try:
                for limit, value in zip((lower, upper), pair, strict=True):
                    if value is not None:
                        limit[part] = np.broadcast_to(np.asarray(value, float), shape).ravel()
            except (TypeError, ValueError) as error:
                raise ValueError(
                    f"The bounds of {name} must be a (lower, upper) pair, with None for no bound; "
                    f"got {pair!r}."
                ) from error
        if not (lower < upper).all():
            raise ValueError(
                f"The lower bound must be below the upper one for "
                f"{list_names(self.labels, ~(lower < upper))}. Bounds are (lower, upper) pairs. "
                "To fix a parameter, leave it out of start."
            )
        return lower, upper

    def _bounded_parts(self, bounds: Any) -> list[tuple[Any, Any, Any]]:
        if bounds is None:
            return []
        size = len(self.labels)
        if isinstance(bounds, Bounds):
            bounds = np.broadcast_to(np.column_stack([bounds.lb, bounds.ub]), (size, 2))
        if isinstance(bounds, Mapping):
            parts = {label: [index] for index, label in enumerate(self.labels)} | self.slices
            for name in bounds:
                if name not in parts:
                    raise ValueError(f"bounds names {name!r}, which is not in {list(parts)}.")
            return [(name, parts[name], pair) for name, pair in bounds.items()]
        if not np.iterable(bounds):
            bounds = [bounds]
        if len(bounds) == 2 and not any(map(np.iterable, bounds)):
            bounds = [bounds] * size
        if len(bounds) != size:
            raise ValueError(
                f"bounds needs a (lower, upper) pair for each of the {size} parameters, one pair "
                f"for all, or a dict of pairs; got {bounds!r}."
            )
        return [(self.labels[index], [index], pair) for index, pair in enumerate(bounds)]
