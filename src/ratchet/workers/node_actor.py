"""The Ray actor: it holds some of a node's GPUs, and runs the workers that take turns on them.

Each worker is the actor's child, just as it is the flow's on one machine. So one that crashes, hangs or is killed for
its memory is told from a node that is lost, and all of them end with the actor, vLLM included.
"""

import os
import shutil
import socket
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import psutil
import ray

from ratchet.workers.lifetime import scratch_folder
from ratchet.workers.processes import Child
from ratchet.workers.watch import BYTES_THAT_COUNT, footprint


@dataclass(frozen=True)
class NodeInfo:
    node: str
    """Ray's id."""
    address: str
    gpus: list[str]
    version: str


@dataclass
class _Hosted:
    child: Child
    said: SimpleQueue[bytes] = field(default_factory=SimpleQueue)
    """An empty message is the last."""
    footprint: int = 0

    def listen(self) -> None:
        """So that a replica works on while the flow attends to the others."""
        with suppress(EOFError, OSError, TypeError):  # the last if the pipe is closed under it
            while True:
                self.said.put(self.child.pipe.recv_bytes())
        self.said.put(b"")


class NodeActor:
    def __init__(self) -> None:
        self._hosted: dict[str, _Hosted] = {}
        self._address = ray.util.get_node_ip_address()
        self._until_the_end = ExitStack()

    def place(self) -> NodeInfo:
        gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
        return NodeInfo(ray.get_runtime_context().get_node_id(), self._address, gpus, version("ratchet-llm"))

    def make_scratch(self) -> Path:
        return self._until_the_end.enter_context(scratch_folder())

    def remove(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)

    def free_port(self) -> int:
        with socket.socket(socket.AF_INET6 if ":" in self._address else socket.AF_INET) as probe:
            probe.bind((self._address, 0))
            return probe.getsockname()[1]

    def start(self, name: str, environment: Mapping[str, str], lent: Mapping[str, str]) -> None:
        """`lent` are variables from the flow's machine, for a node that has none of its own."""
        # Ray limits an actor to one thread unless the user has chosen, and an offloaded optimizer needs them all.
        if "OMP_NUM_THREADS" not in psutil.Process().environ():
            os.environ.pop("OMP_NUM_THREADS", None)
        own = ("AWS_",) if "AWS_ACCESS_KEY_ID" in os.environ else ()  # halves of two identities make none
        defaults = self._network() | dict(lent)
        lacking = {key: value for key, value in defaults.items() if key not in os.environ and not key.startswith(own)}
        hosted = self._hosted[name] = _Hosted(Child(lacking | dict(environment)))
        threading.Thread(target=hosted.listen, daemon=True).start()

    def send(self, name: str, message: bytes) -> None:
        with suppress(OSError):  # `receive` tells that it has ended
            self._hosted[name].child.pipe.send_bytes(message)

    def receive(self, name: str, seconds: float) -> tuple[list[bytes], bool]:
        """What it has said. If that is nothing within `seconds`, whether it has read, written or allocated much."""
        hosted = self._hosted[name]
        try:
            return [hosted.said.get(timeout=seconds), *(hosted.said.get() for _ in range(hosted.said.qsize()))], False
        except Empty:
            now = footprint(hosted.child.family())
            if moved := abs(now - hosted.footprint) >= BYTES_THAT_COUNT:
                hosted.footprint = now
            return [], moved

    def ask(self, name: str, question: str) -> Any:
        return getattr(self._hosted[name].child, question)()

    def stop(self, name: str) -> None:
        if hosted := self._hosted.pop(name, None):
            hosted.child.stop()

    def _network(self) -> dict[str, str]:
        """gloo would take the address of the host's name, which is often a loopback one."""
        for card, addresses in psutil.net_if_addrs().items():
            if any(each.address == self._address for each in addresses):
                return {"GLOO_SOCKET_IFNAME": card}
        return {}
