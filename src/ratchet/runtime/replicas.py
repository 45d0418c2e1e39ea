"""Samplers on several machines, which act as one worker and go on without any that is lost."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import methodcaller
from typing import TYPE_CHECKING, Any

from ratchet.errors import TransientError
from ratchet.records import Draw, Outcome, Sample
from ratchet.workers.handle import Handle
from ratchet.workers.worker import NodeLost, Worker

if TYPE_CHECKING:
    from ratchet.roles.sampler import Sampler

log = logging.getLogger(__name__)


class Replicas(Handle["Sampler"]):
    def __init__(self, start: Callable[[int], "Worker[Sampler]"], placed: Callable[[], list[int]]) -> None:
        """`placed` gives the replicas that have a place now, and waits only if none has."""
        super().__init__()
        self._start = start
        self._placed = placed
        self._workers: dict[int, Worker[Sampler]] = {}
        self._last_warning = ""
        self._fill_up()

    @property
    def alive(self) -> bool:
        return any(worker.alive for worker in self._workers.values())

    def stop(self) -> None:
        for worker in self._workers.values():
            worker.stop()

    def call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        """On all at the same time, since loading takes minutes. Returns the first one's result."""
        if method == "sample":
            return self._sample(*arguments)
        if method == "load":  # new weights are when a lost replica comes back
            self._fill_up()
        results = []
        try:
            for future in [each.submit(methodcaller(method, *arguments, **keywords)) for each in self._living]:
                with self._surviving():
                    results.append(future.result())
        except BaseException:
            self.stop()  # which ends the calls that are still under way
            raise
        return results[0]

    def _sample(self, shards: Sequence[Sequence[Draw]], *arguments: Any) -> Iterator[Outcome[Sample]]:
        finished: dict[int, Outcome[Sample]] = {}
        given = 0
        while missing := [index for index in range(given, len(shards)) if index not in finished]:
            workers = self._living
            hands = [missing[start :: len(workers)] for start in range(len(workers))]
            streams: deque[Iterator[tuple[int, Outcome[Sample]]]] = deque()
            for worker, hand in zip(workers, hands, strict=True):
                with self._surviving():
                    outcomes = worker.remote.sample([shards[index] for index in hand], *arguments)
                    streams.append(zip(hand, outcomes, strict=True))
            while streams:
                with self._surviving():
                    if item := next(stream := streams.popleft(), None):
                        finished.update([item])
                        streams.append(stream)
                while given in finished:
                    yield finished.pop(given)
                    given += 1

    @property
    def _living(self) -> "list[Worker[Sampler]]":
        if living := [worker for worker in self._workers.values() if worker.alive]:
            return living
        raise NodeLost("All of the sampler's replicas are lost.")

    def _fill_up(self) -> None:
        self._last_warning = ""
        for index in self._placed():
            if index not in self._workers or not self._workers[index].alive:
                with self._surviving():
                    self._workers[index] = self._start(index)

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except TransientError as error:
            if not self.alive:
                raise
            if str(error) != self._last_warning or not isinstance(error, NodeLost):  # once for a node's replicas
                log.warning("%s The surviving replicas take over its shards.", error)
            self._last_warning = str(error)
