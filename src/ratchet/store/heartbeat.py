"""Tells a newcomer whether a run's writer is still at work. Safety never rests on it: the journal sees to that."""

import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from ratchet.errors import RatchetError
from ratchet.store.entries import Opened, Writer
from ratchet.store.objects import Store
from ratchet.store.retries import impatience

SECONDS_BETWEEN_BEATS = 10
SECONDS_UNTIL_DEAD = 60
_KEY = "heartbeat"
_BEAT = rb"(\w+) (\d+)\n"


def new_writer() -> Writer:
    return Writer(id=uuid.uuid4().hex[:12], host=socket.gethostname(), pid=os.getpid())


@contextmanager
def beating(folder: Store, writer: Writer) -> Iterator[None]:
    done = threading.Event()

    def write(seconds: float) -> None:
        with suppress(RatchetError), impatience():  # a beat that was waited with would be stale
            folder.write(_KEY, f"{writer.id} {seconds:.0f}\n".encode())

    def beat() -> None:
        while not done.wait(SECONDS_BETWEEN_BEATS):
            write(time.time())
        write(0)  # so that it is seen to have left, even if its last entry is lost or damaged

    thread = threading.Thread(target=beat, name="heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(timeout=5)


def is_beating(folder: Store) -> bool:
    """For a job, which has no journal to name its writer."""
    [beat] = folder.read([_KEY])
    match = re.fullmatch(_BEAT, beat or b"")
    return match is not None and time.time() - float(match[2]) < SECONDS_UNTIL_DEAD


def is_alive(folder: Store, opened: Opened) -> bool:
    """Whether the writer that made this entry still runs. On its own machine its death is seen at once."""
    if opened.writer.host == socket.gethostname():
        try:
            if psutil.Process(opened.writer.pid).status() == psutil.STATUS_ZOMBIE:
                return False
        except psutil.NoSuchProcess:
            return False
    [beat] = folder.read([_KEY])
    match = re.fullmatch(_BEAT, beat or b"")
    last_sign = float(match[2]) if match and match[1] == opened.writer.id.encode() else opened.time.timestamp()
    return time.time() - last_sign < SECONDS_UNTIL_DEAD
