"""Pieces of a request for simulations, in a form that can run in any process."""

import importlib
import io
import os
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from pymc_moments.simulation.functions import UserFunctions
from pymc_moments.simulation.layout import Layout
from pymc_moments.simulation.streams import Streams

MOST_LOADED_JOBS = 16
# What this process has unpickled as a worker, by token.
_loaded: dict[str, tuple[UserFunctions, Layout]] = {}


def without_copies(param: np.ndarray) -> np.ndarray:
    """Reduce a parameter that is broadcast over the rows to its one row."""
    return param[:1] if param.strides[0] == 0 else param


@cache
def _keep_memory_between_blocks() -> None:
    """Stop glibc from handing a simulator's arrays back to the system after every block.

    Freeing one large array raises the size at which it does so. Without this, page faults can
    double the time of a fast batched simulator.
    """
    np.empty(2**21)


class Result(NamedTuple):
    """The statistics of a block, whether the simulator drew from its generator, and its time."""

    start: int
    statistics: np.ndarray
    used_rng: bool
    seconds: float


@dataclass(frozen=True)
class Block:
    """Simulations ``start`` to ``start + count`` of a request.

    Attributes
    ----------
    params : list of ndarray
        The parameter rows that they use. Simulation ``i`` uses the request's row ``i // repeats``.
    seeds_numpy : bool
        Whether to seed NumPy's global generator too, for a simulator that may ignore its own.
    """

    params: list[np.ndarray]
    key: int
    start: int
    count: int
    repeats: int
    seeds_numpy: bool

    def part(self, start: int, stop: int) -> "Block":
        """Return simulations `start` to `stop` of the request."""
        first = self.start // self.repeats
        rows = slice(start // self.repeats - first, (stop - 1) // self.repeats + 1 - first)
        params = [param[rows] for param in self.params]
        return Block(params, self.key, start, stop - start, self.repeats, self.seeds_numpy)

    def arguments(self) -> list[np.ndarray]:
        """Return the parameters with one row for each simulation."""
        if self.repeats == 1:
            return self.params
        rows = (np.arange(self.count) + self.start % self.repeats) // self.repeats
        return [param[rows] for param in self.params]

    def run(self, functions: UserFunctions, layout: Layout) -> Result:
        """Simulate and summarise."""
        _keep_memory_between_blocks()
        began = time.perf_counter()
        streams = Streams(self.key, self.start, self.count, self.seeds_numpy)
        statistics = functions.run(self.arguments(), streams, layout)
        return Result(self.start, statistics, streams.used, time.perf_counter() - began)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"params": [(without_copies(p), p.shape) for p in self.params]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, params=[np.broadcast_to(*pair) for pair in state["params"]])


@dataclass
class Job:
    """A simulator and summary on their way to workers.

    They are pickled only if they leave the process, and then once, by cloudpickle. So closures and
    notebook functions reach any kind of worker, and threads can run what cannot be pickled.

    Attributes
    ----------
    contents, payload : optional
        The functions with their layout, and the same as bytes.
    divisible : bool
        Whether a block may be cut anywhere without changing its results.
    """

    contents: tuple[UserFunctions, Layout] | None
    parameter_names: tuple[str, ...]
    divisible: bool
    payload: bytes | None = field(default=None, repr=False)
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    home: int = field(default_factory=os.getpid)

    def run(self, blocks: list[Block]) -> list[Result] | None:
        """Run blocks on a worker. Return None if it needs the payload first."""
        contents = self.contents or self._load()
        if contents is None:
            return None
        if os.getpid() == self.home:  # threads would reseed each other, and the user's program
            blocks = [replace(block, seeds_numpy=False) for block in blocks]
        else:  # forked workers would otherwise all draw the same global numbers
            Streams(blocks[0].key, blocks[0].start, 1, seeds_numpy=True)
        return [block.run(*contents) for block in blocks]

    def without_payload(self) -> "Job":
        """Return a light stand-in, for workers that have run this job before."""
        return replace(self, contents=None, payload=None)

    def _load(self) -> tuple[UserFunctions, Layout] | None:
        contents = _loaded.get(self.token)
        if contents is None and self.payload is not None:
            contents = _loaded[self.token] = cloudpickle.loads(self.payload)
            for token in list(_loaded)[:-MOST_LOADED_JOBS]:
                _loaded.pop(token, None)
        return contents

    def pack(self) -> None:
        """Pickle the functions, unless that is done."""
        if self.payload is None and self.contents is not None:
            self.payload = _pickled(self.contents)

    def __getstate__(self) -> dict[str, Any]:
        self.pack()
        return self.__dict__ | {"contents": None}


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle fails on packages that put a subclass in their module's place, like msprime.
        if isinstance(value, ModuleType) and type(value) is not ModuleType:
            return importlib.import_module, (value.__name__,)
        return super().reducer_override(value)


def _pickled(contents: tuple[UserFunctions, Layout]) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file).dump(contents)
    except Exception as error:
        raise TypeError(
            f"The simulator or summary cannot be sent to another process: {error}. Open files, "
            "locks and connections inside the simulator, or use a ThreadPoolExecutor."
        ) from error
    return file.getvalue()


type Deliver = Callable[[list[Result]], None]
