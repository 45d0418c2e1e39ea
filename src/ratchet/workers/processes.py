"""A worker's processes, one for each rank, as the launcher on this machine starts them.

multiprocessing's own launchers are no use here: they import the parent's `__main__` again in the child, which would
load Prefect into every worker and run an unguarded user script twice.
"""

import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import wait
from typing import Any, Protocol

import psutil

from ratchet.workers.lifetime import OwnedProcess
from ratchet.workers.watch import family, suspended, whereabouts


class Processes(Protocol):
    signs: int
    """Grows with each sign of progress."""

    @property
    def is_lost(self) -> bool:
        """Whether a rank's machine is known to have gone."""

    def send(self, message: Any) -> None:
        """To every rank."""

    def receive(self, ranks: Sequence[int], timeout: float | None) -> list[tuple[int, bytes]]:
        """The next message of at least one of these ranks, or none in time. Raises `EOFError` if one has ended."""

    def here(self) -> list[psutil.Process]:
        """Those on this machine, with their children."""

    def ask(self, rank: int, question: str) -> Any:
        """The result of one of `Child`'s methods."""

    def kill(self) -> None:
        """Without waiting, and from any thread."""

    def stop(self) -> None: ...


Launch = Callable[[int, Mapping[str, str]], Processes]
"""Starts so many ranks, with these variables added to their environment."""


class Child:
    def __init__(self, environment: Mapping[str, str], module: str = "") -> None:
        """It imports `module` before it is told anything."""
        # A launcher that started the flow may have set these, for a group that our workers are no part of.
        foreign = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK")
        withheld = (*foreign, "PREFECT_SERVER_API_AUTH_STRING")  # a reward may load a block, but serves none
        inherited = {name: value for name, value in os.environ.items() if name not in withheld}
        self.pipe, theirs = Pipe()
        self._stack = tempfile.TemporaryFile()  # noqa: SIM115
        descriptors = [theirs.fileno(), self._stack.fileno()]
        with theirs:
            self._tethered = OwnedProcess(
                [sys.executable, "-P", "-m", "ratchet.workers.child", *map(str, descriptors), *module.split()],
                env=inherited | dict(environment),
                pass_fds=descriptors,
                stdout=2,  # what a worker prints is never a result
            )

    def family(self) -> list[psutil.Process]:
        return family([self._tethered.process.pid])

    def exit_code(self) -> int | None:
        return self._tethered.process.poll()

    def is_suspended(self) -> bool:
        return bool(suspended(self.family()[:1]))

    def whereabouts(self) -> str:
        return whereabouts(self._tethered.process.pid, self._stack)

    def kill(self) -> None:
        self._tethered.kill()

    def stop(self) -> None:
        self._tethered.stop()
        self.pipe.close()
        self._stack.close()


class LocalProcesses:
    is_lost = False

    def __init__(self, ranks: int, environment: Mapping[str, str], module: str = "") -> None:
        self.signs = 0
        places = [{"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)} for rank in range(ranks)]
        self._children = [Child({**(place if ranks > 1 else {}), **environment}, module) for place in places]

    def send(self, message: Any) -> None:
        content = pickle.dumps(message)
        for child in self._children:
            child.pipe.send_bytes(content)

    def receive(self, ranks: Sequence[int], timeout: float | None) -> list[tuple[int, bytes]]:
        pipes = {self._children[rank].pipe: rank for rank in ranks}
        ready: list[Any] = wait(pipes, timeout)
        self.signs += len(ready)
        return [(pipes[pipe], pipe.recv_bytes()) for pipe in ready]

    def here(self) -> list[psutil.Process]:
        return [process for child in self._children for process in child.family()]

    def ask(self, rank: int, question: str) -> Any:
        return getattr(self._children[rank], question)()

    def kill(self) -> None:
        for child in self._children:
            child.kill()

    def stop(self) -> None:
        for child in self._children:
            child.stop()
