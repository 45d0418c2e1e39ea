"""Places workers on a Ray cluster. This module is imported only when a recipe has an address."""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from ratchet.errors import InputError, RatchetError, first_line
from ratchet.recipe import Recipe
from ratchet.recipe.hardware import Endpoint, Role
from ratchet.runtime.gpus import GpuAssignment, assign_gpus
from ratchet.runtime.launcher import BuildSampler, LocalLauncher
from ratchet.runtime.replicas import Replicas
from ratchet.runtime.staging import FileStager, StagedFolder
from ratchet.store.entries import File
from ratchet.store.objects import Store
from ratchet.workers.actor_slots import ActorSlots
from ratchet.workers.remote import RemoteProcesses
from ratchet.workers.worker import Worker

if TYPE_CHECKING:
    from ratchet.roles.sampler import Sampler
    from ratchet.roles.trainer import Trainer

_AWS = ["ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN", "ENDPOINT_URL", "ENDPOINT_URL_S3", "DEFAULT_REGION"]

_SLOT_NAMES: dict[Role, str] = {
    "trainer": "rank {} of the trainer",
    "sampler": "replica {} of the sampler",
    "scorer": "the rewards",
    "teacher": "the teacher",
}


class ClusterLauncher(LocalLauncher):
    """A path under `scratch` is here only a name for the folder that each node has in its own."""

    shares_disk = False

    def __init__(self, recipe: Recipe, roles: Collection[Role], scratch: Path, handover: Store) -> None:
        super().__init__(assignment := _assign_gpus(recipe, roles), scratch)
        self._handover = handover
        self._one_at_a_time = recipe.generate.engine == "transformers" and not recipe.generate.plays_episodes
        self._stager = FileStager(scratch, handover, recipe.ray.reward_files)
        self._lent = _variables(recipe)
        self._slots_of: dict[Role, list[tuple[str, list[int]]]] = {role: [] for role in roles}
        """For each process, the name of its slot, and which of that slot's GPUs it uses."""
        needs, names, blocks = {}, dict[str, str](), assignment.blocks()
        one_worker = recipe.generate.engine == "transformers" and assignment.ranks == assignment.replicas == 1
        one_worker &= not recipe.generate.lag
        for role in roles:
            for index, share in enumerate(assignment.shares(role)):
                block = next((block for block in blocks if set(share) & set(block)), [])
                name = _SLOT_NAMES[role].format(index)
                if block or (one_worker and role in ("sampler", "trainer")):
                    name = names.setdefault(",".join(block), name)
                needs[name] = len(block)
                self._slots_of[role].append((name, [block.index(gpu) for gpu in share]))
        self.slots = ActorSlots(needs, recipe.ray.wait_minutes)

    def where(self, role: Role, replica: int | None = None) -> dict[str, Any]:
        wanted = self._slots_of[role]
        launch = partial(self._launch, wanted if replica is None else [wanted[replica]])
        return {"launch": launch, "on_work": partial(self.busy.add, role)}

    def start_sampler(self, build: BuildSampler, stuck_after: float) -> Replicas:
        names = [name for name, _ in self._slots_of["sampler"]]

        def placed() -> list[int]:
            taken = self.slots.take(names, enough=any)
            return [index for index, name in enumerate(names) if name in taken]

        def start(replica: int) -> "Worker[Sampler]":
            return Worker("sampler", build(1), stuck_after=stuck_after, **self.where("sampler", replica))

        return Replicas(start, placed, self._one_at_a_time)

    def fetch(self, folder: Path, store: Store, files: Sequence[File]) -> None:
        self._stager.staged.setdefault(folder, StagedFolder(folder.name, store, files))

    def share(self, folder: Path, trainer: "Trainer") -> None:
        self.fetch(folder, self._handover, trainer.upload_model(folder, self._handover, folder.name))

    def discard(self, folder: Path) -> None:
        self.slots.remove_everywhere(folder.name)
        if (staged := self._stager.staged.pop(folder, None)) and staged.store is self._handover:
            self._handover.remove([file.key for file in staged.files])

    def leave(self) -> None:
        self.slots.leave()
        with suppress(RatchetError):  # pruning sweeps up what is left
            for staged in self._stager.staged.values():
                if staged.store is self._handover:
                    self._handover.remove([file.key for file in staged.files])

    def _launch(self, wanted: list[tuple[str, list[int]]], _: int, environment: Mapping[str, str]) -> RemoteProcesses:
        taken, places = self.slots.take([name for name, _ in wanted]), []
        for name, indices in wanted:
            place = taken[name].place
            assert place
            places.append((taken[name], [place.gpus[index] for index in indices]))
        return RemoteProcesses(self.slots, places, environment, self._lent, self._stager.pack)


@contextmanager
def cluster(recipe: Recipe, roles: Collection[Role], scratch: Path, handover: Store) -> Iterator[ClusterLauncher]:
    with _connected(recipe.ray.address or ""):
        launcher = ClusterLauncher(recipe, roles, scratch, handover)
        try:
            yield launcher
        finally:
            launcher.leave()


@contextmanager
def _connected(address: str) -> Iterator[None]:
    if ray.is_initialized():  # by the user's own script
        yield
        return
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        if address != "auto":  # Ray would try for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        raise InputError(
            f"Cannot join the Ray cluster at {address}: {first_line(error)}. Check ray.address, and start the run on "
            "one of the cluster's nodes."
        ) from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray replaces the handler by which a flow run is cancelled
    with redirect_stdout(sys.stderr):  # where Ray would report a lost node, among the results
        try:
            yield
        finally:
            ray.shutdown()


def _assign_gpus(recipe: Recipe, roles: Collection[Role]) -> GpuAssignment:
    nodes = [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]
    count, grows = recipe.ray.gpus or sum(nodes), "If the cluster grows on demand, set ray.gpus."
    if recipe.device == "cuda" and not count:
        raise InputError(f"The recipe asks for the device cuda, and the cluster has no GPU. {grows}")
    try:
        assignment = assign_gpus(recipe, roles, [str(index) for index in range(count)])
    except InputError as error:
        raise InputError(f"{error} {'ray.gpus sets how many are visible.' if recipe.ray.gpus else grows}") from None
    if not recipe.ray.gpus and (together := max(map(len, assignment.blocks()), default=0)) > max(nodes):
        raise InputError(
            f"The recipe needs {together} GPUs in one node, and the cluster's largest has {max(nodes)}. Lower "
            f"generate.vllm.tensor_parallel_size, or name fewer in gpus.scorer. {grows}"
        )
    return assignment


def _variables(recipe: Recipe) -> dict[str, str]:
    """They travel in calls to the actors. Ray would store and log those of a runtime environment."""
    keys = [section.api_key_variable for _, section, _, _ in recipe.walk() if isinstance(section, Endpoint)]
    names = [*(f"AWS_{name}" for name in _AWS), *keys, *recipe.ray.variables]
    return {name: os.environ[name] for name in names if name in os.environ}
