"""Keeps each tracker up to date with the journal, from a thread that the run never waits for."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import copy_context
from functools import partial
from typing import Any

from tenacity import RetryCallState, Retrying, wait_exponential

from ratchet.errors import first_line
from ratchet.loop.driver import Driver
from ratchet.recipe.trackers import TrackerName, require_trackers
from ratchet.store.entries import Closed, Entry, Opened, Pruned
from ratchet.store.objects import Store
from ratchet.track.host import ENVIRONMENT, Host
from ratchet.track.points import History
from ratchet.track.tracker import TrackedRun
from ratchet.workers.worker import Worker

log = logging.getLogger(__name__)

POINTS_AT_ONCE = 500
SECONDS_BETWEEN_LOOKS = 5.0
SECONDS_TO_ANSWER = 120.0
SECONDS_TO_FIRST_RETRY = 15.0
SECONDS_TO_FINISH = 20.0
SECONDS_TO_FINISH_IF_INTERRUPTED = 3.0


@contextmanager
def tracked(driving: AbstractContextManager[Driver]) -> Iterator[Driver]:
    """Wraps `drive`, so that the run is closed and its GPUs are free before the last points are waited for."""
    with ExitStack() as outlasting, driving as driver:
        outlasting.enter_context(relaying(driver.recipe.trackers, driver.folder, driver.entries))
        yield driver


@contextmanager
def relaying(names: Sequence[TrackerName], folder: Store, entries: Sequence[Entry]) -> Iterator[None]:
    """`entries` is the journal's own list, which grows meanwhile."""
    require_trackers(names)
    relays = [_Relay(name, folder, entries) for name in dict.fromkeys(names)]
    patience = SECONDS_TO_FINISH
    try:
        for relay in relays:
            relay.start()
        yield
    except BaseException as error:
        patience = patience if isinstance(error, Exception) else SECONDS_TO_FINISH_IF_INTERRUPTED
        raise
    finally:
        deadline = time.monotonic() + patience
        with ExitStack() as stack:
            for relay in relays:
                relay.ending.set()
                stack.callback(relay.abandon)
            for relay in relays:
                relay.join(max(deadline - time.monotonic(), 0))
        for relay in relays:
            if not relay.is_done:
                log.warning("%s may lack the last metrics. Running the run again sends them.", relay.name)


class _Relay(threading.Thread):
    def __init__(self, name: str, folder: Store, entries: Sequence[Entry]) -> None:
        super().__init__(name=name, daemon=True)
        first = next(each for each in entries if isinstance(each, Opened))
        self.ending = threading.Event()
        self.is_done = False
        self._run = TrackedRun(first.writer.id, first.recipe["name"], first.recipe, folder)
        self._context = copy_context()  # by which a log line finds its flow run
        self._entries = entries
        self._history = History(folder)
        self._worker: Worker[Host] | None = None
        self._worker_lock = threading.Lock()
        self._is_down = self._is_last_try = self._is_abandoned = False

    def run(self) -> None:
        retrying = Retrying(
            wait=wait_exponential(SECONDS_TO_FIRST_RETRY, max=300),
            sleep=self._pause,
            stop=lambda _: self._is_last_try or self._is_abandoned,
            after=self._warn,
            retry_error_callback=lambda _: None,
        )
        self._context.run(retrying, self._follow)

    def abandon(self) -> None:
        with self._worker_lock:
            self._is_abandoned = True
            if self._worker:
                self._worker.stop()

    def _follow(self) -> None:
        self._is_last_try = self.ending.is_set()
        self._replace_worker()
        sent = self._ask("received")
        while True:
            is_last_look = self.ending.is_set()
            self._history.catch_up(self._entries)
            while points := self._history.points[sent : sent + POINTS_AT_ONCE]:
                self._ask("send", sent, points)
                sent += len(points)
            if self._is_down:
                log.info("%s is back, and has been sent what it missed.", self.name)
                self._is_down = False
            if is_last_look:
                break
            self.ending.wait(SECONDS_BETWEEN_LOOKS)
        last = next(entry for entry in reversed(self._entries) if not isinstance(entry, Pruned))
        self._ask("close", last.state if isinstance(last, Closed) else "interrupted")
        self.is_done = True

    def _replace_worker(self) -> None:
        with self._worker_lock:
            if self._worker:
                self._worker.stop()
            if not self._is_abandoned:
                host = partial(Host, self.name, self._run)
                self._worker = Worker("tracker", host, environment=ENVIRONMENT, item_timeout=SECONDS_TO_ANSWER)

    def _ask(self, method: str, *arguments: Any) -> Any:
        assert self._worker
        [result] = self._worker.remote.ask(method, *arguments)
        return result

    def _pause(self, seconds: float) -> None:
        self.ending.wait(seconds)

    def _warn(self, attempt: RetryCallState) -> None:
        error = attempt.outcome.exception() if attempt.outcome else None
        if error and not (self._is_down or self._is_abandoned):
            log.warning("%s takes no metrics now, and will be sent them later: %s.", self.name, first_line(error))
        self._is_down = True
