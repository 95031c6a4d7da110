"""Running blocks on an executor, and waiting for every one of them."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any

from pymc_moments.common import logger
from pymc_moments.simulation.blocks import Block, Deliver, Job, Result
from pymc_moments.simulation.functions import SimulationError, describe
from pymc_moments.simulation.pace import Pace
from pymc_moments.simulation.pools import pool_of

# Each worker has its next task at hand when it finishes one.
TASKS_PER_WORKER = 2
# Functions that pickle to more bytes than this go only to workers that ask for them.
HEAVY_PAYLOAD = 2**16
# While nothing finishes, an empty delivery this often lets the caller give up.
HEARTBEAT_SECONDS = 0.2


class Workers:
    """An executor, with what has been learned of the jobs that ran on it."""

    def __init__(self, executor: Any) -> None:
        self._pool = pool_of(executor)
        self._paces: dict[str, Pace] = defaultdict(functools.partial(Pace, self._pool.task_cost))

    def run(self, job: Job, blocks: Iterable[Block], deliver: Deliver) -> None:
        """Run all blocks, and hand over their results in the order in which they finish."""
        waiting = deque(blocks)
        while waiting:
            if lost := self._run_until_death(job, waiting, deliver):
                logger.warning("A worker died. Its simulations are run again.")
                self._recover(job, lost, deliver)

    def release(self) -> None:
        """Stop any workers of our own. A later `run` starts new ones."""
        self._pool.release()

    def _recover(self, job: Job, lost: deque[Block], deliver: Deliver) -> None:
        """Run lost blocks again. If workers die once more, find the simulation that kills them."""
        for block in [*self._run_until_death(job, lost, deliver), *lost]:
            starts = range(block.start, block.start + block.count)
            for suspect in (block.part(i, i + 1) for i in starts) if job.divisible else [block]:
                if self._run_until_death(job, deque([suspect]), deliver):
                    raise SimulationError(
                        f"Simulating {_where(job, suspect)} kills its worker every time, as a "
                        "crash in compiled code or a lack of memory would. Fix the simulator, "
                        "narrow the prior, or return NaN for such parameters."
                    )

    def _run_until_death(self, job: Job, waiting: deque[Block], deliver: Deliver) -> deque[Block]:
        """Use up `waiting`, unless a worker dies. Return the blocks that were then in flight."""
        pool, pace = self._pool, self._paces[job.token]
        tasks = pace.tasks(waiting, job.divisible, pool.count_workers)
        running: dict[Future, list[Block]] = {}
        finished: SimpleQueue[Future] = SimpleQueue()
        results: list[Result] = []

        def submit(task: list[Block], in_full: bool) -> None:
            in_full = in_full or len(job.payload or b"") <= HEAVY_PAYLOAD
            future = pool.submit(job if in_full else job.without_payload(), task)
            running[future] = task
            future.add_done_callback(finished.put)

        try:
            while True:
                room = TASKS_PER_WORKER * pool.count_workers() - len(running)
                for task in islice(tasks, max(room, 0)):
                    submit(task, in_full=False)
                # Workers are kept busy first, since a delivery may wait for the disk.
                ready, results = results, []
                deliver(ready)
                if not running:
                    return deque()
                for future in _next_finished(finished):
                    found, task = future.result(), running.pop(future)
                    if found is None:
                        submit(task, in_full=True)
                    else:
                        pace.record(found)
                        results += found
        except BaseException as error:
            unfinished: deque[Block] = deque()
            for future, task in running.items():
                if found := _result_so_far(future):
                    results += found
                else:
                    pool.cancel(future)
                    unfinished += task
            deliver(results)
            if not (pool.is_death(error) and pool.restarts):
                self._explain_death(error, job, unfinished)
                raise
            return unfinished

    def _explain_death(self, error: BaseException, job: Job, unfinished: deque[Block]) -> None:
        if self._pool.is_death(error):
            where = f", perhaps simulating {_where(job, unfinished[0])}" if unfinished else ""
            raise SimulationError(
                f"The executor gave up after a worker died{where}. executor='processes' replaces "
                "dead workers and finds the parameters that kill them. With store=, a new call "
                "goes on from here."
            ) from error


def workers_of(executor: Any) -> Workers | None:
    """Wrap a user's `executor`, unless it is None or wrapped already."""
    return executor if executor is None or isinstance(executor, Workers) else Workers(executor)


def sharing_workers[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make all of a call's simulations share its ``executor=``, and leave no workers behind."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        workers = kwargs["executor"] = workers_of(kwargs.get("executor"))
        try:
            return function(*args, **kwargs)
        finally:
            if workers is not None:
                workers.release()

    return call


def _next_finished(finished: SimpleQueue[Future]) -> list[Future]:
    """Wait briefly for one future, and take along all others that have finished."""
    futures = []
    with suppress(Empty):
        futures.append(finished.get(timeout=HEARTBEAT_SECONDS))
        while True:
            futures.append(finished.get_nowait())
    return futures


def _result_so_far(future: Future) -> list[Result] | None:
    succeeded = future.done() and not future.cancelled() and future.exception() is None
    return future.result() if succeeded else None


def _where(job: Job, block: Block) -> str:
    first = describe(job.parameter_names, block.params, 0)
    return f"at {first}" if block.count == 1 else f"a block of {block.count} starting at {first}"
