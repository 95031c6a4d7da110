"""Counter-based random streams: simulation ``i`` under one key always gets the same numbers."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

# SFC64 keeps four words of state, then one word for a spare 32-bit draw.
STATE_WORDS = 5


def new_key(rng: np.random.Generator) -> int:
    """Draw a 128-bit key that names a family of streams."""
    high, low = rng.bit_generator.random_raw(2).tolist()
    return high << 64 | low


class _StreamSeed(ISpawnableSeedSequence):
    """Serves ``rng.spawn`` from the current stream, so that children ignore the block's bounds."""

    state: np.ndarray | None = None

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return (
            np.ones(n_words, dtype)
            if self.state is None
            else self._next().generate_state(n_words, dtype)
        )

    def spawn(self, n_children: int) -> Any:
        return self._next().spawn(n_children)

    def _next(self) -> np.random.SeedSequence:
        assert self.state is not None
        onward, seed = np.random.SeedSequence(self.state.tolist()).spawn(2)
        self.state[:4] = onward.generate_state(4, np.uint64)
        return seed


class _Engine:
    """The generators behind `Streams`. They are reused, as building them costs 100 simulations."""

    def __init__(self) -> None:
        self.philox = np.random.Philox(0)
        self._fresh = self.philox.state
        seed = _StreamSeed()
        bits = np.random.SFC64(seed)  # type: ignore[arg-type]
        self.rng = np.random.Generator(bits)
        memory = (ctypes.c_uint64 * STATE_WORDS).from_address(bits.ctypes.state_address)
        self.state = seed.state = np.frombuffer(memory, np.uint64)

    def aim(self, key: int, counter: int) -> None:
        """Put Philox where ``Philox(key=key, counter=counter)`` would start."""
        words = self._fresh["state"]
        words["key"][1], words["key"][0] = divmod(key, 2**64)
        words["counter"][0] = counter
        self.philox.state = self._fresh


_idle_engines: list[_Engine] = []


class Streams:
    """The streams ``start`` to ``start + count`` of a key, served by one generator.

    Philox turns (key, index) into a full state for SFC64, NumPy's fastest bit generator.
    ``state[:] = starts[i]`` then switches stream, in Python or in compiled code, a hundred times
    faster than building a generator.
    """

    def __init__(self, key: int, start: int, count: int, seeds_numpy: bool = False) -> None:
        self.count, self.seeds_numpy = count, seeds_numpy
        try:
            self._engine = _idle_engines.pop()
        except IndexError:
            self._engine = _Engine()
        self.rng, self.state = self._engine.rng, self._engine.state
        self._engine.aim(key, start)
        self._starts = self._next_starts(1)
        self.switch(self._starts[0])

    def __del__(self) -> None:
        _idle_engines.append(self._engine)

    @property
    def starts(self) -> np.ndarray:
        """The state at which each stream begins. A batched simulator needs only the first."""
        if len(self._starts) < self.count:
            self._starts = np.concatenate([self._starts, self._next_starts(self.count - 1)])
        return self._starts

    def _next_starts(self, count: int) -> np.ndarray:
        starts = np.zeros((count, STATE_WORDS), np.uint64)
        starts[:, :4] = self._engine.philox.random_raw((count, 4))
        return starts

    def switch(self, start: np.ndarray) -> None:
        """Go to the beginning of a stream, with NumPy's global generator too if `seeds_numpy`."""
        self.state[:] = start
        if self.seeds_numpy:
            np.random.seed(start.view(np.uint32))  # noqa: NPY002

    @property
    def used(self) -> bool:
        """Whether anything was drawn or spawned from the current stream."""
        return not (self._starts[:, 0] == self.state[0]).any()


@contextmanager
def keeping_global_generator() -> Iterator[None]:
    """Put the state of NumPy's global generator back afterwards."""
    saved = np.random.get_state()  # noqa: NPY002
    try:
        yield
    finally:
        np.random.set_state(saved)  # noqa: NPY002
