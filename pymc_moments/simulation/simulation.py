"""The one seam for simulation: a batch of parameters in, an array of statistics out."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from pymc_moments.common import warn
from pymc_moments.simulation.functions import UserFunctions
from pymc_moments.simulation.layout import Layout
from pymc_moments.simulation.marks import is_batched
from pymc_moments.simulation.streams import Streams

# A block's data stay near the processor's cache, yet many rows share the cost of a NumPy call.
BLOCK_ELEMENTS = 2**18
BLOCK_ROWS = 4096
# A simulator may skip its draws now and then, so judge `rng` unused only after this many.
ROWS_TO_JUDGE_RNG = 50


@dataclass(frozen=True)
class Block:
    """Simulations ``start`` to ``start + count`` of a request. It can run in any process."""

    params: list[np.ndarray]
    key: int
    start: int
    count: int
    seed_globally: bool

    def run(self, functions: UserFunctions, layout: Layout) -> tuple[np.ndarray, bool]:
        """Return the statistics, and whether the simulator drew from its generator."""
        streams = Streams(self.key, self.start, self.count)
        with streams.seeding_numpy_globally() if self.seed_globally else nullcontext():
            return functions.run(self.params, streams, layout), streams.used


class Simulation:
    """A simulator and summary, bound to the observed statistics.

    Parameters
    ----------
    functions : UserFunctions
        The simulator and the summary.
    layout : Layout
        What the summary returns.
    observed : ndarray
        The observed statistics, all finite.
    data_size : int
        The number of values in a data set, which bounds the size of a block.
    executor : optional
        Where blocks run. By default, in this process.

    Attributes
    ----------
    n_simulations, n_failed : int
        Running counts.
    """

    def __init__(
        self,
        functions: UserFunctions,
        layout: Layout,
        observed: np.ndarray,
        data_size: int,
        executor: Any = None,
    ) -> None:
        if observed.size == 0:
            raise ValueError("The observed data have no statistics. Return at least one number.")
        bad = [n for n, value in zip(layout.names, observed, strict=True) if not np.isfinite(value)]
        if bad:
            raise ValueError(
                f"The observed statistics {bad[:10]} are not finite. If the data have missing "
                "cells, give a summary that skips them, such as np.nanmean."
            )
        self.functions = functions
        self.layout = layout
        self.observed = observed
        self.data_size = data_size
        self.executor = executor
        self.n_simulations = 0
        self.n_failed = 0
        self._rng_is_used = False
        self._warned_of_rng = False

    @property
    def names(self) -> tuple[str, ...]:
        """The label of each statistic."""
        return self.layout.names

    def run(
        self, params: Sequence[np.ndarray], rows: int, key: int, repeats: int = 1
    ) -> np.ndarray:
        """Simulate `repeats` data sets for each of `rows` parameter values.

        Parameters
        ----------
        params : sequence of ndarray
            The simulator's parameters, each with a leading axis of length `rows`.
        rows : int
            The number of parameter values.
        key : int
            Names the random numbers: the same key gives the same ones.
        repeats : int
            Data sets for each row.

        Returns
        -------
        ndarray of shape (rows, repeats, statistics)
            A failed simulation is NaN throughout.
        """
        statistics = np.empty((rows * repeats, len(self.names)))
        for block in self._blocks(params, rows, key, repeats):
            result, used_rng = block.run(self.functions, self.layout)
            statistics[block.start : block.start + block.count] = result
            self._rng_is_used |= used_rng
        self._count(statistics)
        return statistics.reshape(rows, repeats, len(self.names))

    def _blocks(
        self, params: Sequence[np.ndarray], rows: int, key: int, repeats: int
    ) -> Iterator[Block]:
        total = rows * repeats
        row_size = self.data_size + sum(prod(param.shape[1:]) for param in params)
        longest = int(np.clip(BLOCK_ELEMENTS // max(row_size, 1), 1, BLOCK_ROWS))
        if not is_batched(self.functions.simulator) and not self._rng_is_used:
            longest = min(longest, 64)  # `used` speaks for a block's last row only
        n_blocks = -(-total // longest)
        for index in range(n_blocks):
            start, stop = total * index // n_blocks, total * (index + 1) // n_blocks
            source = slice(start, stop) if repeats == 1 else np.arange(start, stop) // repeats
            chosen = [param[source] for param in params]
            yield Block(chosen, key, start, stop - start, not self._rng_is_used)

    def _count(self, statistics: np.ndarray) -> None:
        self.n_simulations += len(statistics)
        finite = np.isfinite(statistics)
        if not finite.all():
            failed = ~finite.all(axis=1)
            statistics[failed] = np.nan
            self.n_failed += int(failed.sum())
        unused = not self._rng_is_used and self.n_simulations - self.n_failed >= ROWS_TO_JUDGE_RNG
        if unused and not self._warned_of_rng:
            self._warned_of_rng = True
            warn(
                "The simulator leaves its first argument, rng, unused. Draw from it, as in "
                "rng.normal(...), so that random_seed decides the result."
            )
