"""Whether a tick of a schedule has anything to do."""

from datetime import datetime

from ratchet.history import plan
from ratchet.history.state import State
from ratchet.loop.driver import Busy, require_no_writer
from ratchet.recipe import Recipe
from ratchet.recipe.load import stored_recipe
from ratchet.store.entries import Broken, Pruned, Repaired
from ratchet.store.journal import Journal, no_such_run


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
    if due and due < next(
        entry.time for entry in reversed(journal.entries) if not isinstance(entry, Pruned | Repaired | Broken)
    ):
        raise NothingToDo(f"The run '{run}' has been worked on since this tick was due.")
    return recipe
