"""The main program of a local worker: builds one object and answers calls to it."""

import logging
import os
import selectors
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection

from ratchet import announcing, progress
from ratchet.errors import RatchetError
from ratchet.imports import import_quickly
from ratchet.records import Sample
from ratchet.workers.watch import offer_stack

SECONDS_BETWEEN_PULSES = 0.1
_SECONDS_FOR_REAPER = 10
_PID = os.getpid()


class _Parent(Connection):
    """Any thread may log, and its message must not land in the middle of a large reply."""

    _sending = threading.RLock()

    def send(self, message: object) -> None:
        with self._sending:
            super().send(message)


class _ToParent(logging.Handler):
    def __init__(self, parent: Connection) -> None:
        super().__init__()
        self._parent = parent

    def emit(self, record: logging.LogRecord) -> None:
        if not self._parent.closed:
            self._parent.send(("log", (record.levelno, record.getMessage())))


class _Progress:
    """Tells the parent of rows, pulses and announcements, when the pipe has room. The parent may be busy elsewhere."""

    def __init__(self, parent: Connection) -> None:
        self._parent = parent
        self._rows = 0
        self.announced: list[Sample] = []
        self._last = 0.0
        self._room = selectors.DefaultSelector()
        self._room.register(parent, selectors.EVENT_WRITE)

    def add(self, rows: int) -> None:
        self._rows += rows

    def pulse(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and not self._parent.closed and time.monotonic() - self._last > SECONDS_BETWEEN_PULSES:
            self._last = time.monotonic()
            if self._room.select(timeout=0):
                self._send()

    def flush(self) -> None:
        if self._rows or self.announced:
            self._send()

    def _send(self) -> None:
        rows, self._rows = self._rows, 0
        self._parent.send(("progress", rows) if rows else ("pulse", None))
        if self.announced:
            self._parent.send(("announced", self.announced))
            self.announced.clear()


def _end_fork(status: int) -> None:
    """A user's function may fork. A child that comes back out of it must not go on as a second worker."""
    if os.getpid() != _PID:
        os._exit(status)


def _report_work(parent: Connection, method: str, began: float) -> None:
    """Timed here, because the parent may read a result long after it is ready."""
    parent.send(("worked", (method, began, time.monotonic())))


def serve(parent: Connection, done: _Progress) -> None:
    worker = parent.recv()()
    _end_fork(0)
    while True:
        if (call := parent.recv()) is None:  # the parent wants no more of a stream
            continue
        method, arguments, keywords = call
        began = time.monotonic()
        result = getattr(worker, method)(*arguments, **keywords)
        _end_fork(0)
        _report_work(parent, method, began)
        if isinstance(result, Iterator):
            parent.send(("stream", None))
            began = time.monotonic()
            for item in result:
                _end_fork(0)
                _report_work(parent, method, began)
                done.flush()
                parent.send(("item", item))
                if parent.poll():
                    break
                began = time.monotonic()
            _end_fork(0)
            result = None
        done.flush()
        parent.send(("return", result))


def _survive_sigterm() -> None:
    """Slurm sends it to every process of a job, and the flow needs its workers in order to save their work.

    Programs that we start would inherit SIG_IGN, but not a handler. A fork does inherit one, so it is taken away there.
    """

    def carry_on(*_: object) -> None:
        pass

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def restore() -> None:
        if signal.getsignal(signal.SIGTERM) is carry_on:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        release()

    signal.signal(signal.SIGTERM, carry_on)
    signal.siginterrupt(signal.SIGTERM, False)  # C code may not expect an interrupted system call
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]),  # or a quick one would be lost
        after_in_parent=release,
        after_in_child=restore,
    )


def main() -> None:
    _survive_sigterm()
    parent = _Parent(int(sys.argv[1]))
    os.set_inheritable(parent.fileno(), False)
    os.register_at_fork(after_in_child=parent.close)  # or a fork would keep the parent from seeing our death
    offer_stack(int(sys.argv[2]))
    done = _Progress(parent)
    progress.on_pulse.append(done.pulse)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    sys.stdout = sys.stderr  # unbuffered, so that nothing printed is lost when the worker is stopped
    log = logging.getLogger("ratchet")
    log.addHandler(_ToParent(parent))
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        for module in sys.argv[3:]:
            import_quickly(module)
        with progress.listening(done.add), announcing.listening(done.announced.extend):
            serve(parent, done)
    except Exception as error:
        _end_fork(1)
        # Other exceptions travel as text: unpickling one could import torch into the parent.
        sent = error if isinstance(error, RatchetError) else RuntimeError(f"In a worker:\n{traceback.format_exc()}")
        with suppress(OSError, EOFError):
            parent.send(("raise", sent))
            while True:  # stay until stopped, so that the parent sees the error and not a death
                parent.recv_bytes()
        time.sleep(_SECONDS_FOR_REAPER)  # the parent has died, and its reaper finds some of our children through us


if __name__ == "__main__":
    main()
