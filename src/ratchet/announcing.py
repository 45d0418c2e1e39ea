"""Responses that have ended, passed on long before their shard is. It only saves time, so nobody has to listen."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from ratchet.records import Sample

Listener = Callable[[Sequence[Sample]], None]

_listener: ContextVar[Listener | None] = ContextVar("announcements", default=None)


def announce(samples: Sequence[Sample]) -> None:
    """From anywhere, a worker included."""
    if listener := _listener.get():
        listener(samples)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
