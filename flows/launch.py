"""Runs the flow from the command line or from Python."""

import os
from collections.abc import Sequence

from ratchet.progress import show_log
from ratchet.recipe import Recipe, load_recipe
from ratchet.report.run import Run, open_run
from ratchet.run.reruns import plan_rerun
from ratchet.store.journal import run_folder
from ratchet.store.objects import open_store


def run_recipe(
    recipe: Recipe | str | os.PathLike[str],
    *,
    name: str | None = None,
    store: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
) -> Run:
    """Start a run or resume it, as `ratchet run` does, and return it when it has ended.

    Raises `InputError` for a mistake, and `RatchetError` if the run fails or stalls.
    """
    show_log()
    given = recipe.model_dump_json(indent=1) if isinstance(recipe, Recipe) else os.fspath(recipe)
    # The quick checks come before Prefect's slow start, and keep a URL with a secret out of its parameters.
    loaded = load_recipe(given, overrides)
    name = name or loaded.name or ""
    root = open_store(store)
    run_folder(root, name)

    from ratchet.flows.loop import post_train
    from ratchet.flows.server import prefect_api

    with prefect_api():
        post_train(given, name, root.url, list(overrides))
    return open_run(name, root.url)


def rerun(
    run: str, start: str, *, name: str, store: str | os.PathLike[str] | None = None, overrides: Sequence[str] = ()
) -> Run:
    """Branch the run `name` from `start` of another, such as `2:select`, as `ratchet rerun` does; or resume it."""
    show_log()
    root = open_store(store)
    plan_rerun(run, start, name, root.url, overrides)

    from ratchet.flows.loop import post_train_again
    from ratchet.flows.server import prefect_api

    with prefect_api():
        post_train_again(run, start, name, root.url, list(overrides))
    return open_run(name, root.url)
