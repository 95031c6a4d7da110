"""Calling a user's simulator and summary, of whatever kind, on one block of parameters."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd
from numba.core.errors import NumbaError
from numba.extending import is_jitted

from pymc_moments.simulation import compiled
from pymc_moments.simulation.layout import Layout, Shape, ShapeMismatch, check_batch_axis
from pymc_moments.simulation.marks import is_batched
from pymc_moments.simulation.streams import Streams

type Catch = type[Exception] | Sequence[type[Exception]]


class SimulationError(RuntimeError):
    """The simulator or the summary raised. The message shows the parameter values.

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_moments as pmm
    >>> with pm.Model():
    ...     mu = pm.Normal("mu")
    ...     y = pmm.ABC("y", lambda rng, mu: rng.poisson(mu), mu, observed=1, epsilon=0)
    ...     pmm.log_likelihood({"mu": -1.0})
    Traceback (most recent call last):
    pymc_moments.simulation.functions.SimulationError: Simulating at mu=-1.0 raised ...
    """


def takes_size(simulator: Callable[..., Any], names: Sequence[str]) -> bool:
    """Check a simulator's signature, and tell whether it wants ``pm.Simulator``'s ``size``."""
    expected = f"simulator({', '.join(['rng', *names])})"
    if not callable(simulator):
        raise TypeError(f"The simulator must be a function {expected}, got {simulator!r}.")
    try:
        signature = inspect.signature(getattr(simulator, "py_func", simulator))
    except ValueError:  # some built-in callables have no signature
        return False
    spare = list(signature.parameters.values())[len(names) + 1 :]
    # A size with a default of its own is the user's choice of length.
    wanted = bool(spare) and spare[0].name == "size" and spare[0].default in (None, signature.empty)
    try:
        signature.bind(*range(1 + len(names) + wanted))
    except TypeError:
        raise TypeError(
            f"The simulator has the signature {signature}, but will be called as {expected}. Its "
            "first argument is a NumPy Generator, followed by one for each parameter and, "
            "optionally, size."
        ) from None
    return wanted


@dataclass
class UserFunctions:
    """A simulator and a summary, each plain, batched or compiled by numba.

    Attributes
    ----------
    parameter_names : tuple of str
        Labels of the simulator's parameters, for messages.
    size : shape or None
        The trailing argument of a simulator that wants one.
    keeps_pandas : bool
        Whether the summary sees pandas objects. It must see the same kind for observed and
        simulated data, since ``Series.var()`` and ``ndarray.var()`` differ.
    labels : tuple of str, optional
        Names for data that are their own statistics.
    """

    simulator: Callable[..., Any]
    summary: Callable[..., Any] | None
    parameter_names: tuple[str, ...]
    catch: tuple[type[Exception], ...] = ()
    size: Shape | None = None
    keeps_pandas: bool = False
    labels: tuple[str, ...] | None = None
    _compiles: bool = field(default=True, init=False, repr=False)

    @classmethod
    def checked(
        cls,
        simulator: Callable[..., Any],
        summary: Callable[..., Any] | None,
        parameter_names: Sequence[str],
        catch: Catch,
        data_shape: Shape,
    ) -> "UserFunctions":
        """Validate a user's arguments."""
        if summary is not None and not callable(summary):
            raise TypeError(f"summary must be a function summary(data) or None, got {summary!r}.")
        kinds = tuple(catch) if isinstance(catch, list | tuple) else (catch,)
        if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
            raise TypeError(f"catch must hold exception types such as ValueError, got {catch!r}.")
        size = data_shape if takes_size(simulator, parameter_names) else None
        return cls(simulator, summary, tuple(parameter_names), kinds, size)  # type: ignore[arg-type]

    def observe(self, data: Any) -> tuple[Layout, np.ndarray]:
        """Summarise one data set, leaving it unharmed. Return the layout and the statistics."""
        batched = is_batched(self.summary)
        result = copy.deepcopy(data)
        if self.summary is not None:
            with np.errstate(all="ignore"):
                result = self.summary(np.asarray(result)[None] if batched else result)
        layout = Layout.of(result, batched, getattr(self.summary, "names", self.labels))
        return layout, layout.flatten(result, 1 if batched else None).ravel()

    def simulate_one(self, params: Sequence[np.ndarray], streams: Streams) -> Any:
        """Return one raw data set, for parameters without a batch axis."""
        batch = [np.array(param)[None] for param in params]
        if is_batched(self.simulator):
            return self._simulate_batch(batch, 1, streams)[0]
        extra = () if self.size is None else (self.size,)
        return self.simulator(streams.rng, *(param[0] for param in batch), *extra)

    def run(self, params: Sequence[np.ndarray], streams: Streams, layout: Layout) -> np.ndarray:
        """Return the (rows, statistics) array of a block. Caught failures are rows of NaN."""
        count = streams.count
        # Overflow shows up as a counted failure; NumPy's warnings would only repeat that.
        with np.errstate(all="ignore"):
            if is_batched(self.simulator):
                return self._run_batched(params, streams, layout)
            if is_jitted(self.simulator) and self._compiles:
                statistics = self._run_compiled(params, streams, layout)
                if statistics is not None:
                    return statistics
            extra = [] if self.size is None else [repeat(self.size, count)]
            rows = zip(repeat(streams.rng, count), *_copies(params), *extra, strict=True)
            state, simulator = streams.state, self.simulator

            def simulate(start: np.ndarray) -> Any:
                state[:] = start
                return simulator(*next(rows))

            def seed_and_simulate(start: np.ndarray) -> Any:
                streams.switch(start)
                return simulator(*next(rows))

            data_sets = map(seed_and_simulate if streams.seeds_numpy else simulate, streams.starts)
            return self._summarise(data_sets, count, params, layout)

    def _simulate_batch(self, params: Sequence[np.ndarray], count: int, streams: Streams) -> Any:
        extra = () if self.size is None else ((count, *self.size),)
        data = self.simulator(streams.rng, *_copies(params), *extra)
        if not isinstance(data, list):  # a list holds ragged data sets
            data = np.asarray(data)
        check_batch_axis(getattr(data, "shape", None) or _length(data), count, "simulator")
        return data

    def _run_batched(
        self, params: Sequence[np.ndarray], streams: Streams, layout: Layout
    ) -> np.ndarray:
        count = streams.count
        try:
            data = self._simulate_batch(params, count, streams)
        except ShapeMismatch:
            raise
        except Exception as error:
            # Only single rows can show which parameters are at fault.
            def simulate(row: int) -> Any:
                streams.switch(streams.starts[row])
                return self._simulate_batch([p[row : row + 1] for p in params], 1, streams)[0]

            statistics = self._summarise(map(simulate, range(count)), count, params, layout)
            if isinstance(error, self.catch):
                return statistics
            raise SimulationError(
                f"The batched simulator raised {error!r} on a batch of {count}, starting at "
                f"{describe(self.parameter_names, params, 0)}, but not on single rows. In "
                "simulator(rng, *params), every parameter and the result must have a leading batch "
                "axis."
            ) from error
        return self._summarise_batch(data, params, layout)

    def _run_compiled(
        self, params: Sequence[np.ndarray], streams: Streams, layout: Layout
    ) -> np.ndarray | None:
        """Return None where the Python loop must take over; it gets the same streams."""
        fused = is_jitted(self.summary)
        try:
            table = compiled.simulate_rows(
                self.simulator,
                self.summary if fused else compiled.unchanged,
                streams.rng,
                streams.state,
                streams.starts,
                tuple(_copies(params)),
                () if self.size is None else (self.size,),
            )
        except Exception as error:
            self._compiles = not isinstance(error, NumbaError)
            return None
        if len(table) == 0:
            return None
        return (
            layout.flatten(table, len(table))
            if fused
            else self._summarise_batch(table, params, layout)
        )

    def _summarise_batch(
        self, data: Any, params: Sequence[np.ndarray], layout: Layout
    ) -> np.ndarray:
        count = len(data)
        if isinstance(data, np.ndarray) and data.dtype != object:
            if self.summary is None:
                return layout.flatten(data, count)
            if is_batched(self.summary) or (is_jitted(self.summary) and self._compiles):
                try:
                    # With `catch`, rows may be tried again, so the first try must not alter them.
                    given = data.copy() if self.catch else data
                    if is_batched(self.summary):
                        return layout.flatten(self.summary(given), count)
                    if len(table := compiled.summarise_rows(self.summary, given)):
                        return layout.flatten(table, count)
                except ShapeMismatch:
                    raise
                except Exception as error:
                    self._compiles &= not isinstance(error, NumbaError)
        return self._summarise_each(iter(data), count, params, layout)

    def _summarise(
        self, data_sets: Any, count: int, params: Sequence[np.ndarray], layout: Layout
    ) -> np.ndarray:
        """Summarise data sets that are simulated as the iterator advances."""
        if not is_batched(self.summary):
            return self._summarise_each(data_sets, count, params, layout)
        collected = {}
        for row in range(count):
            try:
                collected[row] = np.array(next(data_sets))
            except Exception as error:
                self.excuse(error, params, row)
        statistics = np.full((count, len(layout.names)), np.nan)
        by_shape: dict[Shape, list[int]] = {}
        for row, data in collected.items():
            by_shape.setdefault(data.shape, []).append(row)
        for rows in by_shape.values():
            batch = np.array([collected[row] for row in rows])
            statistics[rows] = self._summarise_batch(batch, [p[rows] for p in params], layout)
        return statistics

    def _summarise_each(
        self, data_sets: Any, count: int, params: Sequence[np.ndarray], layout: Layout
    ) -> np.ndarray:
        statistics = np.full((count, len(layout.names)), np.nan)
        summary, batched = self.summary, is_batched(self.summary)
        usual_shape = None if batched or layout.keys else layout.shapes[0]
        if usual_shape is not None and len(usual_shape) > 1:
            usual_shape = None
        for row in range(count):
            try:
                result = next(data_sets)
                if type(result) is not np.ndarray:
                    result = self._like_observed(result)
                if summary is not None:
                    result = summary(np.asarray(result)[None] if batched else result)
                if type(result) in (np.ndarray, np.float64) and result.shape == usual_shape:
                    statistics[row] = result
                else:
                    statistics[row] = layout.flatten(result, 1 if batched else None)
            except Exception as error:
                self.excuse(error, params, row)
        return statistics

    def _like_observed(self, data: Any) -> Any:
        if isinstance(data, pd.Series | pd.DataFrame) and not self.keeps_pandas:
            return data.to_numpy()
        return data

    def excuse(self, error: Exception, params: Sequence[np.ndarray], row: int) -> None:
        """Let a failure count as an outcome if the user asked for that; otherwise raise."""
        if isinstance(error, ShapeMismatch):
            raise error
        if not isinstance(error, self.catch):
            kind, where = type(error).__name__, describe(self.parameter_names, params, row)
            raise SimulationError(
                f"Simulating at {where} raised {kind}: {error}\nFix "
                f"simulator({', '.join(['rng', *self.parameter_names])}) or the summary, narrow "
                f"the prior, or pass catch={kind} to count such simulations as failures."
            ) from error


def describe(names: Sequence[str], params: Sequence[np.ndarray], row: int) -> str:
    """Show one row of parameters, for a message."""
    with np.printoptions(threshold=30):
        pairs = zip(names, params, strict=True)
        return ", ".join(f"{name}={values[row]}" for name, values in pairs)


def _copies(params: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Copy the parameters, because a simulator may change its arguments."""
    return [param.copy() for param in params]


def _length(data: Any) -> Shape:
    return (len(data),) if isinstance(data, list) else ()
