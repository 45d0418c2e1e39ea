"""The sampler's side of the processes in which users' tools and environments run."""

import os
import sys
import threading
import uuid
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from typing import Any

from ratchet.errors import TransientError
from ratchet.generate.episode import Broken
from ratchet.generate.user_code import Failed
from ratchet.recipe import Recipe
from ratchet.workers.descendants import kill_all
from ratchet.workers.lifetime import OwnedProcess
from ratchet.workers.worker import how_it_ended

SECONDS_TO_START = 600
_GRACE = 3
"""Seconds that a call gets beyond its time-out, to stop by itself."""


class Lost(Broken):
    """The episode's process has ended, or had to be killed."""

    def __init__(self, fault: str, timed_out: bool) -> None:
        super().__init__(fault)
        self.timed_out = timed_out


class ForkServer:
    """Imports the user's code now, and raises its mistakes."""

    def __init__(self, recipe: Recipe) -> None:
        self.threads = ThreadPoolExecutor(sys.maxsize, "episode")  # one for each call under way
        self.settings = recipe.generate
        self.sandboxes = threading.Semaphore(2 * (os.cpu_count() or 1))  # each may take much memory
        self._lock = threading.Lock()
        self._pipe, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-m", "ratchet.generate.fork_server", str(theirs.fileno())]
            self._owned = OwnedProcess(command, pass_fds=[theirs.fileno()], stdout=2)
        self.stop = weakref.finalize(self, self._owned.stop)
        try:
            self._pipe.send((recipe.generate, recipe.sandbox))
            error = self._pipe.recv()
        except (EOFError, ConnectionError):
            error = TransientError(f"The import of the episodes' code {how_it_ended(self._owned.process.wait())}")
        if error:
            self.stop()
            raise error

    def fork(self) -> tuple[Connection, int]:
        ours, theirs = Pipe()
        try:
            with theirs, self._lock:
                send_handle(self._pipe, theirs.fileno(), self._owned.process.pid)
            return ours, ours.recv()
        except (EOFError, OSError):
            ours.close()
            raise TransientError(
                "No process could be started for an episode. If memory ran out, lower generate.concurrency."
            ) from None


class Fork:
    """One episode's `EpisodeCode`. Its process starts at the first call, and again at the next if it was lost."""

    def __init__(self, server: ForkServer, seed: int) -> None:
        self._server, self._seed = server, seed
        self._process: tuple[Connection, int] | None = None
        self._last: Future[Any] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Future[Any]:
        """One at a time. It fails with `Broken`."""
        timeout = timeout or self._server.settings.tool_timeout
        self._last = self._server.threads.submit(self._call, method, arguments, timeout)
        return self._last

    def hang_up(self) -> None:
        """Once any call under way is over. The process then closes its environment, and ends."""
        if self._last:
            self._last.add_done_callback(lambda _: self._process[0].close() if self._process else None)

    def _call(self, method: str, arguments: tuple[Any, ...], timeout: float) -> Any:
        if not self._process:
            self._process = self._server.fork()
            self._exchange("seed", (self._seed,), SECONDS_TO_START)
        if method == "use_tool" and self._server.settings.is_sandboxed(arguments[0]):
            with self._server.sandboxes:
                return self._exchange(method, arguments, SECONDS_TO_START + timeout)
        return self._exchange(method, arguments, timeout * (2 if method == "reset" else 1))  # with `__init__`

    def _exchange(self, method: str, arguments: tuple[Any, ...], timeout: float) -> Any:
        assert self._process
        (pipe, pid), name = self._process, arguments[0] if method == "use_tool" else method
        try:
            pipe.send((method, *arguments))
            if pipe.poll(timeout + _GRACE):
                if isinstance(result := pipe.recv(), Failed):
                    raise Broken(result.fault)
                return result
            lost = Lost(f"environment_timeout: {name} gave no answer for {timeout:g} s.", timed_out=True)
        except (EOFError, OSError):
            lost = Lost(f"environment_crash: the episode's process ended in {name}.", timed_out=False)
        kill_all(pid, uuid.uuid4().hex)
        pipe.close()
        self._process = None
        raise lost
