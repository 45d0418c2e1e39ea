"""The entry by which a writer takes a run, and the changes that it may bring."""

from importlib.metadata import version

from ratchet.errors import InputError
from ratchet.history import pins
from ratchet.history.branch import Branch
from ratchet.history.fingerprints import graded_differently
from ratchet.history.invalidation import EPISODE_CODE, under
from ratchet.history.passes import steps_shape_the_rate, with_iterations
from ratchet.history.rerun_advice import rerun_for_changes
from ratchet.history.state import State
from ratchet.preflight.inputs import Inputs
from ratchet.recipe import Recipe
from ratchet.recipe.changes import changed_settings
from ratchet.recipe.evaluate import HELD_OUT
from ratchet.store import heartbeat
from ratchet.store.entries import Evaluated, Measured, Opened, Shard, Snapshot, Update
from ratchet.train.losses import needs_of


def opening_entry(recipe: Recipe, inputs: Inputs, state: State, branch: Branch | None, store: str) -> Opened:
    """Refuses changes that the stored work does not allow."""
    opening = Opened(
        version=version("ratchet-llm"),
        writer=heartbeat.new_writer(),
        recipe=recipe.model_dump(mode="json"),
        fingerprints=inputs.fingerprints(),
        clock=recipe._clock,
        trains_reward_model=needs_of(recipe.train).trains_reward_model,
        measure=inputs.measure,
        same_seeds=earlier.same_seeds if (earlier := state.opened or (branch and branch.state.opened)) else True,
    )
    if state.opened:
        _refuse_changes(state, opening, _changes(state.opened, opening), store)
        opening.parent = state.opened.parent
        if graded_differently(state.opened, opening):
            _score_again(state, opening)
    elif branch and branch.state.opened:
        branch.begin(opening, _changes(branch.state.opened, opening), inputs.reserved)
        opening.pruned = sorted(branch.state.pruned & State().apply([opening]).trained.keys())
        pins.require_checkpoints(State().apply([opening]), branch.state)
    if recipe.generate.by == "data":
        opening.recipe["iterations"] = _iterations(recipe, state, opening)
    return opening


def _iterations(recipe: Recipe, state: State, opening: Opened) -> int:
    """As many as the passes over the data take."""
    iterations = with_iterations(recipe, state if state.opened else State().apply([opening])).iterations
    if not state.opened and opening.parent and iterations < opening.parent.iteration:
        raise InputError(
            f"The passes over the data end before iteration {opening.parent.iteration}. Raise train.epochs."
        )
    return iterations


def _changes(old: Opened, new: Opened) -> dict[str, str]:
    changes = changed_settings(Recipe.model_validate(old.recipe), Recipe.model_validate(new.recipe))
    if ("teacher" in old.fingerprints) != (is_used := "teacher" in new.fingerprints):
        changes["teacher"] = "is now in use" if is_used else "is no longer in use"
    for key, before in old.fingerprints.items():
        if (now := new.fingerprints.get(key)) and now.digest != before.digest and not key.startswith(HELD_OUT):
            moved = f"was {before.location}, is now {now.location}"
            changes[key] = f"{now.location} has been edited" if now.location == before.location else moved
    return changes


def _score_again(state: State, opening: Opened) -> None:
    """The stored answers that the next verdict and the test rest on, so that each compares like with like."""
    compared = {0, state.best, state.finished + 1}
    opening.remeasure = sorted({0, state.best}) if state.evaluated else []
    opening.set_aside = [
        entry.number
        for entry in state.counting
        if (isinstance(entry, Shard) and entry.table == "eval_scores" and entry.iteration in compared)
        or (isinstance(entry, Shard) and entry.table == "test_scores")
        or (isinstance(entry, Evaluated) and entry.split == "test")
    ]


def _unused_classes(state: State, opening: Opened) -> list[str]:
    """The keys of a user's classes on which no stored work rests yet, so that a broken one can still be mended."""
    assert state.opened
    tables = {entry.table for entry in state.counting if isinstance(entry, Shard)}
    has_trained = any(isinstance(entry, Measured | Snapshot | Update) for entry in state.counting)
    is_used = {
        "select.method": ("scores" if opening.recipe["generate"]["adaptive"] else "examples") in tables,
        "train.loss": has_trained or "fixed" in tables,
    }
    return [key for key in state.opened.fingerprints.keys() & opening.fingerprints if not is_used.get(key, True)]


def _refuse_changes(state: State, opening: Opened, changes: dict[str, str], store: str) -> None:
    if not (state.evaluated or state.shards(0, "eval_scores") or state.shards(1, "scores")):
        # Nothing has been scored, so a broken reward can still be mended.
        assert state.opened
        is_mendable = opening.measure == state.opened.measure
        changes = {key: change for key, change in changes.items() if not (is_mendable and ".rewards" in key)}
    if opening.recipe["generate"]["by"] == "data" and not steps_shape_the_rate(Recipe.model_validate(opening.recipe)):
        changes = {key: change for key, change in changes.items() if key != "train.epochs"}
    if not any(isinstance(entry, Shard) and entry.table != "prompts" for entry in state.counting):
        # No episode has been stored, so their code can still be mended.
        changes = {key: each for key, each in changes.items() if not under([key], *EPISODE_CODE)}
    for key in _unused_classes(state, opening):
        changes = {each: change for each, change in changes.items() if not under([each], key, f"{key}_args")}
    if changes:
        listed = "".join(f"\n  {key}: {change}" for key, change in changes.items())
        rerun = rerun_for_changes(state, opening, changes, store)
        what, way_out = f"run '{opening.recipe['name']}'", "give another --name to start a new run beside it."
        if phase := state.own_phase:
            what = f"phase '{phase.name}' has begun, and"
            way_out = (
                "give it, and each later phase that has begun, a new name: they then start afresh, and the phases "
                "before are kept. --set phases.NAME.KEY=VALUE changes one phase alone."
            )
        raise InputError(
            f"The {what} cannot be resumed with changes that affect its results:{listed}\n"
            f"Undo them to resume it, or {way_out}" + (f" To go on from the work so far:\n  {rerun}" if rerun else "")
        )
