"""Runs an object of a plain class in a child process.

multiprocessing's own launchers are no use here: they import the parent's `__main__` again in the child, which would
load Prefect into every worker and run an unguarded user script twice.
"""

import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import Pipe
from subprocess import TimeoutExpired
from typing import Any

from ratchet import progress
from ratchet.errors import TransientError
from ratchet.workers.tether import TetheredProcess

log = logging.getLogger(__name__)


class WorkerDied(TransientError):
    pass


class WorkerTimedOut(TransientError):
    pass


class Worker:
    """Builds `module:Class(*arguments)` in the background. Calls on `remote` wait for it, and then run there.

    A generator method gives an iterator here. A call that does not run to its end stops the worker, because the
    object's state is then unknown.
    """

    def __init__(self, role: str, target: str, *arguments: Any, item_timeout: float | None = None) -> None:
        self.role = role
        self.remote: Any = _Remote(self)
        self._item_timeout = item_timeout
        self._pipe, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-m", "ratchet.workers.child", str(theirs.fileno())]
            # What a worker prints is never a result, so it goes to standard error.
            self._child = TetheredProcess(command, pass_fds=[theirs.fileno()], stdout=2)
        self._pipe.send((target, arguments))
        self._built = False

    @property
    def alive(self) -> bool:
        return not self._pipe.closed

    def stop(self) -> None:
        self._pipe.close()
        self._child.stop()

    def call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        with self._stopping_on_failure():
            if not self._built:
                self._receive()
                self._built = True
            self._pipe.send((method, arguments, keywords))
            kind, value = self._receive()
        return self._items() if kind == "stream" else value

    def _items(self) -> Iterator[Any]:
        with self._stopping_on_failure():
            while (reply := self._receive(self._item_timeout))[0] == "item":
                yield reply[1]

    def _receive(self, timeout: float | None = None) -> tuple[str, Any]:
        while self._pipe.poll(timeout):
            match self._pipe.recv():
                case "progress", rows:
                    progress.advance(rows)
                case "log", (level, message):
                    log.log(level, "%s", message)
                case "raise", error:
                    raise error
                case reply:
                    return reply
        raise WorkerTimedOut(f"The {self.role} gave no answer for {timeout:g} s.")

    @contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        try:
            try:
                yield
            except (EOFError, ConnectionError):
                raise WorkerDied(f"The {self.role} {self._cause_of_death()}.") from None
        except BaseException:
            self.stop()
            raise

    def _cause_of_death(self) -> str:
        with suppress(TimeoutExpired):
            code = self._child.process.wait(timeout=5)
            if code == -signal.SIGKILL:
                return "was killed, as the system does when memory runs out"
            return f"ended with {signal.strsignal(-code)}" if code < 0 else f"exited with status {code}"
        return "closed its connection"


class _Remote:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def __getattr__(self, method: str) -> Any:
        return partial(self._worker.call, method)
