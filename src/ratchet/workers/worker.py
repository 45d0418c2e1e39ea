"""Runs an object of a plain class in a child process, or one copy of it on each of several ranks."""

import logging
import math
import pickle
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from ratchet import announcing, progress
from ratchet.errors import RatchetError, TransientError
from ratchet.workers.handle import Handle, Remote
from ratchet.workers.processes import Launch, LocalProcesses
from ratchet.workers.watch import Watch

log = logging.getLogger(__name__)


class WorkerDied(TransientError):
    pass


class NodeLost(TransientError):
    """The machine that a worker ran on has left the cluster, which is no fault of what it was given."""


class WorkerStuck(TransientError):
    pass


class WorkerTimedOut(TransientError):
    """It ran, but gave no item within `item_timeout`."""

    where = ""


class Worker(Handle[Remote]):
    """Calls `build`, which must be picklable, in a new process. Calls wait for its result, and then run on that.

    With several ranks, each gets every call and the first one's result is returned. A generator method gives an
    iterator here. A call that fails on any rank stops them all, because the objects' state is then unknown. So does
    one in which no rank makes progress for `stuck_after` seconds.

    `on_work` is told the method, start and end of the first rank's work on each call or item, by this machine's clock.
    """

    def __init__(
        self,
        role: str,
        build: Callable[[], Remote],
        *,
        ranks: int = 1,
        environment: Mapping[str, str] | None = None,
        item_timeout: float | None = None,
        stuck_after: float | None = None,
        advice: str = "",
        launch: Launch = LocalProcesses,
        on_work: Callable[[str, float, float], None] = lambda *_: None,
    ) -> None:
        super().__init__()
        self._stopped = False
        self._stopping, self._calling = threading.Lock(), threading.Lock()
        self._failure: Exception | None = None
        self._role = role
        self._item_timeout = item_timeout
        self._advice = advice
        self._on_work = on_work
        self._clock_offset = math.inf
        self._streaming = False
        self._ranks = range(ranks)
        self._replies: dict[int, tuple[str, Any]] = {}
        self._method = ""
        self._stuck: WorkerStuck | None = None
        processes = self._processes = launch(ranks, environment or {})
        self._watch = None
        if stuck_after:
            give_up = partial(self._give_up, stuck_after)
            self._watch = Watch(stuck_after, lambda: processes.signs, processes.here, give_up)
        with self._stopping_on_failure():
            self._send(build)

    @property
    def alive(self) -> bool:
        """If another worker has found a node of this one lost, it is stopped here, and costs no further retry."""
        if self._processes.is_lost:
            self.stop()
        return not self._stopped

    def stop(self) -> None:
        self._stopped = True
        if self._watch:
            self._watch.end()
        with self._stopping:
            self._processes.stop()

    def call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        with self._calling:  # or two threads would take each other's replies
            return self._call(method, arguments, keywords)

    def _call(self, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if self._failure:  # of a call whose future nobody has looked at yet
            raise self._failure
        self._method = method
        with self._stopping_on_failure():
            if self._streaming:  # an iterator was abandoned
                self._send(None)
                with progress.listening(lambda rows: None):
                    while self._receive()[0] == "item":
                        pass
            self._clock_offset = math.inf
            self._send((method, arguments, keywords))
            kind, value = self._receive()
            self._streaming = kind == "stream"
        return self._items() if self._streaming else value

    def _items(self) -> Iterator[Any]:
        while True:
            with self._stopping_on_failure(watched=self._item_timeout is None):
                kind, value = self._receive(self._item_timeout)
            if kind != "item":
                self._streaming = False
                return
            yield value

    def _send(self, message: Any) -> None:
        self._replies = {}
        self._processes.send(message)

    def _receive(self, timeout: float | None = None) -> tuple[str, Any]:
        """Wait for a reply from every rank at once, so that one's failure is seen while the others wait for it."""
        replies = self._replies = {}
        while waiting := [rank for rank in self._ranks if rank not in replies]:
            if not (messages := self._processes.receive(waiting, timeout)):
                raise self._timed_out(f"The {self._role} gave no answer for {timeout:g} s.")
            progress.pulse()
            for rank, message in messages:
                match pickle.loads(message):
                    case "pulse", _:
                        pass
                    case "raise", error:
                        raise error
                    case "progress", rows:
                        progress.advance(0 if rank else rows)
                    case "announced", samples:
                        announcing.announce(samples)
                    case "log", (level, text):
                        log.log(logging.DEBUG if rank else level, "%s", text)
                    case "worked", (method, began, ended):
                        if not rank:
                            self._note_work(method, began, ended)
                    case reply:
                        replies[rank] = reply
        return replies[0]

    def _note_work(self, method: str, began: float, ended: float) -> None:
        """The worker may have another machine's clock. Of a call's reports, the least delayed relates it to ours."""
        self._clock_offset = min(self._clock_offset, time.time() - ended)
        self._on_work(method, began + self._clock_offset, ended + self._clock_offset)

    @contextmanager
    def _stopping_on_failure(self, watched: bool = True) -> Iterator[None]:
        try:
            with self._watch.waiting() if self._watch and watched else nullcontext():
                yield
        except BaseException as error:
            # When a rank dies, the others fail on their next collective call, and one of them may report first.
            suspect = isinstance(error, EOFError | ConnectionError) or (
                len(self._ranks) > 1 and isinstance(error, RuntimeError)
            )
            death = (self._stuck or self._find_death()) if suspect else None
            self._failure = death or (error if isinstance(error, Exception) else None)
            self.stop()
            if death:
                raise death from None
            raise

    def _give_up(self, seconds: float) -> None:
        """On the watch's thread. The kill ends whatever the caller is blocked in, half of a message included."""
        with suppress(OSError, ValueError, NodeLost):  # the caller has stopped it meanwhile
            call = f"in {self._method}()" if self._method else "while starting"
            self._stuck = WorkerStuck(
                f"The {self._role} made no progress {call} for {seconds / 60:g} minutes (stuck_after_minutes), "
                f"and was stopped. {self._where()}"
            )
        self._processes.kill()

    def _timed_out(self, message: str) -> TransientError:
        if self._processes.ask(0, "is_suspended"):  # so the item is not to blame
            return WorkerStuck(f"{message} {self._where()}")
        error = WorkerTimedOut(message)
        error.where = self._where()
        return error

    def _where(self) -> str:
        """Ranks at the same place are named together."""
        ranks: dict[str, list[str]] = {}
        for rank in self._ranks:
            place = "has answered." if rank in self._replies else self._processes.ask(rank, "whereabouts")
            ranks.setdefault(place, []).append(str(rank))
        if len(self._ranks) == 1:
            return f"It {next(iter(ranks))}"
        return "".join(f"\nRank {', '.join(numbers)} {place}" for place, numbers in ranks.items())

    def _find_death(self) -> RatchetError | None:
        deadline = time.monotonic() + 5
        while time.monotonic() < deadline:
            for rank in self._ranks:
                try:
                    code = self._processes.ask(rank, "exit_code")
                except NodeLost as lost:
                    return lost
                if code is not None:
                    who = f"Rank {rank} of the {self._role}" if len(self._ranks) > 1 else f"The {self._role}"
                    return WorkerDied(f"{who} {how_it_ended(code)}{self._advice if code == -signal.SIGKILL else ''}")
            time.sleep(0.05)
        return None


def how_it_ended(code: int) -> str:
    """A process's exit code, as the rest of a sentence about it."""
    if code == -signal.SIGKILL:
        return "was killed, as the system does when memory runs out."
    return f"ended with '{signal.strsignal(-code)}'." if code < 0 else f"exited with status {code}."
