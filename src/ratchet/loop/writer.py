"""The one object that writes a run's journal. Stages read the run's state from it, and commit through it."""

import logging
import threading
from collections.abc import Iterable, Sequence

from ratchet.errors import RatchetError
from ratchet.history import plan
from ratchet.history.pruning import prune_as_writer
from ratchet.history.state import State
from ratchet.loop import preemption
from ratchet.models.locate import ModelFolder
from ratchet.recipe import Recipe
from ratchet.runtime.busy import BusyLog
from ratchet.runtime.weights import Weights
from ratchet.store.entries import (
    Entry,
    Evaluated,
    Measured,
    Released,
    Shard,
    Snapshot,
    Trained,
    Update,
    Writer,
)
from ratchet.store.journal import Journal, TakenOver

log = logging.getLogger(__name__)


class Stopping(RatchetError):
    """Ends a stage that works beside the one that has stopped the run."""

    def __init__(self) -> None:
        super().__init__("The run is stopping, so this stage does too.")


class _Fold(threading.local):
    def __init__(self) -> None:
        self.state = State()


class RunWriter:
    """Any thread may commit, and read `state`: each has its own, so that none changes while it is being read."""

    def __init__(
        self,
        recipe: Recipe,
        journal: Journal,
        writer: Writer,
        models: Iterable[ModelFolder] = (),
        busy: BusyLog | None = None,
    ) -> None:
        self.recipe = recipe
        self.goal = recipe
        """The recipe, with the iterations that this writer is to reach."""
        self.folder = journal.folder
        self.writer = writer
        self._journal = journal
        self._models = list(models)
        self._busy = busy or BusyLog()
        self.is_stopping = False
        """Once it is, work is no longer committed."""
        self._fold, self._lock = _Fold(), threading.Lock()
        self._has_leftovers = True
        self._pruned_among = -1

    @property
    def entries(self) -> Sequence[Entry]:
        """Grows with each commit."""
        return self._journal.entries

    @property
    def state(self) -> State:
        return self._fold.state.apply(self._journal.entries[self._fold.state.entries :])

    def commit(self, entry: Entry) -> None:
        if is_work := isinstance(entry, Shard | Measured | Snapshot | Update | Evaluated):
            for model in self._models:
                model.require_unchanged()  # weights are mapped from their files, so an overwrite reaches loaded ones
        with self._lock:
            if self.is_stopping and hasattr(entry, "iteration"):
                raise Stopping
            entry.spans = self._busy.take()
            self._journal.append(entry, self.writer.id)
        if is_work:
            preemption.stop_if_noticed()

    def catch_up(self, to_retry: bool = True) -> None:
        """Before a stage is tried again: a commit that reported an error may have gone through."""
        with self._lock:
            if self.is_stopping and to_retry:
                raise Stopping
            self._has_leftovers = True
            self._journal.catch_up(self.writer.id)

    def weights(self, iteration: int) -> Weights:
        """Where a worker can find an iteration's weights."""
        state = self.state
        if iteration == 0:
            return Weights()
        if iteration not in state.trained:
            return Weights(iteration, steps=state.updates[iteration].steps)
        entry = state.trained[iteration]
        if iteration in state.awaited:
            return Weights(iteration, self.folder, entry.model, steps=entry.steps, awaits_state=True)
        resume_state = entry.resume_state if entry.number in state.resumable else []
        steps = entry.steps if resume_state else 0  # a fresh optimizer warms up again
        return Weights(iteration, self.folder, entry.model, resume_state, steps)

    def weights_entry(self, iteration: int) -> int:
        """The entry that names an iteration's weights. The journal's first names the starting model."""
        return self.state.updates[iteration].number if iteration else 1

    def release(self, entry: Trained | Snapshot) -> None:
        self.commit(Released(entry=entry.number))
        self.remove_resume_state(entry)

    def release_unneeded(self) -> None:
        for entry in plan.unneeded_resume_states(self.state):
            self.release(entry)

    def remove_resume_state(self, entry: Trained | Snapshot) -> None:
        self.folder.remove([file.key for file in entry.resume_state])

    def prune(self) -> None:
        """Apply `keep_checkpoints`, while no stage runs. What cannot be deleted now is no reason to stop the run."""
        keep, checkpoints = self.recipe.keep_checkpoints, len(self.state.trained)
        if keep is None or (checkpoints == self._pruned_among and not self._has_leftovers):
            return
        try:
            pruning = prune_as_writer(self._journal, self.state, self.writer.id, keep, sweep=self._has_leftovers)
        except TakenOver:
            raise
        except RatchetError as error:
            log.warning("Old checkpoints stay for now. %s", error)
            self._has_leftovers = True
            return
        if pruning.checkpoints:
            log.info("Pruned the checkpoint of iteration %s.", ", ".join(map(str, pruning.checkpoints)))
        self._has_leftovers = False
        self._pruned_among = checkpoints if self.state.finished + 1 not in self.state.trained else -1
