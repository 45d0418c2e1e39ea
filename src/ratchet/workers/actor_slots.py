"""A run's actors in a Ray cluster: asking for them, waiting for room, and replacing those of a lost node."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from ratchet import progress
from ratchet.errors import InputError, RatchetError
from ratchet.workers.node_actor import NodeActor, NodeInfo
from ratchet.workers.worker import NodeLost

log = logging.getLogger(__name__)

SECONDS_TO_ANSWER = 120
"""An actor only relays, so one that is silent for this long is as good as lost."""


@dataclass(eq=False)
class ActorSlot:
    """An actor that Ray has been asked for."""

    actor: Any
    placing: Any
    place: NodeInfo | None = None
    scratch: Path | None = None
    """One folder for all the actors of a node."""
    is_lost: bool = False

    def is_beside(self, other: "ActorSlot") -> bool:
        return (self.place and self.place.node, self.scratch) == (other.place and other.place.node, other.scratch)


class ActorSlots:
    def __init__(self, needs: Mapping[str, int], wait_minutes: float) -> None:
        """`needs` has the GPUs of each slot, by a name for messages. One that needs none takes a CPU."""
        self._needs = needs
        self._wait_minutes = wait_minutes
        self._slots: dict[str, ActorSlot] = {}
        self._lock = threading.RLock()

    def take(self, names: Sequence[str], enough: Callable[[Any], bool] = all) -> dict[str, ActorSlot]:
        """Those of the slots that have a place, once `enough` of them have."""
        with self._lock:
            if not self._slots:
                # The largest first, before small ones leave no node with room for them.
                for size in sorted({max(gpus, 1) for gpus in self._needs.values()}, reverse=True):
                    alike = [name for name, gpus in self._needs.items() if max(gpus, 1) == size]
                    self._slots |= {name: self._request(name) for name in alike}
                    self._wait_for(alike, all)
            return self._wait_for(names, enough)

    def result(self, slot: ActorSlot, call: Any) -> Any:
        try:
            return ray.get(call, timeout=SECONDS_TO_ANSWER)
        except RayTaskError as error:
            if not isinstance(error.cause, OSError):
                raise
            raise RatchetError(f"On the node {_name(slot)}: {error.cause}.") from None
        except RayError as error:
            raise self.lose(slot, "out of memory" if "memory" in type(error).__name__.lower() else "") from None

    def lose(self, slot: ActorSlot, reason: str = "") -> NodeLost:
        """Give up all actors of its node, since they share a scratch folder, and ask for new ones."""
        with self._lock:
            for name, each in self._slots.items():
                if each is slot or (slot.scratch and each.is_beside(slot)):
                    each.is_lost = True
                    ray.kill(each.actor)
                    self._slots[name] = self._request(name)
        return NodeLost(f"The workers on the node {_name(slot)} are lost{reason and f' ({reason})'}.")

    def remove_everywhere(self, name: str) -> None:
        """From each node's scratch folder."""
        for slot in {each.place.node: each for each in self._slots.values() if each.place}.values():
            if slot.scratch:
                slot.actor.remove.remote(slot.scratch / name)

    def leave(self) -> None:
        slots, self._slots = self._slots, {}
        for slot in slots.values():
            ray.kill(slot.actor)

    def _request(self, name: str) -> ActorSlot:
        gpus = self._needs[name]
        needs: dict[str, Any] = {"num_gpus": gpus, "num_cpus": 0} if gpus else {"num_cpus": 1}
        spread = "DEFAULT" if gpus else "SPREAD"
        actor = ray.remote(NodeActor).options(max_concurrency=64, scheduling_strategy=spread, **needs).remote()
        return ActorSlot(actor, actor.place.remote())

    def _wait_for(self, names: Sequence[str], enough: Callable[[Any], bool]) -> dict[str, ActorSlot]:
        started = last_line = time.monotonic()
        while True:
            for name in names:
                self._settle(self._slots[name])
            placed = {name: self._slots[name] for name in names if self._slots[name].scratch}
            if enough(name in placed for name in names):
                return placed
            waiting = [name for name in names if name not in placed]
            if time.monotonic() - started > 60 * self._wait_minutes:
                raise RatchetError(
                    f"The cluster has had no room for {self._wait_minutes:g} minutes (ray.wait_minutes) for "
                    f"{self._wanted(waiting)}. Add nodes or ask for less, and run again."
                )
            if time.monotonic() - last_line > progress.SECONDS_BETWEEN_LINES:
                log.info("Waiting for room in the cluster for %s.", self._wanted(waiting))
                last_line = time.monotonic()
            progress.pulse()
            time.sleep(0.1)

    def _settle(self, slot: ActorSlot) -> None:
        """Learn its place, if Ray has found one."""
        if slot.scratch or not ray.wait([slot.placing], timeout=0)[0]:
            return
        try:
            place = slot.place = ray.get(slot.placing)
        except RayError as error:
            if isinstance(error, RayActorError) and not error.actor_init_failed:
                self.lose(slot)
                return
            raise InputError(
                f"A node cannot start Ratchet's actor: {str(error).strip().splitlines()[-1].rstrip('.')}. Install "
                "Ratchet on every node, in the environment that Ray runs in."
            ) from None
        if place.version != version("ratchet-llm"):
            raise InputError(
                f"The node {_name(slot)} has Ratchet {place.version}, and this machine {version('ratchet-llm')}. "
                "Install the same on both."
            )
        beside = (each.scratch for each in self._slots.values() if each.place and each.place.node == place.node)
        slot.scratch = next(filter(None, beside), None) or self.result(slot, slot.actor.make_scratch.remote())

    def _wanted(self, names: Sequence[str]) -> str:
        gpus, free = self._needs[names[0]], ray.available_resources()
        more = f" and {len(names) - 1} more" if names[1:] else ""
        return (
            f"{names[0]} ({f'{gpus} GPUs in one node' if gpus > 1 else 'a GPU' if gpus else 'a CPU'}){more}; "
            f"{free.get('GPU', 0):g} GPUs and {free.get('CPU', 0):g} CPUs are free"
        )


def _name(slot: ActorSlot) -> str:
    return f"{slot.place.address} ({slot.place.node[:8]})" if slot.place else "that Ray chose"
