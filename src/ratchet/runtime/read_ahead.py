"""Reads a worker's stream on another thread, so that the worker never waits while its results are being stored."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from queue import Empty, Queue
from typing import Any, Generic, TypeVar

from ratchet import progress
from ratchet.workers.handle import Handle

Item = TypeVar("Item")


class ReadAhead(Generic[Item]):
    """Gives the items in order, in lists of those that have arrived. An error comes after all items before it.

    The worker takes no other call until this is closed or exhausted.
    """

    def __init__(self, worker: Handle[Any], stream: Iterable[Item], most: int) -> None:
        """No list has more than `most` items, and no more than that many wait."""
        self._worker, self._stream, self._most = worker, stream, most
        self._arrived: Queue[list[Item]] = Queue(most)
        """Each holds one item. An empty one is the end."""
        self._is_closed = False

    @property
    def has_more_ready(self) -> bool:
        return not self._arrived.empty()

    def __iter__(self) -> Iterator[list[Item]]:
        with progress.handed_on():
            reading = self._worker.submit(lambda _: self._read())
        last: list[Item] | None = None
        while last != []:
            items = list(last := self._wait())
            while last and len(items) < self._most and self.has_more_ready:
                items += (last := self._arrived.get())
            if items:
                yield items
        reading.result()

    def close(self) -> None:
        """The reader ends at the worker's next item."""
        self._is_closed = True
        with suppress(Empty):
            while True:
                self._arrived.get_nowait()

    def _wait(self) -> list[Item]:
        try:
            return self._arrived.get()
        except BaseException:  # Ctrl-C or SIGTERM, which stop a worker that is being waited for
            self._worker.stop()
            raise

    def _read(self) -> None:
        try:
            for item in self._stream:
                if self._is_closed:
                    return
                self._arrived.put([item])
        finally:
            if not self._is_closed:
                self._arrived.put([])
