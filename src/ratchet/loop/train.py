"""The train stage of an iteration: from the last good snapshot to a committed update, or checkpoint."""

import logging
import time
from collections.abc import Iterator
from statistics import fmean
from typing import TYPE_CHECKING, Any

from ratchet import progress
from ratchet.errors import DamagedError, TransientError
from ratchet.history import plan
from ratchet.loop import batch, checkpoints, preemption
from ratchet.loop.driver import Driver
from ratchet.loop.shards import fresh_key, numbers
from ratchet.records import Row, Workload
from ratchet.runtime.pool import Weights
from ratchet.seeds import derive_seed
from ratchet.store.entries import File, Measured, Skipped, Snapshot, Update, Updated
from ratchet.store.tables import MEASURED, from_parquet, to_parquet

if TYPE_CHECKING:
    from ratchet.roles.trainer import Trainer

log = logging.getLogger(__name__)

MEASURED_AT_ONCE = 1024


def train(driver: Driver, iteration: int) -> None:
    state = driver.state
    if iteration in state.updates or iteration in state.skipped:
        return
    reason, fixed_only = batch.settle(driver, iteration), None
    if reason and driver.recipe.select.fixed:
        log.warning("Iteration %d trains on select.fixed alone. %s", iteration, reason)
        reason, fixed_only = None, reason
    is_due = plan.checkpoint_is_due(driver.state, driver.goal, trains=reason is None)
    examples = numbers(state.shards(iteration, "examples"))
    if reason and not is_due:
        driver.commit(Skipped(iteration=iteration, reason=reason, inputs=examples))
        return
    if reason:
        recover(driver)
        latest = driver.weights(state.latest)
        trainer, inputs = driver.crew.load_trainer(latest), [driver.weights_entry(state.latest), *examples]
        update = Update(iteration=iteration, steps_file=_save(driver, iteration, []), steps=latest.steps, inputs=inputs)
    else:
        trainer, update = _take_steps(driver, iteration)
        update.fixed_only = fixed_only
    if is_due:
        checkpoints.save(driver, trainer, update, reason)
    else:
        driver.crew.trained(iteration)
        driver.commit(Updated(**update.model_dump(exclude={"time"})))
    driver.release_unneeded()


def recover(driver: Driver) -> None:
    """If the trainer has lost the updates since the last checkpoint, make them again from their stored examples."""
    state, restart = driver.state, driver.recipe.train.restart
    if not state.unsaved or driver.crew.trainer_holds(state.latest):
        return
    base, replayed = (0, state.unsaved[-1:]) if restart else (state.head, state.unsaved)
    for snapshot in plan.snapshots_of_updates(state):
        if _load_snapshot(driver, snapshot):
            driver.crew.trained(snapshot.iteration)
            base, replayed = (
                0 if restart else snapshot.iteration,
                [each for each in replayed if each > snapshot.iteration],
            )
            break
    if replayed:
        log.info(
            "Training again on the examples of iteration %s, which had no checkpoint.", ", ".join(map(str, replayed))
        )
    for iteration in replayed:
        trainer = driver.crew.load_trainer(driver.weights(base), to_change=True)
        work, _ = _begin(driver, trainer, iteration, base)
        with progress.track(f"iteration {iteration} train", work.examples * driver.recipe.train.epochs):
            for index in range(work.steps):
                trainer.step(index)
                preemption.stop_if_noticed()
        driver.crew.trained(base := iteration)


def save_updates(driver: Driver) -> None:
    """Before the run is stopped: a snapshot of the updates since the last checkpoint, which spares their replay."""
    state = driver.state
    is_saved = state.latest in (each.iteration for each in plan.snapshots_of_updates(state))
    if state.unsaved and not is_saved and driver.crew.trainer_holds(state.latest):
        update, trainer = state.updates[state.latest], driver.crew.load_trainer(driver.weights(state.latest))
        snapshot = Snapshot(
            iteration=update.iteration,
            inputs=[update.number],
            steps=update.steps,
            steps_file=_save(driver, update.iteration, _load(driver, update.steps_file)),
            resume_state=_save_state(driver, trainer, update.iteration),
        )
        driver.commit(snapshot)


def spans_to_measure(work: Workload) -> Iterator[range]:
    starts = range(0, work.to_measure, MEASURED_AT_ONCE)
    return (range(start, min(start + MEASURED_AT_ONCE, work.to_measure)) for start in starts)


