"""From the trainer's weights to a committed checkpoint."""

import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from ratchet.errors import RatchetError, TransientError
from ratchet.history import plan
from ratchet.loop.shards import fresh_key
from ratchet.loop.writer import RunWriter
from ratchet.runtime.weights import WeightSync
from ratchet.store import receipts
from ratchet.store.entries import File, StateStored, Trained, Update
from ratchet.store.journal import TakenOver
from ratchet.store.retries import impatience

if TYPE_CHECKING:
    from ratchet.roles.trainer import Trainer


DuringUpload = Callable[[int], futures.Future[Any]] | None
"""Starts work on an iteration's checkpoint, which is not committed yet."""


def save(
    run: RunWriter,
    weights: WeightSync,
    trainer: "Trainer",
    update: Update,
    skipped: str | None,
    during_upload: DuringUpload,
) -> None:
    """Commits the model, while the sampler starts on it if that can be. The resume state follows: see `settle`."""
    started, store = time.monotonic(), run.folder
    settle(run, weights, wait=True)  # host memory holds one resume state at a time
    prefix = fresh_key(update.iteration, "train", "checkpoint")
    model_key, state_key = f"{prefix}/model", f"{prefix}/state"
    digest = trainer.save_model(folder := weights.launcher.new_folder())
    weights.trained(update.iteration, folder)

    def commit(model: list[File]) -> None:
        fields = update.model_dump(exclude={"time"})
        fields["seconds"] = round(update.seconds + time.monotonic() - started, 3)
        run.commit(
            Trained(weights=digest, model=model, resume_state=[], state_follows=state_key, skipped=skipped, **fields)
        )

    if not weights.launcher.shares_disk:
        model = trainer.upload_model(folder, store, model_key)
        weights.start_saving_state(store, state_key)
        commit(model)
        return
    weights.start_saving_state(store, state_key)
    other_work = [during_upload(update.iteration)] if during_upload else []
    try:
        commit(store.upload_folder(folder, model_key))
    except Exception:
        futures.wait(other_work)  # a retry must find the workers at rest; an interrupted run stops them anyway
        raise
    for each in other_work:
        each.result()


def settle(run: RunWriter, weights: WeightSync, wait: bool = False) -> None:
    """Commit each resume state that has arrived, from this writer's ranks or from those of one that crashed.

    Without `wait` no worker is called. With it, a state that is still awaited afterwards is lost: see `recover`.
    """
    if wait:
        weights.finish_saving_state()
    for checkpoint in [run.state.trained[each] for each in run.state.awaited]:
        assert checkpoint.state_follows
        files = receipts.uploaded(run.folder, checkpoint.state_follows)
        if files or (wait and checkpoint.iteration not in plan.still_awaited(run.state)):
            commit_state(run, checkpoint, files or [])


@contextmanager
def settled_on_failure(run: RunWriter, weights: WeightSync) -> Iterator[None]:
    """A run that fails lets its upload end first, unless the store or a worker is what failed."""
    try:
        yield
    except (TransientError, TakenOver):
        raise
    except Exception:
        with suppress(RatchetError), impatience():
            settle(run, weights, wait=True)
        raise


def commit_state(run: RunWriter, checkpoint: Trained, files: list[File]) -> None:
    """Receipts, and the parts of an upload that broke off, are then deleted."""
    assert checkpoint.state_follows  # an empty prefix would list the whole run
    run.commit(StateStored(entry=checkpoint.number, resume_state=files))
    run.folder.remove(list(run.folder.sizes(checkpoint.state_follows).keys() - {file.key for file in files}))
    run.release_unneeded()
