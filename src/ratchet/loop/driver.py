"""Starts, resumes and closes a run, and connects its stages to its workers."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from ratchet.errors import DamagedError, InputError, Preempted, RatchetError, WeightsLost, first_line
from ratchet.history import lag, pins, plan
from ratchet.history.branch import Branch
from ratchet.history.damage import require_sound
from ratchet.history.measure import roles_of
from ratchet.history.passes import for_the_trainer
from ratchet.history.state import State
from ratchet.history.steps import ended_early
from ratchet.loop import batch
from ratchet.loop.blend import blend
from ratchet.loop.checkpoints import settled_on_failure
from ratchet.loop.evaluate import evaluate, start_evaluating
from ratchet.loop.generate import generate
from ratchet.loop.lagging import share_weights
from ratchet.loop.opening import opening_entry
from ratchet.loop.replay import rebuild_states
from ratchet.loop.rollouts import SECONDS_TO_STOP, Rollouts
from ratchet.loop.rows import take_responses
from ratchet.loop.score import score
from ratchet.loop.select import select
from ratchet.loop.train import train
from ratchet.loop.writer import RunWriter
from ratchet.preflight.check import check
from ratchet.preflight.fit import require_fit, with_user_code
from ratchet.preflight.inputs import Inputs
from ratchet.preflight.references import fetched
from ratchet.recipe import Recipe
from ratchet.recipe.limits import require_workable_sizes
from ratchet.runtime.weights import Weights
from ratchet.runtime.workers import Workers, start_workers
from ratchet.store import heartbeat
from ratchet.store.entries import (
    Closed,
    Opened,
    Phase,
    Pruned,
    Reference,
    Shard,
    Split,
)
from ratchet.store.journal import Journal, known_length, require_no_job, run_folder
from ratchet.store.location import open_store
from ratchet.store.objects import Store
from ratchet.store.retries import impatience
from ratchet.workers.worker import NodeLost, WorkerDied, WorkerStuck

log = logging.getLogger(__name__)
Result = TypeVar("Result")

_TRIES_WITH_LOST_WEIGHTS = 3


class Stalled(RatchetError):
    """The run found nothing to train on."""


class Busy(InputError):
    """Another writer has the run."""


class Driver:
    """Says what the loop has left to do, and hands each stage what it needs."""

    def __init__(self, run: RunWriter, inputs: Inputs, workers: Workers) -> None:
        self.run, self.inputs, self.workers = run, inputs, workers
        self.recipe, self.folder, self.entries = run.recipe, run.folder, run.entries
        self._lag = self.recipe.generate.lag
        self._losses = Counter[int]()
        """Of the sampler's weights, by how many shards there were."""
        overlaps = self._lag and not workers.gpus.sharing_with("trainer")
        self.rollouts = Rollouts(threads=self._lag + 2 if overlaps else 0)

    @property
    def state(self) -> State:
        return self.run.state

    def stop_after(self, iterations: int) -> None:
        """Do no more than this many, and end on a checkpoint."""
        last = min(max(self.state.finished, 0) + iterations, self.recipe.iterations)
        self.run.goal = self.recipe.model_copy(update={"iterations": last})

    def iterations(self) -> Iterator[int]:
        """The iterations that remain, an unfinished one first."""
        while plan.ending(self.state, self.run.goal) is None:
            yield self.state.finished + 1
            if self.rollouts.is_idle:  # or their uploads would pass for leftovers
                self.run.prune()
        with suppress(WeightsLost):  # whoever goes on rebuilds them
            self.rollouts.wait()

    @contextmanager
    def again_if_weights_are_lost(self) -> Iterator[None]:
        """A rollout cannot retry that, since it takes the trainer. `iterations` gives an unfinished one again."""
        try:
            yield
        except WeightsLost as error:
            self._losses[shards := sum(isinstance(entry, Shard) for entry in self.entries)] += 1
            if self._losses[shards] > _TRIES_WITH_LOST_WEIGHTS:
                raise
            log.warning("%s Trying again.", error)
            self.rollouts.forget_failures()

    def upcoming(self) -> range:
        return lag.upcoming(self.state, self.recipe)

    def lacks_weights(self, iteration: int) -> bool:
        """Whether the weights that sample an upcoming iteration have yet to be set aside for the sampler."""
        weights = lag.weights_needed(self.state, self.recipe).get(iteration) if self._lag else None
        return bool(weights and weights not in self.workers.weights.folders.kept)

    def lacks_batch(self, iteration: int) -> bool:
        """Whether the next iteration cannot be drawn yet, since that depends on what this one leaves in the buffer."""
        return bool(self._lag and self.recipe.select.refill) and iteration not in self.state.batches

    def next_wave(self, iteration: int) -> range:
        return plan.next_wave(self.state, self.recipe, iteration)

    def unevaluated(self) -> list[int]:
        return plan.unevaluated(self.state)

    def has_checkpoint(self, iteration: int) -> bool:
        return iteration in self.state.trained

    def untested(self) -> list[int]:
        return plan.untested(self.state, self.recipe)

    def blend(self, iteration: int, wave: range) -> None:
        blend(self.run, self.inputs.training, iteration, wave)

    def generate(self, iteration: int) -> None:
        if self.recipe.generate.by == "data":
            take_responses(self.run, self.inputs.training, iteration)
            return
        generate(self.run, self.workers, iteration)
        may_need_more = self.recipe.generate.adaptive or self.recipe.select.refill
        if not (may_need_more or self.workers.gpus.sharing_with("sampler")):
            self.rollouts.sampled(iteration)
        elif not (may_need_more or self._lag) and self.recipe.generate.by == "model":
            self.workers.hand_gpus_to_trainer()

    def score(self, iteration: int) -> None:
        score(self.run, self.workers.scorer, self.workers.pool.select, iteration)

    def select(self, iteration: int) -> None:
        select(self.run, self.workers.pool.select, iteration)
        if self.lacks_batch(iteration) and not self.next_wave(iteration):
            batch.fill(self.run, self.workers.pool, iteration)

    def share_weights(self, iteration: int) -> None:
        when_free = self.rollouts.wait_for_sampler if self._lag == 1 else None
        share_weights(self.run, self.workers.weights, iteration, when_free)

    def train(self, iteration: int) -> None:
        if iteration not in self.state.updates and iteration not in self.state.skipped:
            why_empty = batch.settle(self.run, self.inputs.fixed, self.workers.pool, iteration)
            samples = "sampler" in self.workers.pool.roles
            train(self.run, self.workers.weights, iteration, why_empty, self._start_evaluating if samples else None)

    def evaluate(self, iteration: int, split: Split = "eval") -> None:
        evaluate(self.run, self.inputs.held_out[split], self.workers, iteration, split)

    @contextmanager
    def rolling_out(self) -> Iterator[None]:
        """Around the loop. No rollout commits anything after it, or holds up the run's end to wait for the store."""
        try:
            with impatience(once=lambda: self.run.is_stopping):
                yield
        finally:
            if not self.rollouts.is_idle:
                self.run.is_stopping = True
                self.workers.pool.interrupt()
                self.rollouts.let_end(SECONDS_TO_STOP)
            self.rollouts.close()

    def _start_evaluating(self, iteration: int) -> Future[Any]:
        start = partial(start_evaluating, self.run, self.inputs.held_out["eval"], self.workers.sampler, iteration)
        return self.rollouts.after_sampling(start)


