"""SIGTERM as a notice: the work in progress gets some seconds to be committed, and then the run stops."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context

from ratchet.errors import Preempted

log = logging.getLogger(__name__)

_current: ContextVar["Notice | None"] = ContextVar("notice", default=None)


class Notice:
    """`handle` is the signal's handler. It stops the run at once, except within `heeded`."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.is_given = self.has_run_out = False
        self._is_heeded = False
        self._given, self._over = threading.Event(), threading.Event()

    def handle(self, *_: object) -> None:
        """A scheduler and a wrapper may each send the signal, and only the first counts."""
        was_given, self.is_given = self.is_given, True
        if self._is_heeded and self.has_run_out:
            self._is_heeded = False
            raise Preempted
        if not (was_given or self._is_heeded):
            raise Preempted
        if not was_given:
            self._given.set()

    @contextmanager
    def heeded(self) -> Iterator[None]:
        threading.Thread(target=copy_context().run, args=[self._count_down], name="notice", daemon=True).start()
        token, self._is_heeded = _current.set(self), True
        try:
            yield
        finally:
            self._is_heeded = False
            _current.reset(token)
            self._over.set()
            self._given.set()

    def _count_down(self) -> None:
        self._given.wait()
        if self.is_given:
            log.warning("SIGTERM has come. The run saves its work in progress, and stops within %g s.", self.seconds)
        if not self._over.wait(self.seconds):
            self.has_run_out = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)  # which ends any wait there


def is_noticed() -> bool:
    return bool((notice := _current.get()) and notice.is_given)


def has_run_out() -> bool:
    return bool((notice := _current.get()) and notice.has_run_out)


def stop_if_noticed() -> None:
    """At a point where nothing would be lost."""
    if is_noticed():
        raise Preempted
