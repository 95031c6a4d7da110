"""The one seam for simulation: a batch of parameters in, an array of statistics out."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from pymc_moments.common import check_count, logger, warn
from pymc_moments.simulation.blocks import Block, Deliver, Job, Result
from pymc_moments.simulation.functions import UserFunctions
from pymc_moments.simulation.layout import Layout
from pymc_moments.simulation.marks import is_batched
from pymc_moments.simulation.pace import Pace
from pymc_moments.simulation.store import Request
from pymc_moments.simulation.streams import keeping_global_generator
from pymc_moments.simulation.workers import workers_of

# A block's data stay near the processor's cache, yet many rows share the cost of a NumPy call.
BLOCK_ELEMENTS = 2**17
BLOCK_ROWS = 4096
# A simulator may skip its draws now and then, so judge `rng` unused only after this many.
ROWS_TO_JUDGE_RNG = 50
# A batched simulator's block that takes more seconds than this holds up workers and stores.
SLOW_BLOCK = 2.0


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
        self.workers = workers_of(executor)
        self.n_simulations = 0
        self.n_failed = 0
        self._rng_is_used = False
        self._n_succeeded_here = 0
        self._warned_of_rng = False
        self._is_batched = is_batched(functions.simulator)
        stated = getattr(functions.simulator, "block_size", None) if self._is_batched else None
        self._block_size = None if stated is None else check_count("block_size", stated)
        self._may_advise_blocks = self._is_batched and stated is None
        self._pace = Pace()
        self._job: Job | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """The label of each statistic."""
        return self.layout.names

    def run(
        self,
        params: Sequence[np.ndarray],
        rows: int,
        key: int,
        repeats: int = 1,
        stored: Request | None = None,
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
        stored : Request, optional
            Supplies the simulations that an earlier run finished, and keeps the others.

        Returns
        -------
        ndarray of shape (rows, repeats, statistics)
            A failed simulation is NaN throughout.
        """
        whole = Block(list(params), key, 0, rows * repeats, repeats, not self._rng_is_used)
        statistics = (
            np.empty((whole.count, len(self.names))) if stored is None else stored.statistics
        )
        n_replayed = 0 if stored is None else int(stored.done.sum())

        def deliver(results: list[Result]) -> None:
            for start, found, used_rng, seconds in results:
                statistics[start : start + len(found)] = found
                self._rng_is_used |= used_rng
                if seconds > SLOW_BLOCK and (self.workers or stored):
                    self._advise_blocks(len(found), seconds)
            if stored is not None:
                stored.save(results)

        blocks = self._blocks(whole) if stored is None else self._missing(whole, stored.done)
        if self.workers is not None:
            self.workers.run(self._as_job(), blocks, deliver)
        else:
            with keeping_global_generator() if whole.seeds_numpy else nullcontext():
                self._run_here(blocks, deliver, paced=stored is not None)
        self._count(statistics, n_replayed)
        return statistics.reshape(rows, repeats, len(self.names))

    def _run_here(self, blocks: Iterator[Block], deliver: Deliver, paced: bool) -> None:
        """Run blocks in this process: whole, or in tasks short enough to be worth storing."""
        if paced:
            tasks = self._pace.tasks(deque(blocks), not self._is_batched, lambda: 1)
        else:
            tasks = ([block] for block in blocks)
        for task in tasks:
            if self._rng_is_used and task[0].seeds_numpy:
                task = [replace(block, seeds_numpy=False) for block in task]
            results = [block.run(self.functions, self.layout) for block in task]
            if paced:
                self._pace.record(results)
            deliver(results)

    def _as_job(self) -> Job:
        if self._job is None:
            contents = (self.functions, self.layout)
            self._job = Job(contents, self.functions.parameter_names, not self._is_batched)
        return self._job

    def _blocks(self, whole: Block) -> Iterator[Block]:
        """Cut a request evenly. A batched simulator's blocks follow from its size alone."""
        row_size = self.data_size + sum(prod(param.shape[1:]) for param in whole.params)
        longest = self._block_size or min(max(BLOCK_ELEMENTS // max(row_size, 1), 1), BLOCK_ROWS)
        if not self._is_batched and not self._rng_is_used:
            longest = min(longest, 64)  # `used` speaks for a block's last row only
        total, n_blocks = whole.count, -(-whole.count // longest)
        for index in range(n_blocks):
            yield whole.part(total * index // n_blocks, total * (index + 1) // n_blocks)

    def _missing(self, whole: Block, done: np.ndarray) -> Iterator[Block]:
        """Return the blocks, or the parts of them, that have not finished."""
        for block in self._blocks(whole):
            found = done[block.start : block.start + block.count]
            cuts = [] if self._is_batched else (np.flatnonzero(np.diff(found)) + 1).tolist()
            for start, stop in pairwise([0, *cuts, block.count]):
                if not found[start:stop].all():
                    yield block.part(block.start + start, block.start + stop)

    def _advise_blocks(self, count: int, seconds: float) -> None:
        if self._may_advise_blocks and count > 1:
            self._may_advise_blocks = False
            logger.warning(
                "The batched simulator took %.0f s for a block of %d, which workers cannot share "
                "and a crash would lose. Consider @pmm.batched(block_size=%d).",
                *(seconds, count, max(count / seconds / 10, 1)),
            )

    def _count(self, statistics: np.ndarray, n_replayed: int) -> None:
        finite, n_failed = np.isfinite(statistics), 0
        if not finite.all():
            failed = ~finite.all(axis=1)
            statistics[failed] = np.nan
            n_failed = int(failed.sum())
        self.n_simulations += len(statistics)
        self.n_failed += n_failed
        self._n_succeeded_here += max(len(statistics) - n_failed - n_replayed, 0)
        unused = not self._rng_is_used and self._n_succeeded_here >= ROWS_TO_JUDGE_RNG
        if unused and not self._warned_of_rng:
            self._warned_of_rng = True
            warn(
                "The simulator leaves its first argument, rng, unused. Draw from it, as in "
                "rng.normal(...), so that random_seed decides the result."
            )
