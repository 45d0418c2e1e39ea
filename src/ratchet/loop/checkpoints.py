"""From the trainer's weights to a committed checkpoint."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from multiprocessing.pool import ThreadPool
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from ratchet.loop import evaluate as evaluation
from ratchet.loop.driver import Driver
from ratchet.loop.shards import fresh_key
from ratchet.runtime.pool import Weights
from ratchet.store.entries import File, Trained, Update

if TYPE_CHECKING:
    from ratchet.roles.trainer import Trainer


def save(driver: Driver, trainer: "Trainer", update: Update, skipped: str | None) -> None:
    """If it can wait on this machine's disk, the flow uploads it while the sampler evaluates it. Else the ranks do."""
    started, crew, store = time.monotonic(), driver.crew, driver.folder
    prefix = fresh_key(update.iteration, "train", "checkpoint")
    model_key, state_key = f"{prefix}/model", f"{prefix}/state"
    digest = trainer.save_model(folder := crew.new_folder())
    crew.trained(update.iteration, folder)

    def commit(model: list[File], state: list[File]) -> None:
        fields = update.model_dump(exclude={"time"})
        fields["seconds"] = round(update.seconds + time.monotonic() - started, 3)
        driver.commit(Trained(weights=digest, model=model, resume_state=state, skipped=skipped, **fields))

    if not crew.has_room_for_state(folder):
        commit(trainer.upload_model(folder, store, model_key), trainer.save_state(store, state_key))
        return
    with TemporaryDirectory(dir=folder.parent) as waiting:
        trainer.write_state(Path(waiting))
        with _meanwhile(evaluation.head_start(driver, Weights(update.iteration))):
            commit(store.upload_folder(folder, model_key), store.upload_folder(Path(waiting), state_key))


@contextmanager
def _meanwhile(work: Callable[[], None]) -> Iterator[None]:
    """On a thread, since a sampler may take minutes to load or fail. Its error is raised when the block has ended."""
    with ThreadPool(1) as pool:
        result = pool.apply_async(copy_context().run, [work])
        try:
            yield
        except Exception:
            result.wait()  # a retry must find the crew at rest; an interrupted run stops it anyway
            raise
        result.get()
