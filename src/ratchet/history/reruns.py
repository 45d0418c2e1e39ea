"""From the arguments of a rerun to its recipe and its place in the parent."""

import logging
from collections.abc import Sequence

from ratchet.errors import InputError
from ratchet.history.branch import Branch, parse_branch
from ratchet.history.state import State
from ratchet.recipe import Recipe
from ratchet.recipe.load import stored_recipe
from ratchet.store.journal import Journal, existing_journal, run_folder
from ratchet.store.location import open_store

log = logging.getLogger(__name__)


def plan_rerun(run: str, start: str, name: str, store: str | None, overrides: Sequence[str]) -> tuple[Recipe, Branch]:
    """A rerun that has begun keeps its own recipe, whatever has become of its parent's since."""
    root, parent = open_store(store), parse_branch(run, start)
    journal = existing_journal(root, run, up_to_damage=True)
    state = State().apply(journal.entries)
    if error := next(iter(journal.damage.values()), None):
        if parent.iteration > max(state.finished, 0) + 1:
            raise error
        log.warning("%s The rerun inherits only the work before it.", error.fault)
    branch = Branch(parent, state, journal.folder)
    own = State().apply(Journal(run_folder(root, name)).entries).opened
    if own and own.parent != parent:
        raise InputError(f"There is a run '{name}' already, which is not this rerun. Give another --name.")
    opened = own or branch.state.opened
    assert opened
    return stored_recipe(opened.recipe, overrides), branch