@contextmanager
def drive(
    recipe: Recipe,
    name: str | None,
    store: str | None,
    branch: Branch | None = None,
    journal: Journal | None = None,
    phase: Phase | None = None,
) -> Iterator[Driver]:
    """Start or resume a run, or a rerun. Nothing is written until everything that can be checked has been.

    A caller that has just read the run's `journal` with `open_journal` may pass it on. `phase` is from a job.
    """
    recipe = with_user_code(recipe).model_copy(update={"name": name or recipe.name})
    require_fit(recipe)
    journal = journal or open_journal(run_folder(open_store(store), recipe.name or ""))
    state = State().apply(journal.entries)
    require_no_writer(journal, state)
    if not state.opened:
        require_workable_sizes(recipe)
        require_no_job(journal.folder)
    past = branch.state if branch and not state.opened else state
    with (
        fetched(recipe, journal.folder.parent.url, past, not plan.is_over(state, recipe)) as (recipe, references),
        _drive(recipe, journal, state, branch, references, state.phase or phase or past.phase) as driver,
    ):
        yield driver


@contextmanager
def _drive(
    recipe: Recipe,
    journal: Journal,
    state: State,
    branch: Branch | None,
    references: list[Reference],
    phase: Phase | None,
) -> Iterator[Driver]:
    recipe._clock = state.clock or (branch and branch.state.clock) or datetime.now().astimezone()
    inputs = Inputs(recipe, branch.past(recipe) if branch and not state.opened else state, phase=phase)
    opening = opening_entry(recipe, inputs, state, branch, journal.folder.parent.url)
    opening.references, opening.phase = references, None if state.opened else phase
    pins.require_pinned(journal, opening)
    given, recipe = recipe, recipe.model_copy(update={"iterations": opening.recipe["iterations"]})
    if not (is_over := plan.is_over(state, recipe)):
        require_sound(journal, opening, recipe)

    of_workers = for_the_trainer(recipe, state if state.opened else State().apply([opening]))
    handover = journal.folder / f"handover/{opening.writer.id}"
    with start_workers(of_workers, inputs.models, roles_of(recipe), handover) as workers:
        run = RunWriter(recipe, journal, opening.writer, inputs.models.values(), workers.busy)
        driver = Driver(run, inputs, workers)
        if is_over:
            log.info("The run '%s' has nothing left to do.", recipe.name)
            yield driver
        else:
            log.info(
                "%s the run '%s' in %s", "Resuming" if state.opened else "Starting", recipe.name, journal.folder.url
            )
            is_new = not (state.opened or branch)
            for warning in _with_second_try(lambda: check(given, inputs, workers, True, teacher=is_new)).warnings:
                log.warning("%s", warning)
            if opening.set_aside:
                log.warning(
                    "A reward's rules have changed since this run began, so the best checkpoint is scored again first."
                )
            if not state.opened:
                _with_second_try(lambda: workers.weights.load_trainer(Weights()))
            if plan.ending(state, recipe) is None:
                _with_second_try(lambda: workers.weights.prove(recipe))
            if not state.opened and "sampler" in workers.pool.roles:
                _with_second_try(lambda: workers.sampler.load(Weights()))
            if branch and not state.opened:  # loading takes minutes, and a refusal after the entry uses up the name
                opening.pruned += pins.lost_in_starting(journal.folder, [opening])
                pins.require_checkpoints(State().apply([opening]), branch.state)
            with (
                _writing(driver.run, opening, branch),
                settled_on_failure(driver.run, workers.weights),
                driver.rolling_out(),
            ):
                yield driver
                _with_second_try(lambda: rebuild_states(driver.run, workers.weights))
    if plan.ending(driver.state, recipe) == "stalled":
        raise Stalled(_why_stalled(driver.state))
    if remark := ended_early(driver.state, recipe):
        log.warning("%s", remark)


