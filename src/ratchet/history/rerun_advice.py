"""The `ratchet rerun` command that gives up the least work, when a run cannot go on as it is."""

import json
import os
import shlex
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ratchet.errors import InputError
from ratchet.history import plan
from ratchet.history.branch import Branch, place_of
from ratchet.history.damage import needed_files
from ratchet.history.invalidation import STAGES, changes_the_kind_of_run, first_stage, shapes_an_adapter, under
from ratchet.history.state import State
from ratchet.recipe import Recipe
from ratchet.store.contents import Named
from ratchet.store.entries import Opened, Parent
from ratchet.store.objects import Store


def rerun_for_changes(state: State, opening: Opened, keys: Collection[str], store: str) -> str | None:
    """None if only a new run can make these changes."""
    assert state.opened
    stages = [stage for key in keys if (stage := first_stage(key))]
    if len(stages) < len(keys):
        return None
    stage, before = min(stages, key=STAGES.index), Recipe.model_validate(state.opened.recipe)
    iteration = max([0, *(each for each in state.trained if each <= state.finished)]) + 1
    if any(changes_the_kind_of_run(key, before, Recipe.model_validate(opening.recipe)) for key in keys):
        iteration, stage = 1, "blend"
    elif any(shapes_an_adapter(key, before) for key in keys):
        iteration, stage = 1, min(stage, "train", key=STAGES.index)
    elif under(keys, "select.method") and opening.recipe["select"]["accumulate"] and iteration > 1:
        iteration, stage = 1, min(stage, "select", key=STAGES.index)  # the earlier examples are another selector's
    elif stage == "evaluate" and iteration > max(opening.recipe["iterations"], 1):
        iteration -= 1  # the last checkpoint is only judged again
    after: dict[str, Any] = opening.recipe | {"iterations": max(opening.recipe["iterations"], iteration)}
    if after["generate"]["by"] == "data":
        after["iterations"] = before.iterations
    parent = Parent(run=opening.recipe["name"], iteration=iteration, stage=stage)
    return _command(state, parent, store, list(_overrides(before.model_dump(mode="json"), after)))


def rerun_without(state: State, folder: Store, lost: Sequence[Named]) -> str | None:
    """From the latest point at which nothing that is `lost` is needed. None if there is none."""
    assert state.opened
    recipe, keys = Recipe.model_validate(state.opened.recipe), {each.file.key for each in lost}
    places = [(iteration, index) for iteration in range(1, max(state.finished, 0) + 2) for index in range(len(STAGES))]
    done = max(filter(None, map(place_of, state.counting)), default=(0, 0))
    end = next((place for place in places if place > done), places[-1])
    needed = {each.file.key for each in needed_files(state, recipe) if each.field != "resume_state"}
    for each in lost:
        if each.file.key in needed and each.field == "model":  # it is needed at every later point too
            end = min(end, place_of(each.entry) or end)
    for iteration, index in reversed(places[: places.index(end) + 1]):
        with suppress(InputError):
            branch = Branch(Parent(run=folder.name, iteration=iteration, stage=STAGES[index]), state, folder)
            then = replace(branch.then, opened=state.opened)
            inherited = {each.file.key for each in needed_files(then, recipe) if each.field != "resume_state"}
            if not (inherited & keys or plan.needed_checkpoints(then) & state.pruned):
                more = [f"iterations={iteration}"] * (iteration > recipe.iterations and recipe.generate.by != "data")
                return _command(state, branch.parent, folder.parent.url, more)
    return None


def _command(state: State, parent: Parent, store: str, overrides: Sequence[str]) -> str:
    """For a phase, that of its whole job."""
    run, start = parent.run, f"{parent.iteration}:{parent.stage}"
    name = f"{run[:120]}-from-{parent.iteration}"
    if phase := state.own_phase:
        run, name = phase.job, f"{phase.job[:60]}-from-{phase.name}"
        start = phase.name if phase.only_evaluates else f"{phase.name}:{start}"
        overrides = [f"phases.{phase.name}.{each}" for each in overrides]
    words = ["ratchet", "rerun", run, "--from", start, "--name", name]
    words += [word for each in overrides for word in ("--set", each)]
    return shlex.join([*words, *store_option(store)])


def store_option(store: str) -> list[str]:
    """What a command needs to find this store."""
    default = os.environ.get("RATCHET_STORE") or "runs"
    return [] if store in (default.rstrip("/"), os.path.abspath(default)) else ["--store", store]  # noqa: PTH100


def _overrides(before: Any, after: Any, key: str = "") -> Iterator[str]:
    """The `--set`s that make one resolved recipe the other."""
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    if isinstance(before, dict) and isinstance(after, dict) and before.keys() == after.keys():
        for name in after:
            yield from _overrides(before[name], after[name], f"{key}.{name}".removeprefix("."))
    elif before != after:
        yield f"{key}={json.dumps(after, ensure_ascii=False)}"
