"""Whether a tick of a schedule has anything to do."""

from datetime import datetime

from ratchet.history import plan
from ratchet.history.state import State
from ratchet.loop.driver import Busy, require_no_writer
from ratchet.recipe import Recipe
from ratchet.recipe.load import stored_recipe
from ratchet.recipe.phases import job_settings
from ratchet.store.entries import ENDED, Broken, Pruned, Repaired
from ratchet.store.jobs import read_job
from ratchet.store.journal import Journal, no_such_run
from ratchet.store.objects import Store


class NothingToDo(Exception):
    pass


def recipe_to_advance(journal: Journal, given: Recipe | None, due: datetime | None) -> Recipe:
    """The recipe given, else the run's own. Raises `NothingToDo` before any data or model is read.

    A tick that was `due` before the run was last written has waited in a queue, and ticks must not pile up.
    """
    run, state = journal.folder.name, State().apply(journal.entries)
    if state.opened is None:
        if given is None:
            raise no_such_run(journal.folder.parent, run)
        return given
    recipe = given or stored_recipe(state.opened.recipe, ())
    try:
        require_no_writer(journal, state)
    except Busy:
        raise NothingToDo(f"The run '{run}' is being written by another process.") from None
    if state.closed and plan.is_over(state, recipe):
        raise NothingToDo(f"The run '{run}' is {state.closed.state}, after iteration {state.finished}.")
    _require_no_work_since(due, journal)
    return recipe


def job_to_advance(folder: Store, given: Recipe | None, due: datetime | None) -> tuple[Recipe, list[Journal]] | None:
    """As `recipe_to_advance`, with the journals of the job's runs. None if this is no job with phases."""
    record = read_job(folder)
    if not (given.phases if given else record):
        return None
    journals = [Journal(folder.parent / run) for run in (record.runs.values() if record else ())]
    for journal in journals:
        _require_no_work_since(due, journal)
    recipe = given or stored_recipe(record.recipe if record else {}, ())
    if record and record.recipe == job_settings(recipe):
        endings = [closed and closed.state for closed in (State().apply(each.entries).closed for each in journals)]
        if "stalled" in endings or set(endings) <= set(ENDED):
            raise NothingToDo(f"The job '{folder.name}' is {'stalled' if 'stalled' in endings else 'complete'}.")
    return recipe, journals


def _require_no_work_since(due: datetime | None, journal: Journal) -> None:
    work = (entry for entry in reversed(journal.entries) if not isinstance(entry, Pruned | Repaired | Broken))
    if due and (last := next(work, None)) and due < last.time:
        raise NothingToDo(f"The run '{journal.folder.name}' has been worked on since this tick was due.")
