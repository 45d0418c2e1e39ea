"""Brings the trainer back to where the journal says that it was: from a snapshot, or by training again."""

import logging
from typing import TYPE_CHECKING

from ratchet import progress
from ratchet.errors import DamagedError, TransientError
from ratchet.history import plan
from ratchet.history.steps import steps_behind
from ratchet.loop import batch, checkpoints, preemption
from ratchet.loop.shards import fresh_key
from ratchet.loop.writer import RunWriter
from ratchet.records import Row, Workload
from ratchet.runtime.weights import Weights, WeightSync
from ratchet.seeds import derive_seed
from ratchet.store.entries import File, Measured, Snapshot
from ratchet.store.tables import MEASURED, from_parquet, to_parquet

if TYPE_CHECKING:
    from ratchet.roles.trainer import Trainer

log = logging.getLogger(__name__)


def recover(run: RunWriter, weights: WeightSync, until: int | None = None) -> None:
    """If the trainer has lost updates that no stored resume state holds, make them again from their examples.

    It stops at the iteration `until`, if that is given.
    """
    state = run.state
    if not (state.unsaved or state.head in state.awaited) or weights.trainer_holds(until or state.latest):
        return
    rebuild_states(run, weights)
    if not run.state.unsaved:
        return
    replayed = [each for each in state.unsaved if each <= (until or state.latest)]
    # A sampler that lags may have had the trainer come part of the way.
    base = next((each for each in replayed if weights.trainer_holds(each)), state.head)
    base, replayed = _from_a_snapshot(run, weights, base, [each for each in replayed if each > base])
    if replayed:
        log.info(
            "Training again on the examples of iteration %s, which had no checkpoint.", ", ".join(map(str, replayed))
        )
    _replay(run, weights, base, replayed)


def rebuild_states(run: RunWriter, weights: WeightSync) -> None:
    """Have head's resume state stored: wait for its upload and, if a crash has ended that, take its steps again."""
    checkpoints.settle(run, weights, wait=True)
    for checkpoint in reversed(plan.back_to_a_resume_state(run.state)[:-1]):
        log.info("The resume state of checkpoint %d was not stored, so its steps are taken again.", checkpoint)
        _replay(run, weights, *_from_a_snapshot(run, weights, *run.state.awaited[checkpoint]))
        prefix = f"{fresh_key(checkpoint, 'train', 'checkpoint')}/state"
        entry = run.state.trained[checkpoint]
        checkpoints.commit_state(run, entry, weights.save_rebuilt_state(run.weights(checkpoint), prefix))


def _from_a_snapshot(run: RunWriter, weights: WeightSync, base: int, iterations: list[int]) -> tuple[int, list[int]]:
    """Take the trainer to the end of the last of these iterations that has a snapshot. Returns what is left to do."""
    if run.recipe.train.restart:
        base, iterations = 0, iterations[-1:]
    for snapshot in plan.snapshots_within(run.state, iterations):
        if loaded := load_snapshot(run, weights, snapshot):
            (trainer, steps), place = loaded, iterations.index(snapshot.iteration)
            if snapshot.steps < run.state.updates[snapshot.iteration].steps:
                _take_steps_again(run, trainer, snapshot.iteration, [base, *iterations][place], len(steps))
            weights.trained(snapshot.iteration)
            return snapshot.iteration, iterations[place + 1 :]
    return base, iterations


def _replay(run: RunWriter, weights: WeightSync, base: int, iterations: list[int]) -> None:
    for iteration in iterations:
        _take_steps_again(run, weights.load_trainer(run.weights(base), to_change=True), iteration, base)
        weights.trained(base := iteration)


