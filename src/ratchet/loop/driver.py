"""The one object that writes a run's journal and decides which weights are loaded."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import TypeVar

from ratchet.errors import DamagedError, InputError, Preempted, RatchetError, first_line
from ratchet.history import pins, plan
from ratchet.history.branch import Branch
from ratchet.history.damage import require_sound
from ratchet.history.fingerprints import with_frozen_functions
from ratchet.history.pruning import prune_as_writer
from ratchet.history.state import State
from ratchet.loop import preemption
from ratchet.loop.opening import opening_entry
from ratchet.preflight.check import check
from ratchet.preflight.inputs import Inputs
from ratchet.recipe import Recipe
from ratchet.recipe.limits import require_workable_sizes
from ratchet.runtime.gpus import ROLES
from ratchet.runtime.pool import Weights, WorkerPool, start_workers
from ratchet.store import heartbeat
from ratchet.store.entries import (
    Closed,
    Entry,
    Evaluated,
    Measured,
    Opened,
    Pruned,
    Released,
    Shard,
    Snapshot,
    Trained,
    Update,
    Writer,
)
from ratchet.store.journal import Journal, TakenOver, known_length, run_folder
from ratchet.store.location import open_store
from ratchet.store.objects import Store
from ratchet.store.retries import impatience
from ratchet.workers.worker import NodeLost, WorkerDied, WorkerStuck

log = logging.getLogger(__name__)
Result = TypeVar("Result")


class Stalled(RatchetError):
    """The run found nothing to train on."""


class Busy(InputError):
    """Another writer has the run."""


class Driver:
    def __init__(self, recipe: Recipe, journal: Journal, inputs: Inputs, crew: WorkerPool, writer: Writer) -> None:
        self.recipe = recipe
        self.inputs = inputs
        self.crew = crew
        self.folder = journal.folder
        self.writer = writer
        self.entries: Sequence[Entry] = journal.entries
        """Grows with each commit. Unlike `state`, it may be read from another thread."""
        self._journal = journal
        self._state = State()
        self.goal = recipe
        """The recipe, with the iterations that this writer is to reach."""
        self._has_leftovers = True
        self._pruned_among = -1

    @property
    def state(self) -> State:
        return self._state.apply(self._journal.entries[self._state.entries :])

    def stop_after(self, iterations: int) -> None:
        """Do no more than this many, and end on a checkpoint."""
        last = min(max(self.state.finished, 0) + iterations, self.recipe.iterations)
        self.goal = self.recipe.model_copy(update={"iterations": last})

    def iterations(self) -> Iterator[int]:
        """The iterations that remain, an unfinished one first."""
        while plan.ending(self.state, self.goal) is None:
            yield self.state.finished + 1
            self.prune()

    def next_wave(self, iteration: int) -> range:
        return plan.next_wave(self.state, self.recipe, iteration)

    def unevaluated(self) -> list[int]:
        return plan.unevaluated(self.state)

    def has_checkpoint(self, iteration: int) -> bool:
        return iteration in self.state.trained

    def untested(self) -> list[int]:
        return plan.untested(self.state, self.recipe)

    def commit(self, entry: Entry) -> None:
        if is_work := isinstance(entry, Shard | Measured | Snapshot | Update | Evaluated):
            for model in self.inputs.models.values():
                model.require_unchanged()  # weights are mapped from their files, so an overwrite reaches loaded ones
        self._journal.append(entry, self.writer.id)
        if is_work:
            preemption.stop_if_noticed()

    def catch_up(self) -> None:
        """Before a stage is tried again: a commit that reported an error may have gone through."""
        self._has_leftovers = True
        self._journal.catch_up(self.writer.id)

    def weights(self, iteration: int) -> Weights:
        """Where the crew can find an iteration's weights."""
        state = self.state
        if iteration == 0:
            return Weights()
        if iteration not in state.trained:
            return Weights(iteration, steps=state.updates[iteration].steps)
        entry = state.trained[iteration]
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
        """Apply `keep_checkpoints`, between stages. What cannot be deleted now is no reason to stop the run."""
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


