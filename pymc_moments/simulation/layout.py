"""Turning whatever a summary returns into one labelled vector."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import pandas as pd

type Shape = tuple[int, ...]


class ShapeMismatch(ValueError):
    """A user function returned something of the wrong shape. ``catch`` never hides this."""


def element_names(name: str, shape: Shape) -> list[str]:
    """Label each element of an array as ArviZ does: ``a``, or ``a[0]``, ``a[1]`` and so on."""
    if shape == ():
        return [name]
    return [f"{name}[{', '.join(map(str, index))}]" for index in np.ndindex(shape)]


def scalar_columns(values: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """Give each element of some (rows, ...) arrays a labelled column."""
    return pd.DataFrame(
        np.hstack([array.reshape(len(array), -1) for array in values.values()], dtype=float),
        columns=[label for name, v in values.items() for label in element_names(name, v.shape[1:])],
    )


def as_numbers(value: Any) -> np.ndarray:
    """Convert a summary's value to floats. Masked cells are NaN; mixed lists are joined."""
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(float), np.nan)
    try:
        return np.asarray(value, dtype=float)
    except (TypeError, ValueError) as error:
        if isinstance(value, list | tuple):
            return np.concatenate([as_numbers(part).ravel() for part in value])
        raise ShapeMismatch(
            f"Statistics must be numbers, got {value!r:.200}. Give a summary that returns a "
            "scalar, an array or a dict of named values."
        ) from error


def check_batch_axis(shape: Shape, size: int, role: str) -> None:
    """Refuse the result of a batched function that lacks the leading batch axis."""
    if shape[:1] != (size,):
        raise ShapeMismatch(
            f"The batched {role} got a batch of {size} and returned shape {shape}. Expected "
            f"shape ({size}, ...): with @pmm.batched, simulator(rng, *params), summary(data) and "
            "their results all have a leading batch axis. Keep that axis, or remove the mark."
        )


def _significant(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


@dataclass(frozen=True)
class Layout:
    """The parts of a summary's result, as found on the observed data.

    Attributes
    ----------
    keys : tuple or None
        The keys of a dict result.
    shapes : tuple of shapes
        The shape of each value, without a batch axis.
    names : tuple of str
        One label for each statistic.
    """

    keys: tuple[Any, ...] | None
    shapes: tuple[Shape, ...]
    names: tuple[str, ...]

    @classmethod
    def of(cls, result: Any, batched: bool, names: Sequence[str] | None = None) -> "Layout":
        """Read the layout off one result, which is a batch of one if `batched`."""
        keys = tuple(result) if isinstance(result, Mapping) else None
        shapes = [
            as_numbers(part).shape for part in ([result] if keys is None else result.values())
        ]
        if batched:
            for shape in shapes:
                check_batch_axis(shape, 1, "summary")
            shapes = [shape[1:] for shape in shapes]
        if isinstance(result, pd.Series) and not batched and result.index.inferred_type == "string":
            names = list(result.index)
        if names is None or len(names) != sum(map(prod, shapes)):
            stems = ["statistic"] if keys is None else map(str, keys)
            names = [
                name
                for stem, shape in zip(stems, shapes, strict=True)
                for name in element_names(stem, shape)
            ]
        return cls(keys, tuple(shapes), tuple(names))

    def flatten(self, result: Any, batch: int | None = None) -> np.ndarray:
        """Return the statistics of one result, or the (batch, statistics) array of a batch."""
        lead = () if batch is None else (batch,)
        columns = []
        for part, expected in zip(self._parts(result), self.shapes, strict=True):
            values = as_numbers(part)
            if batch is not None:
                check_batch_axis(values.shape, batch, "summary")
            found = values.shape[len(lead) :]
            if found != expected and _significant(found) != _significant(expected):
                if found == () and np.isnan(values).all():  # a bare NaN reports a failure
                    return np.full((*lead, len(self.names)), np.nan)
                raise ShapeMismatch(
                    f"The statistics of a simulation have shape {found}, but those of the observed "
                    f"data have shape {expected}. Give a summary whose shape is the same for every "
                    "data set."
                )
            columns.append(values.reshape(*lead, -1))
        return columns[0] if len(columns) == 1 else np.concatenate(columns, axis=-1)

    def _parts(self, result: Any) -> list[Any]:
        if self.keys is None:
            return [result]
        if isinstance(result, Mapping) and result.keys() == set(self.keys):
            return [result[key] for key in self.keys]
        if isinstance(result, float) and np.isnan(result):
            return [result] * len(self.keys)
        found = list(result) if isinstance(result, Mapping) else type(result).__name__
        raise ShapeMismatch(
            f"The summary of a simulation gave {found}, but that of the observed data has the keys "
            f"{list(self.keys)}. Return the same keys for every data set."
        )
