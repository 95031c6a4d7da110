"""The kinds of executor that a user may give, behind one small interface."""

import numbers
import os
import signal
import sys
import threading
import time
from concurrent.futures import BrokenExecutor, Executor, Future
from typing import Any

from pymc_moments.common import check_count
from pymc_moments.simulation.blocks import Block, Job

# Assumed of an executor that does not tell. Too many only makes tasks smaller than they need be.
UNKNOWN_WORKERS = 64
# Our own workers leave after this many idle seconds, should nobody dismiss them.
IDLE_SECONDS = 300
THREAD_LIMITS = [f"{name}_NUM_THREADS" for name in ("OMP", "OPENBLAS", "MKL", "NUMBA")]


class Pool:
    """A user's ``concurrent.futures.Executor``, which stays theirs to shut down.

    Attributes
    ----------
    restarts : bool
        Whether new workers take the place of ones that have died.
    task_cost : float
        Roughly the seconds that this process spends on each task.
    """

    restarts = False
    task_cost = 0.0003

    def __init__(self, executor: Any) -> None:
        self._executor = executor

    def count_workers(self) -> int:
        """Return how many tasks can run at once."""
        # The standard library has no public name for this; mpi4py has the second.
        counts = (getattr(self._executor, name, None) for name in ("_max_workers", "num_workers"))
        return next((n for n in counts if isinstance(n, int) and n > 0), UNKNOWN_WORKERS)

    def submit(self, job: Job, task: list[Block]) -> Future:
        """Start a task."""
        return self._executor.submit(Job.run, job, task)

    def cancel(self, future: Future) -> None:
        """Drop a task that has not started."""
        future.cancel()

    def is_death(self, error: BaseException) -> bool:
        """Tell whether a task failed because its worker died."""
        return isinstance(error, BrokenExecutor)

    def release(self) -> None:
        """Stop whatever workers we have started."""


class DaskPool(Pool):
    """A Dask client. Its scheduler runs the tasks of a dead worker again."""

    task_cost = 0.004

    def __init__(self, client: Any) -> None:
        super().__init__(client.get_executor(pure=False))
        self._client = client
        self._count, self._counted_at = 1, -float("inf")

    def count_workers(self) -> int:
        """Ask the scheduler, at most once a second, since workers come and go."""
        if time.monotonic() > self._counted_at + 1:
            self._count = max(sum(self._client.nthreads().values()), 1)
            self._counted_at = time.monotonic()
        return self._count

    def submit(self, job: Job, task: list[Block]) -> Future:
        """Start a task."""
        job.pack()  # Dask would bury the message of a failure
        return super().submit(job, task)

    def is_death(self, error: BaseException) -> bool:
        """Tell whether the scheduler has given up on a task that kills its workers."""
        return isinstance(error, sys.modules["distributed"].KilledWorker)


class LocalPool(Pool):
    """Processes of our own, started when first needed.

    Loky starts fresh interpreters, because forking is unsafe after JAX or numba have run threads.
    Unlike the standard library, it does not run the user's script again in each of them.
    """

    restarts = True

    def __init__(self, n_workers: int | None) -> None:
        import loky

        super().__init__(None)
        self._n_workers = n_workers or loky.cpu_count()
        threads = str(max(loky.cpu_count() // self._n_workers, 1))
        self._environment = {name: os.environ.get(name, threads) for name in THREAD_LIMITS}
        self._lock = threading.RLock()

    def count_workers(self) -> int:
        """Return the number of processes."""
        return self._n_workers

    def submit(self, job: Job, task: list[Block]) -> Future:
        """Start a task, on new workers if there are none or one has died."""
        import loky

        with self._lock:
            if self._executor is not None:
                try:
                    return self._executor.submit(Job.run, job, task)
                except BrokenExecutor:
                    self.release()
            self._executor = loky.ProcessPoolExecutor(
                self._n_workers,
                timeout=IDLE_SECONDS,
                initializer=_serve,
                initargs=(os.getpid(),),
                env=self._environment,
            )
            return self._executor.submit(Job.run, job, task)

    def cancel(self, future: Future) -> None:
        """Leave the task to `release`, since loky cannot kill its workers after a cancellation."""

    def release(self) -> None:
        """Stop the processes, even in the middle of a simulation."""
        with self._lock:
            executor, self._executor = self._executor, None
            if executor is not None:
                executor.shutdown(kill_workers=True)


def _serve(parent: int) -> None:
    """Make this worker leave Ctrl-C to its parent, and never outlive it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if os.name == "posix":  # elsewhere an orphan keeps its parent's number
        threading.Thread(target=watch, daemon=True).start()


def pool_of(executor: Any) -> Pool:
    """Check the `executor` argument of a public function."""
    if isinstance(executor, str) and executor == "processes":
        return LocalPool(None)
    if isinstance(executor, numbers.Number):
        return LocalPool(check_count("executor, as a number of processes,", executor))
    if isinstance(executor, Executor):
        return Pool(executor)
    # Whoever holds a client has imported Dask already.
    if "distributed" in sys.modules and isinstance(executor, sys.modules["distributed"].Client):
        if executor.asynchronous:
            raise ValueError("executor is an asynchronous Client. Make it with asynchronous=False.")
        return DaskPool(executor)
    raise (ValueError if isinstance(executor, str) else TypeError)(
        f"executor={executor!r} is unknown. Give 'processes' for all local cores, a number of "
        "processes, a concurrent.futures.Executor, or a dask.distributed.Client."
    )
