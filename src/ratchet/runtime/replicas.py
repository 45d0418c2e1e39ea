"""Samplers on several machines, which act as one worker and go on without any that is lost."""

import logging
from collections import ChainMap, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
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


class _Hand:
    """The shards that a replica answers in one call."""

    def __init__(
        self, worker: "Worker[Sampler]", indices: list[int], shards: Sequence[Sequence[Draw]], arguments: Sequence[Any]
    ) -> None:
        def outcomes() -> Iterator[Outcome[Sample]]:
            yield from worker.remote.sample([shards[index] for index in indices], *arguments)

        self.worker, self.left, self._outcomes = worker, deque(indices), outcomes()

    def next_outcome(self) -> Future[Outcome[Sample]]:
        return self.worker.submit(lambda _: next(self._outcomes))


class Replicas(Handle["Sampler"]):
    def __init__(
        self, start: Callable[[int], "Worker[Sampler]"], placed: Callable[[], list[int]], one_at_a_time: bool = False
    ) -> None:
        """`placed` gives the replicas that have a place now, and waits only if none has.

        If their engine works on `one_at_a_time`, a shard goes to the first replica that is free. Otherwise each gets
        its share at once, since every call ends in a tail of long answers.
        """
        super().__init__()
        self._one_at_a_time = one_at_a_time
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
        """On all at the same time, since loading takes minutes. Returns the first result, or dicts joined."""
        if method == "sample":
            return self._sample(*arguments)
        if method in ("load", "load_adapter", "receivers"):  # new weights are when a lost replica comes back
            self._fill_up()
        results = []
        try:
            for future in [each.submit(methodcaller(method, *arguments, **keywords)) for each in self._living]:
                with self._surviving():
                    results.append(future.result())
        except BaseException:
            self.stop()  # which ends the calls that are still under way
            raise
        return dict(ChainMap(*results)) if isinstance(results[0], dict) else results[0]

    def _sample(self, shards: Sequence[Sequence[Draw]], *arguments: Any) -> Iterator[Outcome[Sample]]:
        """Each replica is listened to on its own thread, so that none waits for another's long answers."""
        todo, given = list(range(len(shards))), 0
        finished: dict[int, Outcome[Sample]] = {}
        hands: dict[Future[Outcome[Sample]], _Hand] = {}
        workers = self._living  # one that is lost while idle is still dealt a shard, whose failure gives the warning
        while given < len(shards):
            idle = [each for each in workers if all(hand.worker is not each for hand in hands.values())]
            dealt = todo[: len(idle)] if self._one_at_a_time or not idle else todo
            for start, worker in enumerate(idle[: len(dealt)]):
                hand = _Hand(worker, dealt[start :: len(idle)], shards, arguments)
                hands[hand.next_outcome()] = hand
            todo = todo[len(dealt) :]
            while given in finished:
                yield finished.pop(given)
                given += 1
            for future in self._any_of(hands):
                hand = hands.pop(future)
                with self._surviving():
                    outcome = future.result()
                    finished[hand.left.popleft()] = outcome
                if future.exception():
                    todo, workers = sorted([*todo, *hand.left]), self._living
                elif hand.left:
                    hands[hand.next_outcome()] = hand

    def _any_of(self, futures: Iterable[Future[Outcome[Sample]]]) -> set[Future[Outcome[Sample]]]:
        try:
            return wait(futures, return_when=FIRST_COMPLETED).done
        except BaseException:
            self.stop()
            raise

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
