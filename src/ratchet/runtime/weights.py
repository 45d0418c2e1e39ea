"""Which weights each worker holds, and how they get from the trainer or the store to a worker that needs them."""

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

from ratchet.errors import TransientError
from ratchet.models.locate import ModelFolder
from ratchet.runtime.launcher import LocalLauncher
from ratchet.runtime.pool import WorkerPool
from ratchet.runtime.turns import GpuTurns
from ratchet.store.entries import File
from ratchet.store.objects import Store
from ratchet.workers.handle import Handle

if TYPE_CHECKING:
    from ratchet.roles.sampler import Sampler
    from ratchet.roles.trainer import Trainer


@dataclass(frozen=True)
class Weights:
    """An iteration's weights, and where they are stored. The default is the starting model."""

    iteration: int | None = 0
    """None for a snapshot."""
    store: Store | None = None
    """None for the starting model, and for weights between checkpoints, which only the trainer has."""
    model: Sequence[File] = ()
    resume_state: Sequence[File] = ()
    steps: int = 0
    awaits_state: bool = False
    """The resume state is not stored yet. A trainer that has to load these weights may not train on."""


class WeightSync:
    _last_trainer: "Handle[Trainer]"

    def __init__(self, pool: WorkerPool, turns: GpuTurns, launcher: LocalLauncher) -> None:
        self.launcher = launcher
        self._pool = pool
        self._turns = turns
        self._holds: WeakKeyDictionary[Handle[Any], int | None] = WeakKeyDictionary()
        """The iteration whose weights a worker has loaded, if they are those of one."""
        self._folders: dict[int, Path] = {}
        self._lacks_optimizer: WeakSet[Handle[Any]] = WeakSet()
        self._uploader: Handle[Trainer] | None = None
        self._kept: dict[int, ModelFolder] = {}
        """For a sampler that lags. It is loaded from another thread, which therefore touches nothing else here."""
        self._holds_lock = threading.Lock()

    def load_sampler(self, weights: Weights) -> "Handle[Sampler]":
        sampler, iteration = self._pool.sampler, weights.iteration
        if self._pool.trainer_samples:
            self.load_trainer(weights)
            return self._pool.sampler
        # A sampler that has slept, or is restarted, reads its weights again. So their folder must still be there.
        kept = self._kept.get(iteration or 0)
        is_loaded = self._holds.get(sampler) == iteration and (not iteration or kept or iteration in self._folders)
        folder = None if is_loaded else kept or self._folder(weights)
        self._turns.take("sampler", sampler)
        if folder:
            with self._holds_lock:
                self._holds[sampler] = None
            sampler.remote.load(folder)
            self._holds[sampler] = iteration
        return sampler

    def keep(self, weights: Weights, when_free: Callable[[], None] | None = None) -> None:
        """Set them aside, so that the sampler can take them at any time and the trainer can go on.

        `when_free` returns once the sampler is idle, and needs these weights next.
        """
        assert weights.iteration
        self._kept[weights.iteration] = self._folder(weights)

    def keeps(self, iteration: int) -> bool:
        return iteration in self._kept

    def store_kept(self, iteration: int, store: Store, prefix: str) -> list[File]:
        """As the `model` of `Weights`, the files let a later writer `keep` them without the trainer."""
        return self._last_trainer.remote.upload_model(self._kept[iteration].path, store, prefix)

    def keep_only(self, iterations: Collection[int]) -> None:
        for iteration in self._kept.keys() - iterations:
            self._discard(self._kept.pop(iteration).path)

    def load_trainer(self, weights: Weights, to_change: bool = False) -> "Trainer":
        """Once it is given them `to_change`, its weights are no iteration's until `trained` says so."""
        self._turns.take("trainer", trainer := self._pool.trainer)
        lacks_optimizer = trainer in self._lacks_optimizer and (to_change or not weights.awaits_state)
        if weights.iteration is None or self._holds.get(trainer) != weights.iteration or lacks_optimizer:
            self._holds[trainer] = None
            (self._lacks_optimizer.add if weights.awaits_state else self._lacks_optimizer.discard)(trainer)
            if weights.store and weights.resume_state:
                trainer.remote.restore(weights.store, weights.resume_state, weights.steps)
            elif (weights.store and not (weights.awaits_state and to_change)) or weights.iteration == 0:
                trainer.remote.reset(self._folder(weights))
            else:
                raise TransientError(
                    "The trainer was lost, so the updates since the last checkpoint must be made again."
                )
        self._holds[trainer] = None if to_change else weights.iteration
        self._last_trainer = trainer
        return trainer.remote

    def trainer_holds(self, iteration: int) -> bool:
        """With its optimizer."""
        return self._holds.get(trainer := self._pool.trainer) == iteration and trainer not in self._lacks_optimizer

    def start_saving_state(self, store: Store, prefix: str) -> None:
        """Returns once the state is off the GPUs. The ranks then upload it, and leave receipts."""
        self._uploader = self._last_trainer
        self._uploader.remote.start_saving_state(store, prefix)

    def finish_saving_state(self) -> None:
        """Returns once no upload is under way, whether the last one has ended or was lost with its trainer."""
        uploader, self._uploader = self._uploader, None
        if uploader and uploader.alive:
            uploader.remote.finish_saving_state()

    def save_rebuilt_state(self, checkpoint: Weights, prefix: str) -> list[File]:
        """After its steps were taken again. They may have rounded otherwise, so the stored model has the last word."""
        assert checkpoint.store
        self._holds[self._last_trainer] = None
        return self._last_trainer.remote.save_state(checkpoint.store, prefix, self._folder(checkpoint))

    def trained(self, iteration: int, folder: Path | None = None) -> None:
        """The trainer now holds this iteration's weights, and has saved them in `folder` if they are a checkpoint."""
        # An earlier try at this iteration may have left other weights under its number.
        with self._holds_lock:
            outdated = [worker for worker, held in self._holds.items() if held == iteration and held not in self._kept]
        self._holds.update(dict.fromkeys(outdated))
        if earlier := self._folders.pop(iteration, None):
            self._discard(earlier)
        self._holds[self._last_trainer] = iteration  # and not a successor, should it have died since
        if folder:
            self._remember(iteration, folder)

    def _folder(self, weights: Weights) -> ModelFolder:
        iteration = weights.iteration
        if not iteration:
            return self._pool.start_model
        if (folder := self._kept[iteration].path if iteration in self._kept else self._folders.get(iteration)) is None:
            folder = self.launcher.new_folder()
            if not weights.store:
                trainer = self.load_trainer(weights)
                trainer.save_model(folder, seal=False)
                self.launcher.share(folder, trainer)
        if weights.store:
            self.launcher.fetch(folder, weights.store, weights.model)
        self._remember(iteration, folder)
        return ModelFolder(f"the model of iteration {iteration}", folder)

    def _remember(self, iteration: int, folder: Path) -> None:
        """Keep the two models last used, so that a sampler can load its own again and a rejection needs no download."""
        self._folders.pop(iteration, None)
        self._folders[iteration] = folder
        while len(self._folders) > 2:
            self._discard(self._folders.pop(next(iter(self._folders))))

    def _discard(self, folder: Path) -> None:
        if folder not in [*self._folders.values(), *(each.path for each in self._kept.values())]:
            self.launcher.discard(folder)
