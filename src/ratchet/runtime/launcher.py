"""Where a job's workers run, and how a model gets from one to another. On one machine they share a disk."""

import logging
import shutil
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ratchet.recipe import Recipe
from ratchet.recipe.cluster import Ray
from ratchet.recipe.hardware import Gpus, Role
from ratchet.runtime.busy import BusyLog
from ratchet.runtime.gpus import GpuAssignment
from ratchet.store.entries import File
from ratchet.store.objects import Store
from ratchet.workers import early
from ratchet.workers.handle import Handle
from ratchet.workers.worker import Worker

if TYPE_CHECKING:
    from ratchet.roles.sampler import Sampler
    from ratchet.roles.trainer import Trainer

log = logging.getLogger(__name__)

BuildSampler = Callable[[int], Callable[[], "Sampler"]]
"""From how many vLLM servers the worker is to run."""


class LocalLauncher:
    shares_disk = True
    """Whether this process sees the files that workers write."""

    def __init__(self, gpus: GpuAssignment, scratch: Path) -> None:
        self.gpus = gpus
        self.scratch = scratch
        self.busy = BusyLog()

    def where(self, role: Role) -> dict[str, Any]:
        """The options with which a `Worker` starts in the role's place."""
        launch, on_work = partial(early.launch, role), partial(self.busy.add, role)
        return {"environment": self.gpus.environment(role), "launch": launch, "on_work": on_work}

    def start_sampler(self, build: BuildSampler, stuck_after: float) -> "Handle[Sampler]":
        return Worker("sampler", build(self.gpus.replicas), stuck_after=stuck_after, **self.where("sampler"))

    def start_trainer(self, build: Callable[[], "Trainer"], stuck_after: float, advice: str) -> "Handle[Trainer]":
        where = self.where("trainer")
        return Worker("trainer", build, ranks=self.gpus.ranks, stuck_after=stuck_after, advice=advice, **where)

    def make_scratch(self, role: Role) -> Path:
        (folder := self.scratch / f"{role}-{uuid.uuid4().hex[:4]}").mkdir()
        return folder

    def new_folder(self) -> Path:
        """A place for a model that the sampler can read."""
        return self.scratch / f"model-{uuid.uuid4().hex[:8]}"

    def fetch(self, folder: Path, store: Store, files: Sequence[File]) -> None:
        """Let workers find a stored model in `folder`, unless it is there already."""
        if not folder.exists():
            store.download_folder(files, folder)

    def share(self, folder: Path, trainer: "Trainer") -> None:
        """Let workers find a model that the trainer has saved in `folder`, and that is no checkpoint."""

    def discard(self, folder: Path) -> None:
        shutil.rmtree(folder)


def without_cluster(recipe: Recipe) -> Recipe:
    """The recipe for a command that has no store to share with a cluster, and so works on this machine."""
    if recipe.ray.address:
        log.warning("Only a run uses ray.address. This command works on this machine, with one worker for each role.")
    return on_one_machine(recipe)


def on_one_machine(recipe: Recipe) -> Recipe:
    if not recipe.ray.address:
        return recipe
    alone = recipe.model_copy(update={"ray": Ray(), "gpus": Gpus()}, deep=True)
    alone.device = "auto" if recipe.device == "cuda" else recipe.device
    alone.train.processes = alone.generate.vllm.replicas = alone.generate.vllm.tensor_parallel_size = 1
    return alone
