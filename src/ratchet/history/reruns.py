"""From the arguments of a rerun to its recipe and its place in the parent."""

import logging
from collections.abc import Sequence

from ratchet.errors import InputError
from ratchet.history.branch import Branch, parse_branch
from ratchet.history.state import State
from ratchet.recipe import Recipe
from ratchet.recipe.load import stored_recipe
from ratchet.store.entries import Parent
from ratchet.store.journal import Journal, existing_journal, run_folder
from ratchet.store.location import open_store

log = logging.getLogger(__name__)

BEST = "best"


def plan_rerun(run: str, start: str, name: str, store: str | None, overrides: Sequence[str]) -> tuple[Recipe, Branch]:
    """A rerun that has begun keeps its own recipe, whatever has become of its parent's since."""
    root = open_store(store)
    journal = existing_journal(root, run, up_to_damage=True)
    state, own = State().apply(journal.entries), State().apply(Journal(run_folder(root, name)).entries)
    parent = place_in(run, start, state, own)
    if error := next(iter(journal.damage.values()), None):
        if parent.iteration > max(state.finished, 0) + 1:
            raise error
        log.warning("%s The rerun inherits only the work before it.", error.fault)
    branch = Branch(parent, state, journal.folder)
    if own.opened and own.opened.parent != parent:
        raise InputError(f"There is a run '{name}' already, which is not this rerun. Give another --name.")
    opened = own.opened or branch.state.opened
    assert opened
    return stored_recipe(opened.recipe, overrides), branch


def place_in(run: str, start: str, state: State, own: State | None = None) -> Parent:
    """`best` is the iteration after the best checkpoint. Once the rerun has begun, its `own` place stays."""
    if start.strip().lower() != BEST:
        return parse_branch(run, start)
    if own and own.opened and (begun := own.opened.parent) and (begun.run, begun.stage) == (run, "blend"):
        return begun
    place = Parent(run=run, iteration=state.best + 1, stage="blend")
    older = state.opened and state.opened.parent
    if older and older != place.model_copy(update={"run": older.run}) and place.iteration <= older.iteration:
        raise InputError(
            f"The best model of '{run}' is iteration {state.best}, which it has from '{older.run}'. Rerun "
            f"'{older.run}' with --from {place.iteration}."
        )
    return place
