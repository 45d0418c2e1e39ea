"""Reads a worker's stream on another thread, so that the worker never waits while its results are being stored."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from queue import Empty, Queue
from threading import Event
from typing import Any, Generic, TypeVar

from ratchet import announcing, progress
from ratchet.records import Sample
from ratchet.workers.handle import Handle

Item = TypeVar("Item")

ANNOUNCED_AT_ONCE = 32
"""An item that arrives meanwhile waits for them."""
MOST_ANNOUNCED = 2048
"""The oldest of more are forgotten."""


class ReadAhead(Generic[Item]):
    """Gives the items in order, in lists of those that have arrived. An error comes after all items before it.

    The worker takes no other call until this is closed or exhausted.
    """

    def __init__(
        self, worker: Handle[Any], stream: Iterable[Item], most: int, meanwhile: announcing.Listener = lambda _: None
    ) -> None:
        """No list has more than `most` items, and no more than that many wait.

        While no item is ready, `meanwhile` is given what the worker has announced, on the thread that iterates.
        """
        self._worker, self._stream, self._most, self._meanwhile = worker, stream, most, meanwhile
        self._announced: deque[Sample] = deque(maxlen=MOST_ANNOUNCED)
        self._news = Event()
        self._arrived: Queue[list[Item]] = Queue(most)
        """Each holds one item. An empty one is the end."""
        self._is_closed = False

    @property
    def has_more_ready(self) -> bool:
        return not self._arrived.empty()

    def __iter__(self) -> Iterator[list[Item]]:
        with progress.handed_on(), announcing.listening(self._hear):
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
            while not self.has_more_ready:
                if count := min(len(self._announced), ANNOUNCED_AT_ONCE):
                    self._meanwhile([self._announced.popleft() for _ in range(count)])
                else:
                    self._news.wait()
                    self._news.clear()
            return self._arrived.get()
        except BaseException:  # Ctrl-C or SIGTERM, which stop a worker that is being waited for
            self._worker.stop()
            raise

    def _hear(self, samples: Sequence[Sample]) -> None:
        self._announced.extend(samples)
        self._news.set()

    def _put(self, items: list[Item]) -> None:
        self._arrived.put(items)
        self._news.set()

    def _read(self) -> None:
        try:
            for item in self._stream:
                if self._is_closed:
                    return
                self._put([item])
        finally:
            if not self._is_closed:
                self._put([])
