"""The train stage of an iteration: from the last good snapshot to a committed checkpoint."""

import logging
import time
from statistics import fmean
from typing import TYPE_CHECKING

from ratchet import progress
from ratchet.errors import DamagedError
from ratchet.records import Step
from ratchet.run.crew import Weights
from ratchet.run.driver import Driver
from ratchet.run.shards import drops, fresh_key, numbers, read, rows
from ratchet.seeds import derive_seed
from ratchet.select.stage import why_not_train
from ratchet.store.entries import File, Skipped, Snapshot, Trained
from ratchet.store.tables import from_parquet, to_parquet

if TYPE_CHECKING:
    from ratchet.run.trainer import Trainer

log = logging.getLogger(__name__)


def train(driver: Driver, iteration: int) -> None:
    state, recipe = driver.state, driver.recipe
    if iteration in state.trained or iteration in state.skipped:
        return
    examples = state.shards(iteration, "examples")
    dropped = drops([*state.shards(iteration, "samples"), *examples])
    if reason := why_not_train(rows(examples), dropped, recipe.select):
        driver.commit(Skipped(iteration=iteration, reason=reason, inputs=numbers(examples)))
        return

    head = driver.weights(state.head)
    inputs = [driver.weights_entry(state.head), *numbers(examples)]
    probe_before = None if state.probes else driver.crew.load_trainer(head).probe()
    trainer, steps, seconds_before = _resume(driver, iteration, head)
    total, _ = trainer.begin(read(driver, examples), derive_seed(recipe.seed, "train", iteration), head.steps)
    started = last_saved = time.monotonic()

    def seconds() -> float:
        return round(seconds_before + time.monotonic() - started, 3)

    done = sum(step.examples for step in steps)
    with progress.track(f"iteration {iteration} train", rows(examples) * recipe.train.epochs, done):
        while len(steps) < total:
            steps.append(trainer.step(len(steps)))
            if len(steps) < total and time.monotonic() - last_saved >= 60 * recipe.train.snapshot_minutes:
                prefix = fresh_key(iteration, "train", "snapshot")
                snapshot = Snapshot(
                    iteration=iteration,
                    resume_state=trainer.save_state(driver.folder, f"{prefix}/state"),
                    steps_file=_save_steps(driver, prefix, steps),
                    steps=steps[-1].step,
                    inputs=inputs,
                    seconds=seconds(),
                )
                driver.commit(snapshot)
                driver.release_unneeded()
                last_saved = time.monotonic()

        prefix, folder = fresh_key(iteration, "train", "checkpoint"), driver.crew.new_folder()
        checkpoint = Trained(
            iteration=iteration,
            weights=trainer.save_model(folder),
            model=trainer.upload_model(folder, driver.folder, f"{prefix}/model"),
            resume_state=trainer.save_state(driver.folder, f"{prefix}/state"),
            steps_file=_save_steps(driver, prefix, steps),
            steps=steps[-1].step,
            rows=rows(examples),
            loss=fmean(step.loss for step in steps),
            probe=trainer.probe(),
            probe_before=probe_before,
            inputs=inputs,
            seconds=seconds(),
        )
    driver.commit(checkpoint)
    driver.crew.trained(iteration, folder)
    driver.release_unneeded()


def _resume(driver: Driver, iteration: int, head: Weights) -> tuple["Trainer", list[Step], float]:
    """The trainer at the newest snapshot that can be read, else at head; with the steps and seconds behind it."""
    for snapshot in driver.state.snapshots(iteration):
        try:
            steps = [Step(**row) for row in from_parquet(driver.folder.read_checked(snapshot.steps_file)).to_pylist()]
            weights = Weights(None, driver.folder, resume_state=snapshot.resume_state, steps=snapshot.steps)
            trainer = driver.crew.load_trainer(weights, to_change=True)
        except DamagedError as error:
            log.warning(
                "The snapshot at step %d cannot be used, so training goes further back: %s", snapshot.steps, error.fault
            )
            driver.release(snapshot)
        else:
            log.info("Training resumes from the snapshot at step %d.", snapshot.steps)
            return trainer, steps, snapshot.seconds
    return driver.crew.load_trainer(head, to_change=True), [], 0.0


def _save_steps(driver: Driver, prefix: str, steps: list[Step]) -> File:
    return driver.folder.write(f"{prefix}/steps.parquet", to_parquet([vars(step) for step in steps]))
