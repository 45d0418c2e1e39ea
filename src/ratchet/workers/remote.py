"""A worker's processes, one for each rank, in slots of a Ray cluster."""

import time
import uuid
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil
import ray

from ratchet.errors import RatchetError
from ratchet.workers.actor_slots import SECONDS_TO_ANSWER, ActorSlot, ActorSlots

_SECONDS_IN_A_POLL = 1.0


@dataclass
class _Rank:
    slot: ActorSlot
    said: deque[bytes] = field(default_factory=deque)
    poll: Any = None
    """A call that waits on the node for what it says next."""


class RemoteProcesses:
    def __init__(
        self,
        slots: ActorSlots,
        places: Sequence[tuple[ActorSlot, list[str]]],
        environment: Mapping[str, str],
        lent: Mapping[str, str],
        pack: Callable[[Any], bytes],
    ) -> None:
        """`places` has each rank's slot and its GPUs there. `pack` pickles a message for another machine."""
        self.signs = 0
        self._slots = slots
        self._pack = pack
        self._ranks = [_Rank(slot) for slot, _ in places]
        self._id = uuid.uuid4().hex
        self._ended = self._stopped = self._packing = False
        group = {}
        if len(places) > 1:
            first = places[0][0]
            assert first.place
            meeting = f"{first.place.address}:{slots.result(first, first.actor.free_port.remote())}"
            group = {"WORLD_SIZE": str(len(places)), "RATCHET_MEETING": meeting}
        own = [
            {**environment, **(group and group | {"RANK": str(rank)}), **_on_node(places, rank)} for rank in self._all
        ]
        try:
            self._results({rank: self._call(rank, "start", own[rank], lent) for rank in self._all})
        except BaseException:
            self.stop()
            raise

    @property
    def is_lost(self) -> bool:
        return any(each.slot.is_lost for each in self._ranks)

    def send(self, message: Any) -> None:
        self._require_nodes()
        self._packing = True
        content = self._pack(message)
        self._packing = False
        shared = ray.put(content) if len(content) > 2**16 else content  # then it crosses to each node once
        calls = {rank: self._call(rank, "send", shared) for rank in self._all}
        # A worker that is still fetching its model reads nothing. Listening to it shows that it makes progress.
        while ray.wait(list(calls.values()), num_returns=len(calls), timeout=_SECONDS_IN_A_POLL)[1]:
            self._listen(self._all)
        self._results(calls)

    def receive(self, ranks: Sequence[int], timeout: float | None) -> list[tuple[int, bytes]]:
        # Only a node's own word that a worker is silent counts, so that a lost node is never taken for a slow item.
        self._require_nodes()
        started, silent = time.monotonic(), False
        while not (ready := [rank for rank in ranks if self._ranks[rank].said]):
            if silent:
                return []
            self._listen(ranks, min(timeout or _SECONDS_IN_A_POLL, _SECONDS_IN_A_POLL))
            silent = timeout is not None and time.monotonic() - started >= timeout
        messages = [(rank, self._ranks[rank].said.popleft()) for rank in ready]
        if not all(message for _, message in messages):
            raise EOFError
        return messages

    def here(self) -> list[psutil.Process]:
        """Packing may upload a whole model, and meanwhile the progress is this process's own."""
        return [psutil.Process()] if self._packing else []

    def ask(self, rank: int, question: str) -> Any:
        self._require_nodes()
        if self._ended:  # as if it had been killed
            return {"exit_code": -9}.get(question)
        return self._results({rank: self._call(rank, "ask", question)})[rank]

    def kill(self) -> None:
        self._ended = True

    def stop(self) -> None:
        self._ended = True
        ranks, self._stopped = [] if self._stopped else self._ranks, True
        for slot, call in [(each.slot, each.slot.actor.stop.remote(self._name(n))) for n, each in enumerate(ranks)]:
            with suppress(RatchetError):  # what was on a lost node has stopped
                self._slots.result(slot, call)

    @property
    def _all(self) -> range:
        return range(len(self._ranks))

    def _require_nodes(self) -> None:
        """Another worker may have been the first to find this one's node lost."""
        for each in self._ranks:
            if each.slot.is_lost:
                raise self._slots.lose(each.slot)

    def _listen(self, ranks: Sequence[int], seconds: float = _SECONDS_IN_A_POLL) -> None:
        """Until the node of one of these ranks has answered."""
        for rank in ranks:
            self._ranks[rank].poll = self._ranks[rank].poll or self._call(rank, "receive", seconds)
        polls = {self._ranks[rank].poll: self._ranks[rank] for rank in ranks}
        for _ in range(SECONDS_TO_ANSWER):
            answered, _ = ray.wait(list(polls), timeout=1)
            self._require_nodes()
            if self._ended:
                raise EOFError
            for poll in answered:
                each, polls[poll].poll = polls[poll], None
                messages, moved = self._slots.result(each.slot, poll)
                each.said += messages
                self.signs += len(messages) + moved
                return
        raise self._slots.lose(self._ranks[ranks[0]].slot, "no answer")

    def _name(self, rank: int) -> str:
        return f"{self._id}-{rank}"

    def _call(self, rank: int, method: str, *arguments: Any) -> Any:
        return getattr(self._ranks[rank].slot.actor, method).remote(self._name(rank), *arguments)

    def _results(self, calls: Mapping[int, Any]) -> dict[int, Any]:
        return {rank: self._slots.result(self._ranks[rank].slot, call) for rank, call in calls.items()}


def _on_node(places: Sequence[tuple[ActorSlot, list[str]]], rank: int) -> dict[str, str]:
    """A rank sees the GPUs of all ranks on its node, which NCCL needs to connect them directly."""
    slot, _ = places[rank]
    beside = [other for other, (each, _) in enumerate(places) if each.is_beside(slot)]
    return {
        "RATCHET_NODE_SCRATCH": str(slot.scratch),
        "CUDA_VISIBLE_DEVICES": ",".join(gpu for other in beside for gpu in places[other][1]),
    } | ({"LOCAL_RANK": str(beside.index(rank)), "LOCAL_WORLD_SIZE": str(len(beside))} if places[1:] else {})
