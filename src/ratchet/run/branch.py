"""What a rerun takes over from its parent, and which changes it may make from where."""

import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeGuard, get_args

from pydantic import BaseModel

from ratchet.errors import InputError, suggest
from ratchet.recipe import Recipe
from ratchet.run.state import State
from ratchet.select.conditional import condition
from ratchet.store.entries import (
    Batched,
    Evaluated,
    File,
    Joined,
    Measured,
    Parent,
    Shard,
    Skipped,
    Stage,
    Trained,
    Updated,
    Work,
)
from ratchet.store.tables import LAYOUTS

log = logging.getLogger(__name__)

STAGES: tuple[Stage, ...] = get_args(Stage)

# The first stage of an iteration that a key shapes, by the longest match.
_FIRST_STAGE: dict[str, Stage] = {
    "seed": "blend",
    "data": "blend",
    "data.format": "generate",
    "generate": "generate",
    "score": "score",
    "score.normalize": "select",
    "select": "select",
    "select.accumulate": "train",
    "select.fixed": "train",
    "select.fixed_per_iteration": "train",
    "select.max_cut_off": "train",
    "train": "train",
    "checkpoint_every": "train",
    "evaluate": "evaluate",
}


def parse_branch(run: str, start: str) -> Parent:
    match = re.fullmatch(r"([1-9][0-9]{0,8})(?::(.+))?", start.strip())
    if not match:
        raise InputError(f"A rerun starts from an iteration and a stage, such as 2:select, not from '{start}'.")
    stage = (match[2] or "blend").lower()
    if stage not in STAGES:
        raise InputError(f"'{match[2]}' is not a stage. {suggest(stage, STAGES)}")
    return Parent(run=run, iteration=int(match[1]), stage=stage)


def advice(state: State, keys: Iterable[str]) -> str | None:
    """The latest `N:STAGE` from which a rerun could make these changes and have something to do."""
    stages = [first_stage(key) for key in keys]
    if None in stages:
        return None
    iteration = max([0, *(each for each in state.trained if each < state.started)]) + 1
    return f"{iteration}:{min(filter(None, stages), key=STAGES.index)}"


def first_stage(key: str) -> Stage | None:
    """None for the model, which comes before every stage."""
    return next((_FIRST_STAGE[each] for each in sorted(_FIRST_STAGE, reverse=True) if _under([key], each)), None)