def _with_second_try(step: Callable[[], Result]) -> Result:
    """For workers lost before the first stage. There is no third try, since the model may simply not fit."""
    try:
        return step()
    except (WorkerDied, WorkerStuck, NodeLost) as error:
        log.warning("%s Trying again.", error)
        return step()


def open_journal(folder: Store) -> Journal:
    length = 0
    with suppress(DamagedError):
        length = known_length(folder)
    journal = Journal(folder)
    if len(journal.entries) < length:
        log.warning(
            "The journal has lost its entries from %d to %d. Their work is done again.",
            *(len(journal.entries) + 1, length),
        )
    return journal


def require_no_writer(journal: Journal, state: State) -> None:
    if state.opened and not state.closed and heartbeat.is_alive(journal.folder, state.opened):
        raise Busy(
            f"The run '{state.opened.recipe['name']}' is being written by process {state.opened.writer.pid} on "
            f"{state.opened.writer.host}. Wait for it or stop it; if it has died, try again in a minute."
        )


@contextmanager
def _writing(run: RunWriter, opening: Opened, branch: Branch | None) -> Iterator[None]:
    opening.time = datetime.now(UTC)  # until its first heartbeat, a writer's age is this entry's
    run.commit(opening)
    with heartbeat.beating(run.folder, run.writer):
        try:
            if lost := pins.lost_in_starting(run.folder, run.entries):
                run.commit(Pruned(pruned=lost))
            pins.require_checkpoints(run.state, branch.state if branch else None)
            pins.require_unpruned(run.folder, run.entries)
            for entry in run.state.released[-1:]:  # the last writer may have died while deleting
                run.remove_resume_state(entry)
            run.release_unneeded()
            run.prune()
            try:
                yield
            except DamagedError:
                run.catch_up(to_retry=False)  # whoever has taken the run over may have deleted the file, and rightly
                raise
            run.release_unneeded()  # a stage that was tried again may have found its work done
            run.prune()
        except BaseException as error:
            with suppress(RatchetError), impatience():
                run.commit(_closed_by(error))
            raise
        ending = plan.ending(run.state, run.recipe)
        if ending is None:
            run.commit(Closed(state="interrupted", message="It waits to be advanced."))
        else:
            message = _why_stalled(run.state) if ending == "stalled" else ended_early(run.state, run.recipe)
            run.commit(Closed(state=ending, message=message))


def _closed_by(error: BaseException) -> Closed:
    if not isinstance(error, Exception):
        return Closed(state="interrupted", message=str(error) if isinstance(error, Preempted) else None)
    message = str(error) if isinstance(error, RatchetError) else f"{type(error).__name__}: {first_line(error)}"
    return Closed(state="failed", message=message)


def _why_stalled(state: State) -> str:
    return (
        f"There is nothing to train on. {state.skipped[state.finished]} `ratchet rerun` can go on with other settings."
    )
