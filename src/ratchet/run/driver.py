"""The one object that writes a run's journal and decides which weights are loaded."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import version

from ratchet.errors import InputError, RatchetError, first_line
from ratchet.recipe import Recipe
from ratchet.recipe.changes import changed_settings
from ratchet.run import plan
from ratchet.run.check import check
from ratchet.run.crew import Crew, Weights, hire
from ratchet.run.gpus import LOOP
from ratchet.run.inputs import Inputs
from ratchet.run.state import State
from ratchet.store import heartbeat
from ratchet.store.entries import Closed, Entry, Fingerprint, Opened, Released, Snapshot, Trained
from ratchet.store.journal import Journal, run_folder
from ratchet.store.objects import open_store

log = logging.getLogger(__name__)


class Stalled(RatchetError):
    """The run found nothing to train on."""


class Driver:
    def __init__(self, recipe: Recipe, journal: Journal, inputs: Inputs, crew: Crew) -> None:
        self.recipe = recipe
        self.inputs = inputs
        self.crew = crew
        self.folder = journal.folder
        self.writer = heartbeat.new_writer()
        self._journal = journal
        self._state = State()

    @property
    def state(self) -> State:
        return self._state.apply(self._journal.entries[self._state.entries :])

    def iterations(self) -> Iterator[int]:
        """The iterations that remain, an unfinished one first."""
        while plan.ending(self.state, self.recipe) is None:
            yield self.state.finished + 1

    def next_wave(self, iteration: int) -> range:
        return plan.next_wave(self.state, self.recipe, iteration)

    def has_checkpoint(self, iteration: int) -> bool:
        return iteration in self.state.trained

    def untested(self) -> list[int]:
        return plan.untested(self.state, self.recipe)

    def commit(self, entry: Entry) -> None:
        self._journal.append(entry, self.writer.id)

    def catch_up(self) -> None:
        """Before a stage is tried again: a commit that reported an error may have gone through."""
        self._journal.catch_up(self.writer.id)

    def weights(self, iteration: int) -> Weights:
        """Where the crew can find an iteration's weights."""
        state = self.state
        if iteration == 0:
            return Weights(probes=state.probes)
        if iteration not in state.trained:
            return Weights(iteration, steps=state.updates[iteration].steps, probes=state.probes)
        entry = state.trained[iteration]
        resume_state = entry.resume_state if entry.number in state.resumable else []
        return Weights(iteration, self.folder, entry.model, resume_state, entry.steps, state.probes)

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


@contextmanager
def drive(recipe: Recipe, name: str | None, store: str | None) -> Iterator[Driver]:
    """Start or resume the recipe's run. Nothing is written until everything that can be checked has been."""
    recipe = recipe.model_copy(update={"name": name or recipe.name})
    journal = Journal(run_folder(open_store(store), recipe.name or ""))
    state = State().apply(journal.entries)
    if state.opened and not state.closed and heartbeat.is_alive(journal.folder, state.opened):
        raise InputError(
            f"The run '{recipe.name}' is being written by process {state.opened.writer.pid} on "
            f"{state.opened.writer.host}. Wait for it or stop it; if it has died, try again in a minute."
        )
    inputs = Inputs(recipe, state.opened.fingerprints if state.opened else {})
    fingerprints = inputs.fingerprints()
    _refuse_changes(state, recipe, fingerprints)

    with hire(recipe, inputs.models, LOOP) as crew:
        driver = Driver(recipe, journal, inputs, crew)
        if state.closed and state.closed.state == plan.ending(state, recipe) and not plan.untested(state, recipe):
            log.info("The run '%s' has nothing left to do.", recipe.name)
            yield driver
        else:
            log.info(
                "%s the run '%s' in %s", "Resuming" if state.opened else "Starting", recipe.name, journal.folder.url
            )
            for warning in check(recipe, inputs, crew, weights=True).warnings:
                log.warning("%s", warning)
            if not state.opened:
                crew.load_trainer(Weights())
                crew.load_sampler(Weights())
            with _writing(driver, fingerprints):
                yield driver
    if plan.ending(driver.state, recipe) == "stalled":
        raise Stalled(_why_stalled(driver.state))


@contextmanager
def _writing(driver: Driver, fingerprints: dict[str, Fingerprint]) -> Iterator[None]:
    settings = driver.recipe.model_dump(mode="json")
    driver.commit(
        Opened(version=version("ratchet-llm"), writer=driver.writer, recipe=settings, fingerprints=fingerprints)
    )
    try:
        with heartbeat.beating(driver.folder, driver.writer):
            for entry in driver.state.released[-1:]:  # the last writer may have died while deleting
                driver.remove_resume_state(entry)
            driver.release_unneeded()
            yield
    except BaseException as error:
        failed = isinstance(error, Exception)
        message = str(error) if isinstance(error, RatchetError) else f"{type(error).__name__}: {first_line(error)}"
        with suppress(RatchetError):
            driver.commit(Closed(state="failed", message=message) if failed else Closed(state="interrupted"))
        raise
    ending = plan.ending(driver.state, driver.recipe) or "interrupted"
    driver.commit(Closed(state=ending, message=_why_stalled(driver.state) if ending == "stalled" else None))


def _why_stalled(state: State) -> str:
    return f"There is nothing to train on. {state.skipped[state.finished]} A changed recipe needs a new --name."


def _refuse_changes(state: State, recipe: Recipe, fingerprints: Mapping[str, Fingerprint]) -> None:
    if state.opened is None:
        return
    changes = changed_settings(Recipe.model_validate(state.opened.recipe), recipe)
    for key, before in state.opened.fingerprints.items():
        if (now := fingerprints.get(key)) and now.digest != before.digest:
            moved = f"was {before.location}, is now {now.location}"
            changes[key] = f"{now.location} has been edited" if now.location == before.location else moved
    if not state.shards(0, "eval_scores"):  # nothing depends on the rewards yet, so a broken one can be mended
        changes = {key: change for key, change in changes.items() if ".rewards" not in key}
    if changes:
        listed = "".join(f"\n  {key}: {change}" for key, change in changes.items())
        raise InputError(
            f"The run '{recipe.name}' cannot be resumed with changes that shape its results:{listed}\n"
            "Undo them to resume it, or give another --name to start a new run beside it."
        )