@dataclass
class Branch:
    """A point in a parent's history, which is checked as it is made."""

    parent: Parent
    state: State
    """The parent's."""

    def __post_init__(self) -> None:
        run, iteration, finished = self.parent.run, self.parent.iteration, max(self.state.finished, 0)
        if iteration > finished + 1:
            raise InputError(
                f"The run '{run}' has finished {finished} iterations. Start from {finished + 1} or before."
            )
        if self.state.opened and (older := self.state.opened.parent) and _place(self.parent) < _place(older):
            raise InputError(
                f"'{run}' has its work before {older.iteration}:{older.stage} from '{older.run}', under that run's "
                f"recipe. Rerun '{older.run}' instead."
            )
        self._before = [entry for entry in self.state.numbered.values() if self._is_before(entry)]
        self._then = State().apply(self._before)
        if self._then.unsaved and iteration not in self._then.trained:
            raise InputError(
                f"Iteration {iteration} of '{run}' builds on updates that have no checkpoint. Start from iteration "
                f"{self._then.unsaved[0]}, or from the one after a checkpoint."
            )

    @property
    def past(self) -> State:
        """The parent as it was at the branch, with the recipe that it has now."""
        return replace(self._then, opened=self.state.opened)

    def inherit(self, before: Recipe, after: Recipe, changes: Mapping[str, str]) -> tuple[list[Work], list[int]]:
        """The entries that the rerun begins with, and the checkpoints that it must evaluate again."""
        self._refuse_earlier_changes(before, after, changes)
        resamples = _evaluation_sampling_differs(before, after, changes)
        rescores = resamples or _evaluation_scoring_differs(before, after, changes)
        remeasure = sorted({0, self._then.best}) if rescores and self._then.evaluated else self.state.stale
        outdated = {"eval_scores", *(["eval_samples"] if resamples else [])} if rescores else set()
        kept = [
            entry.model_copy(deep=True)
            for entry in self._before
            if not (isinstance(entry, Shard) and entry.table in outdated and entry.iteration in (0, self._then.best))
        ]
        numbers = {1: 1} | {entry.number: -place for place, entry in enumerate(kept, 1)}
        for entry in kept:
            entry.number, entry.inputs = numbers[entry.number], [numbers[n] for n in entry.inputs if n in numbers]
            self._refer_to_parent(entry)
            _forget_what_changed(entry, changes)
        if self._then.head or self.parent.iteration in self._then.trained:
            log.info("The rerun goes on from a checkpoint of '%s', with a fresh optimizer.", self.parent.run)
        return kept, remeasure

    def _is_before(self, entry: object) -> TypeGuard[Work]:
        match entry:
            case Shard() if not entry.table.startswith("test_"):
                stage = LAYOUTS[entry.table].stage
            case Joined():
                stage = "blend"
            case Batched() | Measured() | Updated() | Trained() | Skipped():
                stage = "train"
            case Evaluated(split="eval"):
                stage = "evaluate"
            case _:
                return False
        return (entry.iteration, STAGES.index(stage)) < _place(self.parent)

    def _refuse_earlier_changes(self, before: Recipe, after: Recipe, changes: Mapping[str, str]) -> None:
        iteration, then = self.parent.iteration, self._then
        if after.iterations < iteration:
            raise InputError(f"The recipe ends before iteration {iteration}. Add --set iterations={iteration}.")
        starts: dict[str, tuple[int, Stage]] = {}
        for key, change in changes.items():
            if (stage := first_stage(key)) is None:
                raise InputError(f"A rerun keeps its parent's starting model, but {key} {change}. Start a new run.")
            starts[key] = iteration, stage
            if _under([key], "train.lora") and then.trained:
                starts[key] = 1, "train"  # an adapter of one shape cannot go on from a checkpoint of another
            if key == "select.method" and after.select.accumulate and any(each < iteration for each in then.updates):
                starts[key] = 1, "select"  # the earlier examples would not fit the loss
            elif _under([key], *_CONDITION) and then.head and condition(before.select) != condition(after.select):
                starts[key] = iteration, "generate"
        places = {key: (number, STAGES.index(stage)) for key, (number, stage) in starts.items()}
        early = [key for key in places if places[key] < _place(self.parent)]
        if early:
            listed = "".join(f"\n  {key}: {changes[key]}" for key in early)
            number, stage = starts[min(early, key=places.__getitem__)]
            raise InputError(
                f"These changes reach back before {iteration}:{self.parent.stage}:{listed}\n"
                f"Undo them, or start from {number}:{stage}."
            )

    def _refer_to_parent(self, entry: BaseModel) -> None:
        if isinstance(entry, Trained):
            entry.resume_state = []  # the parent deletes its own when it moves on
        for value in vars(entry).values():
            for file in value if isinstance(value, list) else [value]:
                if isinstance(file, File):
                    file.run = file.run or self.parent.run


_CONDITION = ("select.method", "select.reward_template", "select.target_reward")


def _place(parent: Parent) -> tuple[int, int]:
    return parent.iteration, STAGES.index(parent.stage)


def _under(keys: Iterable[str], *prefixes: str) -> bool:
    return any(f"{key}.".startswith(f"{prefix}.") for key in keys for prefix in prefixes)


def _forget_what_changed(entry: Work, changes: Mapping[str, str]) -> None:
    """Other sources are read from their start, and groups that were chosen in another way wait no longer."""
    if isinstance(entry, Shard) and _under(changes, "select.fixed" if entry.table == "fixed" else "data.sources"):
        entry.cursor = None
    if isinstance(entry, Joined) and _under(changes, "data.sources"):
        entry.position = 0
    if isinstance(entry, Batched) and any(first_stage(key) in ("generate", "score", "select") for key in changes):
        entry.waiting = []


def _evaluation_sampling_differs(before: Recipe, after: Recipe, changes: Mapping[str, str]) -> bool:
    old, new = before.evaluation_sampling, after.evaluation_sampling
    only_if_random = ["seed", "generate.top_p", "generate.top_k"] if new.temperature else []
    prompts = ["evaluate.sources", "data.system", "data.format", "generate.max_prompt_tokens"]
    return (
        (old.n, old.temperature, old.max_new_tokens) != (new.n, new.temperature, new.max_new_tokens)
        or _under(changes, *prompts, *only_if_random, "generate.stop", "generate.repetition_penalty")
        or condition(before.select) != condition(after.select)
    )


def _evaluation_scoring_differs(before: Recipe, after: Recipe, changes: Mapping[str, str]) -> bool:
    figures = ["evaluate.rewards", "evaluate.pass_at", "evaluate.majority", "evaluate.pass_reward"]
    return _under(changes, *figures, *([] if before.evaluate.rewards and after.evaluate.rewards else ["score.rewards"]))
