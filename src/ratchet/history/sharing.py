"""How much of another run a new one can inherit, and still get the results that it would have got alone.

That is at most the starting model's evaluation, and iteration 1 up to its training. A rerun from any later point has a
fresh optimizer, which a separate run would not have.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from ratchet.errors import InputError
from ratchet.history.branch import Branch
from ratchet.history.invalidation import (
    STAGES,
    changes_the_kind_of_run,
    evaluation_sampling_differs,
    first_stage,
    under,
)
from ratchet.history.references import state_of
from ratchet.recipe import Recipe
from ratchet.recipe.changes import differing_keys
from ratchet.recipe.load import stored_recipe
from ratchet.recipe.phases import job_settings
from ratchet.store.entries import ENDED, Parent, Stage
from ratchet.store.jobs import read_job
from ratchet.store.objects import Store

HELD_OUT_KEYS = ("evaluate.sources", "evaluate.test", "evaluate.hold_out", "evaluate.hold_out_at_most")
_SHAPE_BATCHES = tuple(f"generate.{name}" for name in ("engine", "vllm", "batch_size", "shard_size", "concurrency"))
"""They only say how to run, but can change the bits of every response."""
_AFTER_THE_FIRST_TRAINING = ("iterations", "stall_after", "keep_checkpoints", "stuck_after_minutes", "trackers")


class Sharing(NamedTuple):
    """The arguments of a rerun. Of two, the greater inherits more."""

    reach: tuple[int, int]
    """The number of the phase, and then of the stage."""
    parent: str
    start: str
    overrides: list[str]


def shared_until(before: Recipe, after: Recipe) -> Stage | None:
    """The first stage of iteration 1 that the two may do differently. None if they have no work in common."""
    keys = [key for key in differing_keys(before, after) if not under([key], *_AFTER_THE_FIRST_TRAINING)]
    stages = [first_stage(key) for key in keys]
    if (
        None in stages
        or under(keys, "seed", *HELD_OUT_KEYS)
        or (_holds_out_its_own(before, after) and under(keys, "data"))
        or under(keys, *_SHAPE_BATCHES)
        or any(changes_the_kind_of_run(key, before, after) for key in keys)
        or (after.teacher and under(keys, "teacher", "train.loss"))
    ):
        return None
    stage: Stage = min(["train", *filter(None, stages)], key=STAGES.index)
    # With these, what an iteration draws and samples depends on what it has kept, or on the size of a batch.
    has_feedback = any(each.select.refill or each.generate.adaptive for each in (before, after))
    if after.generate.by == "data" or (has_feedback and stage != "train"):
        stage = "blend"
    evaluates_again = evaluation_sampling_differs(before, after, dict.fromkeys(keys, ""))
    return None if evaluates_again and stage in ("blend", "generate") else stage


def run_sharing(store: Store, parent: str, recipe: Recipe) -> Sharing | None:
    """What a new run can have from `parent`."""
    opened = state_of(store, parent).opened
    assert opened
    stage, overrides = shared_until(stored_recipe(opened.recipe, ()), recipe), _overrides(opened.recipe, recipe)
    if stage and overrides is not None and _can_branch(store, Parent(run=parent, iteration=1, stage=stage)):
        return Sharing((0, STAGES.index(stage)), parent, f"1:{stage}", overrides)
    return None


def job_sharing(store: Store, parent: str, recipe: Recipe, phases: Sequence[tuple[Recipe, Recipe]]) -> Sharing | None:
    """What a new job can have from `parent`. `phases` are the parent's and its own, resolved under one job's name."""
    if not (record := read_job(store / parent)) or list(record.runs) != [each["name"] for each in recipe.phases]:
        return None
    differing = [differing_keys(*pair) for pair in phases]
    for keys, pair in zip(differing, phases, strict=True):
        # Each phase's held-out prompts are kept out of the training of all.
        if under(keys, *HELD_OUT_KEYS) or (_holds_out_its_own(*pair) and under(keys, "data", "generate.by")):
            return None
    index = next((index for index, keys in enumerate(differing) if keys), None)
    if index is None or (overrides := _overrides(record.recipe, recipe)) is None:
        return None
    endings = [state_of(store, each.run).closed for each in record.phases[:index]]
    if not all(closed and closed.state in ENDED for closed in endings):
        return None
    phase, stage = record.phases[index], shared_until(*phases[index])
    if stage and _can_branch(store, Parent(run=phase.run, iteration=1, stage=stage)):
        return Sharing((index, STAGES.index(stage)), parent, f"{phase.name}:1:{stage}", overrides)
    return Sharing((index, -1), parent, phase.name, overrides) if index else None


def _can_branch(store: Store, parent: Parent) -> bool:
    try:
        return ("eval", 0) in Branch(parent, state_of(store, parent.run), store / parent.run).state.evaluated
    except InputError:  # it has not begun, or has that work from yet another run
        return False


def _holds_out_its_own(*recipes: Recipe) -> bool:
    return any(not each.evaluate.sources for each in recipes)


def _overrides(stored: dict[str, Any], recipe: Recipe) -> list[str] | None:
    """Those that make a stored recipe into this one. None if none do, so that nothing comes from the store unseen."""
    wanted = _settings(recipe)
    keys = [key for key in _given(recipe, stored) if stored.get(key) != wanted.get(key)]
    overrides = [f"{key}={json.dumps(wanted.get(key), ensure_ascii=False)}" for key in keys]
    try:
        result = _settings(stored_recipe(stored, overrides))
    except InputError:
        return None
    return overrides if all(result.get(key) == wanted.get(key) for key in _given(recipe, result)) else None


def _settings(recipe: Recipe) -> dict[str, Any]:
    return job_settings(recipe) if recipe.phases else recipe.model_dump(mode="json")


def _given(recipe: Recipe, other: dict[str, Any]) -> list[str]:
    """The top-level keys of either, but for a run's own name and the iterations that follow from its passes."""
    derived = set() if recipe.phases else {"name", *["iterations"] * (recipe.generate.by == "data")}
    return sorted({*other, *_settings(recipe)} - derived)
