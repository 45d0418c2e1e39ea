"""Under `generate.ahead`: has the lagging weights ready for the sampler, while the trainer goes on."""

import logging
from collections.abc import Callable
from dataclasses import replace

from ratchet.errors import DamagedError, Preempted, WeightsLost
from ratchet.history import lag
from ratchet.loop import preemption
from ratchet.loop.replay import load_rows, recover, save_steps
from ratchet.loop.shards import fresh_key
from ratchet.loop.writer import RunWriter
from ratchet.runtime.weights import WeightSync
from ratchet.store.entries import Snapshot

log = logging.getLogger(__name__)


def share_weights(run: RunWriter, weights: WeightSync, iteration: int, when_free: Callable[[], None] | None) -> None:
    """Those that sample an upcoming iteration. After a crash, the trainer makes them again on its way."""
    needed = lag.weights_needed(run.state, run.recipe)
    weights.folders.keep_only(needed.values())
    wanted = needed[iteration]
    for snapshot in run.state.snapshots(wanted, for_sampler=True):
        try:
            weights.keep(replace(run.weights(wanted), store=run.folder, model=snapshot.resume_state))
        except (DamagedError, WeightsLost) as error:
            log.warning("The sampler's weights of iteration %d must be made again: %s", wanted, error.args[0])
            run.release(snapshot)
        else:
            return
    if wanted in run.state.unsaved:
        recover(run, weights, until=wanted)
    weights.keep(run.weights(wanted), when_free)


def save_lagging_weights(run: RunWriter, weights: WeightSync) -> None:
    """Before the run is stopped: those that the trainer has left behind, which only a replay would bring back."""
    state = run.state
    needed = set(lag.weights_needed(state, run.recipe).values())
    for iteration in sorted(needed.intersection(state.unsaved, weights.folders.kept)):
        if state.snapshots(iteration, True) or weights.trainer_holds(iteration):
            continue
        update, prefix = state.updates[iteration], f"{fresh_key(iteration, 'train', 'snapshot')}/model"
        if not (files := weights.store_kept(iteration, run.folder, prefix)):
            continue
        snapshot = Snapshot(
            iteration=iteration,
            inputs=[update.number],
            steps=update.steps,
            steps_file=save_steps(run, iteration, load_rows(run, update.steps_file)),
            resume_state=files,
            for_sampler=True,
        )
        try:
            run.commit(snapshot)
        except Preempted:  # as after any commit since the notice
            if preemption.has_run_out():
                raise
