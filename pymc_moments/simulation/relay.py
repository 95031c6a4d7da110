"""Letting the chain processes of ``pm.sample`` share an executor that lives in their parent.

Executors survive neither pickling nor forking, and chain processes may not start workers of their
own. So each chain sends its blocks home, through a private socket, and gets the results back.
"""

import os
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

from pymc_moments.internals import with_traceback
from pymc_moments.simulation.blocks import Block, Deliver, Job
from pymc_moments.simulation.workers import Workers


class SharedWorkers(Workers):
    """Workers whose copies, in child processes, pass their work to the original."""

    def __init__(self, executor: Any) -> None:
        super().__init__(executor)
        self._home: int | None = os.getpid()
        self._jobs: dict[str, Job] = {}
        self._line: Connection | None = None
        self._callers: set[Connection] = set()
        self._password = os.urandom(32)
        listener = Listener(backlog=128, authkey=self._password)
        self._address = listener.address
        # The thread holds no strong reference, so that it ends when the step method is dropped.
        threading.Thread(target=_accept, args=(listener, weakref.ref(self)), daemon=True).start()
        weakref.finalize(self, _wake, self._address, self._home).atexit = False

    def run(self, job: Job, blocks: Iterable[Block], deliver: Deliver) -> None:
        """Run all blocks on the original's executor."""
        if self._home == os.getpid():
            self._jobs[job.token] = job
            return super().run(job, blocks, deliver)
        if self._line is None:
            self._line = Client(self._address, authkey=self._password)
        try:
            self._line.send((job.token if job.token in self._jobs else job, list(blocks)))
            self._jobs[job.token] = job
            while isinstance(reply := self._line.recv(), list):
                deliver(reply)
        except BaseException:
            self._line.close()  # which makes the original drop the rest
            self._line = None
            raise
        if reply is not None:
            raise reply
        return None

    def release(self) -> None:
        """Leave. Workers of our own stop when the last chain has left."""
        if self._home == os.getpid():
            if not self._callers:
                super().release()
        elif self._line is not None:
            with self._line as line:
                self._line = None
                line.send(None)
                line.recv()

    def _answer(self, line: Connection) -> None:
        """Work for one chain until it leaves or dies."""
        self._callers.add(line)
        with line, suppress(EOFError, OSError):
            try:
                while (request := line.recv()) is not None:
                    job, blocks = request
                    try:
                        self.run(
                            self._jobs[job] if isinstance(job, str) else job, blocks, line.send
                        )
                    except BaseException as error:
                        line.send(with_traceback(error))
                    else:
                        line.send(None)
            finally:
                self._callers.discard(line)
                self.release()
            line.send(None)

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: self.__dict__[name] for name in ("_address", "_password")}
        return kept | {"_home": None, "_line": None, "_jobs": dict.fromkeys(self._jobs)}


def _accept(listener: Listener, original: weakref.ref[SharedWorkers]) -> None:
    with listener:
        while original() is not None:
            with suppress(AuthenticationError, EOFError, ConnectionError):
                _hand_over(listener.accept(), original())


def _hand_over(line: Any, workers: SharedWorkers | None) -> None:
    if workers is not None:
        threading.Thread(target=workers._answer, args=(line,), daemon=True).start()


def _wake(address: str, home: int) -> None:
    """Call the listener and hang up, so that its thread finds that the original is gone."""
    if os.getpid() == home:
        with suppress(OSError):
            Client(address).close()
