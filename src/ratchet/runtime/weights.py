"""Which weights each worker holds, and how they get from the trainer or the store to a worker that needs them."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

from ratchet.errors import TransientError, WeightsLost
from ratchet.models.locate import ADAPTER_CONFIG, ModelFolder
from ratchet.recipe import Recipe
from ratchet.recipe.weight_sync import direct_sync, sends_adapters
from ratchet.runtime.direct import DirectSync
from ratchet.runtime.launcher import LocalLauncher
from ratchet.runtime.pool import WorkerPool
from ratchet.runtime.proofs import Proofs
from ratchet.runtime.turns import GpuTurns
from ratchet.runtime.weight_folders import WeightFolders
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
        self.folders = WeightFolders(launcher)
        self._holds_lock = threading.Lock()
        self._lacks_optimizer: WeakSet[Handle[Any]] = WeakSet()
        self._uploader: Handle[Trainer] | None = None
        self._direct: DirectSync | None = None
        self._lags = self.sends_adapters = False
        self._sampler_was_sent = False
        """Its weights came straight from the trainer, so it loses them if it sleeps."""

    def prove(self, recipe: Recipe) -> None:
        """Try the quicker way that the recipe calls for, and from now on take it. Until then, weights go as files."""
        if "sampler" not in self._pool.roles or not (direct_sync(recipe) or sends_adapters(recipe)):
            return
        self.load_trainer(Weights())
        self._lags = recipe.generate.lag > 0
        proofs = Proofs(self._pool, self._turns, self.launcher, self._last_trainer)
        self._holds[self._pool.sampler] = None
        if path := direct_sync(recipe):
            self._direct = proofs.direct(path)
        else:
            self.sends_adapters = proofs.takes_adapters()

    def load_sampler(self, weights: Weights) -> "Handle[Sampler]":
        sampler, iteration = self._pool.sampler, weights.iteration or 0
        if self._pool.trainer_samples:
            self.load_trainer(weights)
            return self._pool.sampler
        kept = self.folders.kept.get(iteration)
        has_folder = not iteration or self.folders.find(iteration) is not None
        # A sampler that has slept, or is restarted, reads its weights again. So their folder must still be there.
        is_sure = self._turns.is_on_gpu("sampler", sampler) if self._sampler_was_sent else has_folder
        if self._holds.get(sampler) == iteration and is_sure:
            self._turns.take("sampler", sampler)
            return sampler
        if self._lags and not (has_folder or weights.store):  # the trainer has gone on, and is another thread's
            self.folders.kept.pop(iteration, None)
            raise WeightsLost(f"The sampler has lost the weights of iteration {iteration}.")
        # Under a lag, only a checkpoint that is being evaluated is not kept, and the trainer waits for its verdict.
        if self._direct and iteration and not kept and self._is_quickest_from_trainer(weights, has_folder):
            return self._send(self._direct, weights)
        folder = kept or self._folder(weights)
        self._turns.take("sampler", sampler)
        with self._holds_lock:
            self._holds[sampler], self._sampler_was_sent = None, False
        (sampler.remote.load_adapter if folder.path in self.folders.adapters else sampler.remote.load)(folder)
        self._holds[sampler] = iteration
        return sampler

    def keep(self, weights: Weights, when_free: Callable[[], None] | None = None) -> None:
        """Set them aside, so that the sampler can take them at any time and the trainer can go on.

        `when_free` returns once the sampler is idle, and needs these weights next.
        """
        assert weights.iteration
        may_sleep = self.launcher.gpus.sharing_with("sampler")
        if self._direct and when_free and not (may_sleep or weights.store):
            when_free()
            self._send(self._direct, weights)
            self.folders.kept[weights.iteration] = None
        else:
            self.folders.kept[weights.iteration] = self._folder(weights)

    def store_kept(self, iteration: int, store: Store, prefix: str) -> list[File]:
        """As the `model` of `Weights`, the files let a later writer `keep` them. Empty if no folder holds them."""
        kept = self.folders.kept[iteration]
        return self._last_trainer.remote.upload_model(kept.path, store, prefix) if kept else []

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
            outdated = [worker for worker, held in self._holds.items() if held == iteration]
        if iteration not in self.folders.kept:
            self._holds.update(dict.fromkeys(outdated))
        self.folders.forget(iteration)
        self._holds[self._last_trainer] = iteration  # and not a successor, should it have died since
        if folder:
            self.folders.remember(iteration, folder)

    def _is_quickest_from_trainer(self, weights: Weights, has_folder: bool) -> bool:
        """Not if it would have to come back onto its GPUs for weights that a folder holds, or load them first."""
        if not (has_folder or weights.store):
            return True
        trainer = self._pool.trainer
        return self._holds.get(trainer) == weights.iteration and self._turns.is_on_gpu("trainer", trainer)

    def _send(self, direct: DirectSync, weights: Weights) -> "Handle[Sampler]":
        self.load_trainer(weights)
        self._holds[self._pool.sampler], self._sampler_was_sent = None, True
        self._holds[sampler := direct.send(self._last_trainer)] = weights.iteration
        return sampler

    def _folder(self, weights: Weights) -> ModelFolder:
        iteration = weights.iteration
        if not iteration:
            return self._pool.start_model
        folder = self.folders.find(iteration) or self._new_folder(weights)
        if weights.store:
            self.launcher.fetch(folder, weights.store, weights.model)
        self.folders.remember(iteration, folder)
        return ModelFolder(f"the model of iteration {iteration}", folder)

    def _new_folder(self, weights: Weights) -> Path:
        """It is filled here, unless they are stored."""
        folder = self.launcher.new_folder()
        if any(file.key.endswith(f"/model/{ADAPTER_CONFIG}") for file in weights.model):  # from `store_kept`
            if not self.sends_adapters:
                raise WeightsLost("They were stored as an adapter, which this sampler does not take.")
            self.folders.adapters.add(folder)
        elif not weights.store:
            trainer = self.load_trainer(weights)
            if self.sends_adapters:
                trainer.save_adapter(folder)
                self.folders.adapters.add(folder)
            else:
                trainer.save_model(folder, seal=False)
            self.launcher.share(folder, trainer)
        return folder
