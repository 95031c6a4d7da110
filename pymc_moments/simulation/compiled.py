"""Loops over numba functions, in compiled code.

Each returns an empty array if a result changes shape, which leaves that block to Python.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import overload


def _row(arrays: tuple[np.ndarray, ...], index: int) -> tuple[Any, ...]:
    return tuple(array[index] for array in arrays)


@overload(_row)
def _compiled_row(arrays, index):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    if len(arrays) == 0:
        return lambda arrays, index: ()
    return lambda arrays, index: (arrays[0][index],) + _row(arrays[1:], index)  # noqa: RUF005


@numba.njit
def unchanged(data: Any) -> Any:
    """Stand in for a summary that is absent, or that Python will apply."""
    return data


@numba.njit(inline="always")
def _store(table: np.ndarray, index: int, result: np.ndarray) -> None:
    # An explicit loop compiles several seconds faster than slice assignment.
    for column, value in enumerate(result.flat):
        table[index, column] = value


@numba.njit(nogil=True)
def simulate_rows(
    simulator: Callable[..., Any],
    summary: Callable[..., Any],
    rng: np.random.Generator,
    state: np.ndarray,
    starts: np.ndarray,
    params: tuple[np.ndarray, ...],
    extra: tuple[Any, ...],
) -> np.ndarray:
    """Simulate and summarise each row of `params` on its own stream."""
    for index in range(len(starts)):
        for word in range(len(state)):
            state[word] = starts[index, word]
        result = np.asarray(summary(simulator(rng, *(_row(params, index) + extra))))
        if index == 0:
            shape = result.shape
            table = np.empty((len(starts), result.size), result.dtype)
        if result.shape != shape:
            return table[:0].reshape((0,) + shape)  # noqa: RUF005
        _store(table, index, result)
    return table.reshape((len(starts),) + shape)  # noqa: RUF005


@numba.njit(nogil=True)
def summarise_rows(summary: Callable[..., Any], data: np.ndarray) -> np.ndarray:
    """Summarise each data set of a batch."""
    for index in range(len(data)):
        result = np.asarray(summary(data[index]))
        if index == 0:
            shape = result.shape
            table = np.empty((len(data), result.size), result.dtype)
        if result.shape != shape:
            return table[:0].reshape((0,) + shape)  # noqa: RUF005
        _store(table, index, result)
    return table.reshape((len(data),) + shape)  # noqa: RUF005