@contextmanager
def drive(
    recipe: Recipe, name: str | None, store: str | None, branch: Branch | None = None, journal: Journal | None = None
) -> Iterator[Driver]:
    """Start or resume a run, or a rerun. Nothing is written until everything that can be checked has been.

    A caller that has just read the run's `journal` with `open_journal` may pass it on.
    """
    recipe = with_frozen_functions(recipe).model_copy(update={"name": name or recipe.name})
    journal = journal or open_journal(run_folder(open_store(store), recipe.name or ""))
    state = State().apply(journal.entries)
    require_no_writer(journal, state)
    if not state.opened:
        require_workable_sizes(recipe)
    recipe._clock = state.clock or (branch and branch.state.clock) or datetime.now().astimezone()
    inputs = Inputs(recipe, branch.past(recipe) if branch and not state.opened else state)
    opening = opening_entry(recipe, inputs, state, branch, journal.folder.parent.url)
    if not (is_over := plan.is_over(state, recipe)):
        require_sound(journal, opening, recipe)

    with start_workers(recipe, inputs.models, ROLES, journal.folder / f"handover/{opening.writer.id}") as crew:
        driver = Driver(recipe, journal, inputs, crew, opening.writer)
        if is_over:
            log.info("The run '%s' has nothing left to do.", recipe.name)
            yield driver
        else:
            log.info(
                "%s the run '%s' in %s", "Resuming" if state.opened else "Starting", recipe.name, journal.folder.url
            )
            for warning in _with_second_try(lambda: check(recipe, inputs, crew, weights=True)).warnings:
                log.warning("%s", warning)
            if opening.set_aside:
                log.warning("A reward grades by newer rules than this run began with, so best is scored again first.")
            if not state.opened:
                _with_second_try(lambda: crew.load_trainer(Weights()))
                _with_second_try(lambda: crew.load_sampler(Weights()))
            if branch and not state.opened:  # loading takes minutes, and a refusal after the entry uses up the name
                opening.pruned += pins.lost_in_starting(journal.folder, [opening])
                pins.require_checkpoints(State().apply([opening]), branch.state)
            with _writing(driver, opening, branch):
                yield driver
    if plan.ending(driver.state, recipe) == "stalled":
        raise Stalled(_why_stalled(driver.state))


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
def _writing(driver: Driver, opening: Opened, branch: Branch | None) -> Iterator[None]:
    opening.time = datetime.now(UTC)  # until its first heartbeat, a writer's age is this entry's
    driver.commit(opening)
    with heartbeat.beating(driver.folder, driver.writer):
        try:
            if lost := pins.lost_in_starting(driver.folder, driver.entries):
                driver.commit(Pruned(pruned=lost))
            pins.require_checkpoints(driver.state, branch.state if branch else None)
            for entry in driver.state.released[-1:]:  # the last writer may have died while deleting
                driver.remove_resume_state(entry)
            driver.release_unneeded()
            driver.prune()
            try:
                yield
            except DamagedError:
                driver.catch_up()  # whoever has taken the run over may have deleted the file, and rightly
                raise
            driver.release_unneeded()  # a stage that was tried again may have found its work done
            driver.prune()
        except BaseException as error:
            with suppress(RatchetError), impatience():
                driver.commit(_closed_by(error))
            raise
        ending = plan.ending(driver.state, driver.recipe)
        if ending is None:
            driver.commit(Closed(state="interrupted", message="It waits to be advanced."))
        else:
            driver.commit(Closed(state=ending, message=_why_stalled(driver.state) if ending == "stalled" else None))


def _closed_by(error: BaseException) -> Closed:
    if not isinstance(error, Exception):
        return Closed(state="interrupted", message=str(error) if isinstance(error, Preempted) else None)
    message = str(error) if isinstance(error, RatchetError) else f"{type(error).__name__}: {first_line(error)}"
    return Closed(state="failed", message=message)


def _why_stalled(state: State) -> str:
    return (
        f"There is nothing to train on. {state.skipped[state.finished]} `ratchet rerun` can go on with other settings."
    )
