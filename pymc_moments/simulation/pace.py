"""Sizing tasks by measured time. No size changes a result, since each simulation has its stream."""

from collections import deque
from collections.abc import Callable, Iterator
from math import ceil

from pymc_moments.simulation.blocks import Block, Result

# In seconds. A crash loses the tasks in flight, so none should be much longer than this.
LONGEST_TASK = 0.5
# Workers wait for each other at the end of a request, so its last tasks are at most this long.
LAST_TASK = 0.05
# Sending a shorter task costs more than sharing out the work gains.
SHORTEST_TASK = 0.002
# A few quick simulations prove little, so a task holds at most this many times those timed.
GROWTH = 4


class Pace:
    """How long one job's simulations have lately taken, beside the seconds to hand out a task."""

    def __init__(self, task_cost: float = 0.0) -> None:
        self._task_cost = task_cost
        self._latest: deque[tuple[int, float]] = deque(maxlen=32)

    def record(self, results: list[Result]) -> None:
        """Take in the times of finished blocks."""
        self._latest.extend((len(result.statistics), result.seconds) for result in results)

    def task_size(self, left: int, n_workers: int) -> int:
        """Return the simulations for each worker's next task, out of `left` in all.

        This is factoring (Hummel, Schonberg and Flynn, 1992): each wave takes half of the work.
        """
        if not self._latest:
            return 1
        timed, seconds = map(sum, zip(*self._latest.copy(), strict=True))
        rate, share = timed / max(seconds, 1e-9), left / n_workers
        # One process hands out every task, so many workers need longer ones.
        worthwhile = 4 * n_workers * self._task_cost
        last, longest = (max(limit, worthwhile) * rate for limit in (LAST_TASK, LONGEST_TASK))
        size = share if share <= max(last, 1) else min(share / 2, longest)
        return ceil(min(max(size, int(SHORTEST_TASK * rate)), GROWTH * timed))

    def tasks(
        self, waiting: deque[Block], divisible: bool, count_workers: Callable[[], int]
    ) -> Iterator[list[Block]]:
        """Take tasks off the front of `waiting`, each sized only when it is asked for."""
        left = sum(block.count for block in waiting)
        while waiting:
            n_workers = count_workers()
            size = self.task_size(left, n_workers)
            for _ in range(n_workers):
                if task := _take(waiting, size, divisible):
                    left -= sum(block.count for block in task)
                    yield task


def _take(waiting: deque[Block], size: int, divisible: bool) -> list[Block]:
    task: list[Block] = []
    while waiting and size > 0:
        block = waiting.popleft()
        if block.count > size and divisible:
            cut = block.start + size
            waiting.appendleft(block.part(cut, block.start + block.count))
            block = block.part(block.start, cut)
        elif block.count > size and task:
            waiting.appendleft(block)
            break
        task.append(block)
        size -= block.count
    return task
