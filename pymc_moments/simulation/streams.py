"""Counter-based random streams: simulation ``i`` under one key always gets the same numbers."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

# SFC64 keeps four words of state, then one word for a spare 32-bit draw.
STATE_WORDS = 5


def new_key(rng: np.random.Generator) -> int:
    """Draw a 128-bit key that names a family of streams."""
    high, low = rng.bit_generator.random_raw(2).tolist()
    return high << 64 | low


class Streams:
    """The streams ``start`` to ``start + count`` of a key, served by one generator.

    Philox turns (key, index) into a full state for SFC64, NumPy's fastest bit generator.
    ``state[:] = starts[i]`` then switches stream, in Python or in compiled code, a hundred times
    faster than building a generator.
    """

    def __init__(self, key: int, start: int, count: int) -> None:
        words = np.random.Philox(key=key, counter=start).random_raw((count, 4))
        self.starts = np.zeros((count, STATE_WORDS), np.uint64)
        self.starts[:, :4] = words
        # The seed only serves simulators that call rng.spawn.
        bits = np.random.SFC64(words[0])
        self.rng = np.random.Generator(bits)
        memory = (ctypes.c_uint64 * STATE_WORDS).from_address(bits.ctypes.state_address)
        self.state = np.frombuffer(memory, np.uint64)
        self.state[:] = self.starts[0]

    @property
    def used(self) -> bool:
        """Whether anything was drawn from the current stream, or spawned from the generator."""
        untouched = (self.starts[:, 0] == self.state[0]).any()
        return not untouched or self.rng.bit_generator.seed_seq.n_children_spawned > 0  # type: ignore[attr-defined]

    @contextmanager
    def seeding_numpy_globally(self) -> Iterator[None]:
        """Seed NumPy's global generator from these streams, and put it back afterwards."""
        saved = np.random.get_state()  # noqa: NPY002
        np.random.seed(self.starts[0].view(np.uint32))  # noqa: NPY002
        try:
            yield
        finally:
            np.random.set_state(saved)  # noqa: NPY002
