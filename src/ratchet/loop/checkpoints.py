"""From the trainer's weights to a committed checkpoint."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from ratchet.loop.shards import fresh_key
from ratchet.loop.writer import RunWriter
from ratchet.runtime.weights import WeightSync
from ratchet.store.entries import File, Trained, Update

if TYPE_CHECKING:
    from ratchet.roles.trainer import Trainer


DuringUpload = Callable[[int], Future[Any]] | None
"""Starts work on an iteration's checkpoint, which is not committed yet."""


def save(
    run: RunWriter,
    weights: WeightSync,
    trainer: "Trainer",
    update: Update,
    skipped: str | None,
    during_upload: DuringUpload,
) -> None:
    """If it can wait on this machine's disk, the flow uploads it while the sampler evaluates it. Else the ranks do."""
    started, store = time.monotonic(), run.folder
    prefix = fresh_key(update.iteration, "train", "checkpoint")
    model_key, state_key = f"{prefix}/model", f"{prefix}/state"
    digest = trainer.save_model(folder := weights.launcher.new_folder())
    weights.trained(update.iteration, folder)

    def commit(model: list[File], state: list[File]) -> None:
        fields = update.model_dump(exclude={"time"})
        fields["seconds"] = round(update.seconds + time.monotonic() - started, 3)
        run.commit(Trained(weights=digest, model=model, resume_state=state, skipped=skipped, **fields))

    if not weights.launcher.has_room_for_state(folder):
        commit(trainer.upload_model(folder, store, model_key), trainer.save_state(store, state_key))
        return
    with TemporaryDirectory(dir=folder.parent) as waiting:
        trainer.write_state(Path(waiting))
        other_work = [during_upload(update.iteration)] if during_upload else []
        try:
            commit(store.upload_folder(folder, model_key), store.upload_folder(Path(waiting), state_key))
        except Exception:
            wait(other_work)  # a retry must find the workers at rest; an interrupted run stops them anyway
            raise
    for each in other_work:
        each.result()
