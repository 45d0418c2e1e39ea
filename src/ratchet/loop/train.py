"""The train stage of an iteration: from the last good snapshot to a committed update, or checkpoint."""

import logging
import time
from statistics import fmean
from typing import TYPE_CHECKING, Any

from ratchet import progress
from ratchet.history import plan
from ratchet.history.steps import schedule_is_over
from ratchet.loop import checkpoints, preemption
from ratchet.loop.replay import begin, load_snapshot, recover, save_state, save_steps
from ratchet.loop.shards import numbers
from ratchet.loop.writer import RunWriter
from ratchet.records import Row
from ratchet.runtime.weights import WeightSync
from ratchet.store.entries import Skipped, Snapshot, Update, Updated
from ratchet.train.losses import needs_of

if TYPE_CHECKING:
    from ratchet.roles.trainer import Trainer

log = logging.getLogger(__name__)


def train(
    run: RunWriter, weights: WeightSync, iteration: int, why_empty: str | None, during_upload: checkpoints.DuringUpload
) -> None:
    """On a settled batch. `why_empty` is the reason, if that has no sampled answer of its own."""
    state, reason, fixed_only = run.state, why_empty, None
    if reason and run.recipe.select.fixed:
        log.warning("Iteration %d trains on select.fixed alone. %s", iteration, reason)
        reason, fixed_only = None, reason
    is_due = plan.checkpoint_is_due(run.state, run.goal, trains=reason is None)
    examples = numbers(state.shards(iteration, "examples"))
    if reason and not is_due:
        run.commit(Skipped(iteration=iteration, reason=reason, inputs=examples))
        return
    if reason:
        recover(run, weights)
        latest = run.weights(state.latest)
        trainer, inputs = weights.load_trainer(latest), [run.weights_entry(state.latest), *examples]
        update = Update(
            iteration=iteration, steps_file=save_steps(run, iteration, []), steps=latest.steps, inputs=inputs
        )
    else:
        trainer, update = _take_steps(run, weights, iteration)
        update.fixed_only = fixed_only
        is_due |= schedule_is_over(state, run.recipe.train, update.own_steps or 0)
    checkpoints.settle(run, weights)
    if is_due:
        checkpoints.save(run, weights, trainer, update, reason, during_upload)
    else:
        weights.trained(iteration)
        run.commit(Updated(**update.model_dump(exclude={"time"})))
    run.release_unneeded()


def _take_steps(run: RunWriter, weights: WeightSync, iteration: int) -> tuple["Trainer", Update]:
    state, settings = run.state, run.recipe.train
    base = 0 if settings.restart else state.latest
    trainer, steps, seconds_before = _resume(run, weights, iteration, base)
    started = last_saved = time.monotonic()
    work, inputs = begin(run, trainer, iteration, base)

    def so_far() -> dict[str, Any]:
        seconds = round(seconds_before + time.monotonic() - started, 3)
        where = {"steps": steps[-1]["step"], "steps_file": save_steps(run, iteration, steps)}
        return {"iteration": iteration, "inputs": inputs, "seconds": seconds, **where}

    done = sum(step["examples"] for step in steps)
    with progress.track(f"iteration {iteration} train", work.examples * run.recipe.epochs_in_an_iteration, done):
        while len(steps) < work.steps:
            steps.append(trainer.step(len(steps)).row)
            is_due = len(steps) < work.steps and time.monotonic() - last_saved >= 60 * settings.snapshot_minutes
            if is_due or preemption.is_noticed():
                checkpoints.settle(run, weights, wait=True)
                run.commit(Snapshot(resume_state=save_state(run, trainer, iteration), **so_far()))
                run.release_unneeded()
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
        reference=(base if settings.reference == "previous" else 0) if needs_of(settings).needs_reference else None,
        **so_far(),
    )


def _resume(run: RunWriter, weights: WeightSync, iteration: int, base: int) -> tuple["Trainer", list[Row], float]:
    """The trainer at the newest snapshot that can be read, else at `base`; with the steps and seconds behind it."""
    for snapshot in run.state.snapshots(iteration):
        if loaded := load_snapshot(run, weights, snapshot):
            return *loaded, snapshot.seconds
    if base:
        recover(run, weights)
    return weights.load_trainer(run.weights(base), to_change=True), [], 0.0
