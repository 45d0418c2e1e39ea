"""Runs the flows from the command line or from Python."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ratchet.flows.stores import store_from
from ratchet.history import plan
from ratchet.history.job_reruns import plan_job_rerun
from ratchet.history.measure import roles_of
from ratchet.history.reruns import plan_rerun
from ratchet.history.state import State
from ratchet.imports import import_quickly
from ratchet.preflight.fit import load_recipe
from ratchet.recipe import Recipe
from ratchet.report.run import Run, open_run
from ratchet.runtime import workers
from ratchet.store.jobs import read_job
from ratchet.store.journal import Journal, run_folder
from ratchet.store.location import open_store
from ratchet.store.objects import Store
from ratchet.terminal import show_log
from ratchet.urls import BLOCK

Location = str | os.PathLike[str]


def run_recipe(
    recipe: Recipe | Location, *, name: str | None = None, store: Location | None = None, overrides: Sequence[str] = ()
) -> Run:
    """Start a run or resume it, as `ratchet run` does, and return it when it has ended. With phases, a `Job`.

    Raises `InputError` for a mistake, and `RatchetError` if the run fails or stalls.
    """
    show_log()
    given = recipe.model_dump_json(indent=1) if isinstance(recipe, Recipe) else os.fspath(recipe)
    # The quick checks come before Prefect's slow start, and keep a URL with a secret out of its parameters.
    loaded = recipe_from(given, overrides)
    name = name or loaded.name or ""
    root = open_store(store_from(store))
    run_folder(root, name)

    with _started(loaded, root, name):
        from ratchet.flows import loop

        loop.post_train(given, name, _exactly(root), list(overrides))
    return open_run(name, root.url)


def rerun(run: str, start: str, *, name: str, store: Location | None = None, overrides: Sequence[str] = ()) -> Run:
    """Branch the run `name` from `start` of another, such as `2:select`, as `ratchet rerun` does; or resume it."""
    show_log()
    root = open_store(store_from(store))
    if read_job(run_folder(root, run)):
        loaded, _ = plan_job_rerun(run, start, name, root, overrides)
    else:
        loaded = plan_rerun(run, start, name, root.url, overrides)[0]

    with _started(loaded, root, name):
        from ratchet.flows import loop

        loop.rerun(run, start, name, _exactly(root), list(overrides))
    return open_run(name, root.url)


def recipe_from(given: str, overrides: Sequence[str]) -> Recipe:
    """Prefect takes seconds to import, so that is done only for a block."""
    if not given.startswith(BLOCK):
        return load_recipe(given, overrides)
    from ratchet.blocks.recipe import resolve_recipe

    return resolve_recipe(given, overrides)


@contextmanager
def _started(recipe: Recipe, root: Store, name: str) -> Iterator[None]:
    """Prefect and torch each take seconds to start, so they do it side by side."""
    roles = roles_of(recipe.model_copy(update={"teacher": None}))  # only a user's loss can say whether it needs one
    with workers.importing_early(recipe, roles):
        import_quickly("ratchet.flows.loop")
        from ratchet.flows import server

        with server.prefect_api(), server.loss_explained(lambda: _is_over(recipe, root, name)):
            yield


def _exactly(root: Store) -> str:
    """A flow drops white space from the end of its store, where a folder's name may have some."""
    return root.url if root.url == root.url.rstrip() else f"{root.url}/"


def _is_over(recipe: Recipe, root: Store, name: str) -> bool:
    if recipe.phases:
        return bool(read_job(root / name)) and open_run(name, root.url).status()["state"] == "complete"
    state = State().apply(Journal(run_folder(root, name)).entries)
    return plan.is_over(state, recipe)