def _take_steps(driver: Driver, iteration: int) -> tuple["Trainer", Update]:
    state, settings = driver.state, driver.recipe.train
    base = 0 if settings.restart else state.latest
    trainer, steps, seconds_before = _resume(driver, iteration, base)
    started = last_saved = time.monotonic()
    work, inputs = _begin(driver, trainer, iteration, base)

    def so_far() -> dict[str, Any]:
        seconds = round(seconds_before + time.monotonic() - started, 3)
        where = {"steps": steps[-1]["step"], "steps_file": _save(driver, iteration, steps)}
        return {"iteration": iteration, "inputs": inputs, "seconds": seconds, **where}

    done = sum(step["examples"] for step in steps)
    with progress.track(f"iteration {iteration} train", work.examples * settings.epochs, done):
        while len(steps) < work.steps:
            steps.append(trainer.step(len(steps)).row)
            is_due = len(steps) < work.steps and time.monotonic() - last_saved >= 60 * settings.snapshot_minutes
            if is_due or preemption.is_noticed():
                driver.commit(Snapshot(resume_state=_save_state(driver, trainer, iteration), **so_far()))
                driver.release_unneeded()
                last_saved = time.monotonic()

    names = dict.fromkeys(name for step in steps for name in step if name not in ("step", "examples", "tokens"))
    means = {name: fmean(step[name] for step in steps if step.get(name) is not None) for name in names}
    return trainer, Update(
        own_steps=work.steps,
        rows=work.examples,
        dropped=work.dropped,
        left_out=work.left_out,
        loss=means.pop("loss"),
        figures=means,
        reference=(base if settings.reference == "previous" else 0) if settings.uses_reference else None,
        **so_far(),
    )


def _begin(driver: Driver, trainer: "Trainer", iteration: int, base: int) -> tuple[Workload, list[int]]:
    """Hand over the batch, and the log-probs that its loss needs. Also returns the entries that the steps rest on."""
    samples, sources = batch.gather(driver, iteration)
    inputs = [driver.weights_entry(base), *sources]
    work = trainer.begin(samples, derive_seed(driver.recipe.seed, "train", iteration), driver.weights(base).steps)
    stored = dict(driver.state.measured.get(iteration, {}))
    with progress.track(f"iteration {iteration} log-probs", work.to_measure):
        for span in spans_to_measure(work):
            if span.start in stored and trainer.recall(span.start, _load(driver, stored[span.start].file)):
                continue
            if iteration not in driver.state.updates and (snapshots := driver.state.snapshots(iteration)):
                for snapshot in snapshots:  # log-probs cannot be measured after the first step
                    driver.release(snapshot)
                raise TransientError("The snapshot is of examples that an earlier release tokenized otherwise.")
            trainer.recall(span.start, measured := trainer.measure(span, at_start=base == 0))
            key = f"{fresh_key(iteration, 'train', 'logprobs', f'{span.start:06d}')}.parquet"
            file = driver.folder.write(key, to_parquet(measured, MEASURED))
            stored[span.start] = Measured(iteration=iteration, start=span.start, file=file, inputs=inputs)
            driver.commit(stored[span.start])
    return work, [*inputs, *(entry.number for entry in stored.values())]


def _resume(driver: Driver, iteration: int, base: int) -> tuple["Trainer", list[Row], float]:
    """The trainer at the newest snapshot that can be read, else at `base`; with the steps and seconds behind it."""
    for snapshot in driver.state.snapshots(iteration):
        if loaded := _load_snapshot(driver, snapshot):
            return *loaded, snapshot.seconds
    if base:
        recover(driver)
    return driver.crew.load_trainer(driver.weights(base), to_change=True), [], 0.0


def _load_snapshot(driver: Driver, snapshot: Snapshot) -> tuple["Trainer", list[Row]] | None:
    """With its iteration's steps so far. A damaged one is released."""
    try:
        steps = _load(driver, snapshot.steps_file)
        weights = Weights(None, driver.folder, resume_state=snapshot.resume_state, steps=snapshot.steps)
        trainer = driver.crew.load_trainer(weights, to_change=True)
    except DamagedError as error:
        log.warning(
            "The snapshot at step %d cannot be used, so training goes further back: %s", snapshot.steps, error.fault
        )
        driver.release(snapshot)
        return None
    log.info("Training resumes from the snapshot at step %d.", snapshot.steps)
    return trainer, steps


def _save_state(driver: Driver, trainer: "Trainer", iteration: int) -> list[File]:
    return trainer.save_state(driver.folder, f"{fresh_key(iteration, 'train', 'snapshot')}/state")


def _save(driver: Driver, iteration: int, steps: list[Row]) -> File:
    names = dict.fromkeys(name for step in steps for name in step)  # a step of fixed rows has no sampler's gap
    table = to_parquet([names | step for step in steps])
    return driver.folder.write(f"{fresh_key(iteration, 'train', 'steps')}.parquet", table)


def _load(driver: Driver, file: File) -> list[Row]:
    return from_parquet(driver.folder.read_checked(file)).to_pylist()