def _take_steps_again(run: RunWriter, trainer: "Trainer", iteration: int, base: int, first: int = 0) -> None:
    work, _ = begin(run, trainer, iteration, base)
    rows = work.examples * run.recipe.epochs_in_an_iteration
    with progress.track(f"iteration {iteration} train", rows, rows * first // max(work.steps, 1)):
        for index in range(first, work.steps):
            trainer.step(index)
            preemption.stop_if_noticed()


def save_updates(run: RunWriter, weights: WeightSync) -> None:
    """Before the run is stopped: a snapshot of the updates since the last checkpoint, which spares their replay."""
    checkpoints.settle(run, weights, wait=True)
    state = run.state
    is_saved = state.latest in (each.iteration for each in plan.snapshots_of_updates(state))
    if state.unsaved and not is_saved and weights.trainer_holds(state.latest):
        update, trainer = state.updates[state.latest], weights.load_trainer(run.weights(state.latest))
        snapshot = Snapshot(
            iteration=update.iteration,
            inputs=[update.number],
            steps=update.steps,
            steps_file=save_steps(run, update.iteration, load_rows(run, update.steps_file)),
            resume_state=save_state(run, trainer, update.iteration),
        )
        run.commit(snapshot)


def begin(run: RunWriter, trainer: "Trainer", iteration: int, base: int) -> tuple[Workload, list[int]]:
    """Hand over the batch, and the log-probs that its loss needs. Also returns the entries that the steps rest on."""
    samples, sources = batch.gather(run, iteration)
    inputs = [run.weights_entry(base), *sources]
    seed, steps = derive_seed(run.recipe.seed, "train", iteration), run.weights(base).steps
    work = trainer.begin(samples, seed, steps, steps_behind(run.state, base) - steps)
    stored = dict(run.state.measured.get(iteration, {}))
    with progress.track(f"iteration {iteration} log-probs", work.to_measure):
        for span in work.spans_to_measure():
            if span.start in stored and trainer.recall(span.start, load_rows(run, stored[span.start].file)):
                continue
            if iteration not in run.state.updates and (snapshots := run.state.snapshots(iteration)):
                for snapshot in snapshots:  # log-probs cannot be measured after the first step
                    run.release(snapshot)
                raise TransientError(
                    "The snapshot cannot be used: an earlier release tokenized its examples differently."
                )
            trainer.recall(span.start, measured := trainer.measure(span, at_start=base == 0))
            key = f"{fresh_key(iteration, 'train', 'logprobs', f'{span.start:06d}')}.parquet"
            file = run.folder.write(key, to_parquet(measured, MEASURED))
            stored[span.start] = Measured(iteration=iteration, start=span.start, file=file, inputs=inputs)
            run.commit(stored[span.start])
    return work, [*inputs, *(entry.number for entry in stored.values())]


def load_snapshot(run: RunWriter, weights: WeightSync, snapshot: Snapshot) -> tuple["Trainer", list[Row]] | None:
    """With its iteration's steps so far. A damaged one is released."""
    try:
        steps = load_rows(run, snapshot.steps_file)
        stored = Weights(None, run.folder, resume_state=snapshot.resume_state, steps=snapshot.steps)
        trainer = weights.load_trainer(stored, to_change=True)
    except DamagedError as error:
        log.warning(
            "The snapshot at step %d cannot be used, so training goes further back: %s", snapshot.steps, error.fault
        )
        run.release(snapshot)
        return None
    log.info("Training resumes from the snapshot at step %d.", snapshot.steps)
    return trainer, steps


def save_state(run: RunWriter, trainer: "Trainer", iteration: int) -> list[File]:
    return trainer.save_state(run.folder, f"{fresh_key(iteration, 'train', 'snapshot')}/state")


def save_steps(run: RunWriter, iteration: int, steps: list[Row]) -> File:
    names = dict.fromkeys(name for step in steps for name in step)  # a step of fixed rows has no sampler's gap
    table = to_parquet([names | step for step in steps])
    return run.folder.write(f"{fresh_key(iteration, 'train', 'steps')}.parquet", table)


def load_rows(run: RunWriter, file: File) -> list[Row]:
    return from_parquet(run.folder.read_checked(file)).to_pylist()
