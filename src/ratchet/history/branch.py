"""What a rerun takes over from its parent, and which changes it may make from where."""

import logging
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeGuard

from ratchet.errors import InputError, suggest
from ratchet.files.columns import identity
from ratchet.history.fingerprints import graded_differently
from ratchet.history.invalidation import (
    STAGES,
    changes_the_kind_of_run,
    evaluation_sampling_differs,
    evaluation_scoring_differs,
    first_stage,
    shapes_an_adapter,
    under,
)
from ratchet.history.state import State
from ratchet.recipe import Recipe
from ratchet.recipe.evaluate import HELD_OUT
from ratchet.select.conditional import target_template
from ratchet.store.contents import named_files
from ratchet.store.entries import (
    Batched,
    Evaluated,
    Fingerprint,
    Images,
    Joined,
    Measured,
    Opened,
    Parent,
    Shard,
    Skipped,
    Stage,
    Trained,
    Updated,
    Work,
)
from ratchet.store.objects import Store
from ratchet.store.tables import TABLE_SPECS, decode, image_reader

log = logging.getLogger(__name__)

_TRAINING_DATA = ("data.sources", "select.fixed")
_CONDITION = ("select.method", "select.reward_template", "select.target_reward")


def parse_branch(run: str, start: str) -> Parent:
    match = re.fullmatch(r"([1-9][0-9]{0,8})(?::(.+))?", start.strip())
    if not match:
        raise InputError(f"A rerun starts from an iteration and a stage, such as 2:select, not from '{start}'.")
    stage = (match[2] or "blend").lower()
    if stage not in STAGES:
        raise InputError(f"'{match[2]}' is not a stage. {suggest(stage, STAGES)}")
    return Parent(run=run, iteration=int(match[1]), stage=stage)


@dataclass
class Branch:
    """A point in a parent's history, which is checked as it is made."""

    parent: Parent
    state: State
    """The parent's, as is the folder."""
    folder: Store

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
        self._before = [entry for entry in self.state.counting if self._is_before(entry)]
        self.then = State().apply(self._before)
        self.then.awaited.clear()  # a rerun takes no resume state
        """The parent at the branch."""
        if self.then.unsaved and iteration not in self.then.trained:
            raise InputError(
                f"Iteration {iteration} of '{run}' builds on updates that have no checkpoint. Start from iteration "
                f"{self.then.unsaved[0]}, or from the one after a checkpoint."
            )

    def past(self, after: Recipe) -> State:
        """The parent as it was at the branch, as far as it bears on reading the rerun's inputs."""
        moved = self._moved_sources(after).values()
        joined = {name: entries for name, entries in self.then.joined.items() if name not in moved}
        return replace(self.then, opened=self._opened, joined=joined)

    def begin(self, opening: Opened, changes: dict[str, str], held_out: Container[bytes]) -> None:
        """Make this the first entry of the rerun. `changes` are its differences from the parent's recipe."""
        before, after = Recipe.model_validate(self._opened.recipe), Recipe.model_validate(opening.recipe)
        moved = self._moved_sources(after)
        changes = dict.fromkeys(moved, "is another folder") | changes
        if _taken_from_training(self._opened) != _taken_from_training(opening):
            changes.setdefault("evaluate.sources", "other prompts are held out")
        self._refuse_earlier_changes(before, after, changes)
        if under(changes, "evaluate.sources", "evaluate.test"):
            self._refuse_to_measure_on_training_data(held_out)
        resamples = evaluation_sampling_differs(before, after, changes)
        rescores = resamples or evaluation_scoring_differs(before, after, changes)
        regrades = graded_differently(self._opened, opening)
        compared = sorted({0, self.then.best}) if self.then.evaluated else []
        remeasure = [each for each in compared if rescores or regrades or each in self.state.outdated]
        outdated = {"eval_scores", *(["eval_samples"] if resamples else [])}
        # A parent that is part of the way through measuring again has set its old scores aside.
        redone = {0, self.then.best} if rescores or regrades else set(remeasure) - set(self.state.stale)
        kept = [
            entry.model_copy(deep=True)
            for entry in self._before
            if not (isinstance(entry, Shard) and entry.table in outdated and entry.iteration in redone)
            and not (isinstance(entry, Joined) and entry.source in moved.values())
        ]
        numbers = {1: 1} | {entry.number: -place for place, entry in enumerate(kept, 1)}
        for entry in kept:
            entry.number, entry.inputs = numbers[entry.number], [numbers[n] for n in entry.inputs if n in numbers]
            self._refer_to_parent(entry)
            _forget_what_changed(entry, changes)
        if self.then.head or self.parent.iteration in self.then.trained:
            log.info("The rerun goes on from a checkpoint of '%s', with a fresh optimizer.", self.parent.run)
        batches = [entry for entry in kept if isinstance(entry, Batched)]
        if (
            batches
            and batches[-1].waiting
            and any(first_stage(key) in ("generate", "score", "select") for key in changes)
        ):
            batches[-1].dropped["recipe_changed"] = sum(group.rows for group in batches[-1].waiting)
            batches[-1].waiting = []
        opening.parent, opening.inherited, opening.remeasure = self.parent, kept, remeasure
        opening.earlier_data = [*self.state.earlier_data, *self._replaced_data(opening, moved)]

    @property
    def _opened(self) -> Opened:
        assert self.state.opened
        return self.state.opened

    def _moved_sources(self, after: Recipe) -> dict[str, str]:
        """By key, the names of the growing sources that the rerun does not read from the same place."""
        kept = {(source.name, source.path) for source in after.data.sources if source.growing}
        sources = enumerate(Recipe.model_validate(self._opened.recipe).data.sources)
        return {
            f"data.sources.{i}": each.name for i, each in sources if each.growing and (each.name, each.path) not in kept
        }

    def _replaced_data(self, opening: Opened, moved: Mapping[str, str]) -> list[Fingerprint]:
        now = {each.digest for each in opening.fingerprints.values()}
        sources = {key: each for key, each in self._opened.fingerprints.items() if each.rows is not None}
        trained_on = {key: each for key, each in sources.items() if under([key], *_TRAINING_DATA)}
        return [
            each for key, each in trained_on.items() if self.then.started and (key in moved or each.digest not in now)
        ]

    def _refuse_to_measure_on_training_data(self, held_out: Container[bytes]) -> None:
        images = partial(image_reader, self.folder, self.state.images)
        for shard in (each for each in self._before if isinstance(each, Shard) and each.table in ("prompts", "fixed")):
            for prompt in decode(self.folder.read_checked(shard.file), images):
                if identity(prompt, loosely=True) in held_out:
                    raise InputError(
                        f"The new held-out prompts include {prompt.prompt_id}, which '{self.parent.run}' has drawn for "
                        "training. Name others in evaluate.sources or evaluate.test, or start from 1:blend."
                    )

    def _is_before(self, entry: object) -> TypeGuard[Work]:
        return (place := place_of(entry)) is not None and place < _place(self.parent)

    def _refuse_earlier_changes(self, before: Recipe, after: Recipe, changes: Mapping[str, str]) -> None:
        iteration, then = self.parent.iteration, self.then
        if after.iterations < iteration and after.generate.by != "data":
            raise InputError(f"The recipe ends before iteration {iteration}. Add --set iterations={iteration}.")
        starts: dict[str, tuple[int, Stage]] = {}
        for key, change in changes.items():
            if (stage := first_stage(key)) is None:
                raise InputError(f"A rerun keeps its parent's starting model, but {key} {change}. Start a new run.")
            starts[key] = iteration, stage
            if under([key], "teacher") and after.generate.by != "teacher":
                starts[key] = iteration, "score"
            if shapes_an_adapter(key, after) and then.trained:
                starts[key] = 1, "train"  # an adapter of one shape cannot go on from a checkpoint of another
            if (
                under([key], "select.method")
                and after.select.accumulate
                and any(each < iteration for each in then.updates)
            ):
                starts[key] = 1, "select"  # the earlier examples would not fit the loss
            elif key == "select.accumulate" and after.select.accumulate and self.state.first_own > 1:
                starts[key] = 1, "train"  # an ancestor's examples may be another method's
            elif (
                under([key], *_CONDITION)
                and then.head
                and target_template(before.select) != target_template(after.select)
            ):
                starts[key] = iteration, "generate"
            if changes_the_kind_of_run(key, before, after):
                starts[key] = 1, "blend"
        places = {key: (number, STAGES.index(stage)) for key, (number, stage) in starts.items()}
        early = [key for key in places if places[key] < _place(self.parent)]
        if early:
            listed = "".join(f"\n  {key}: {changes[key]}" for key in early)
            number, stage = starts[min(early, key=places.__getitem__)]
            raise InputError(
                f"These changes affect work before {iteration}:{self.parent.stage}:{listed}\n"
                f"Undo them, or start from {number}:{stage}."
            )

    def _refer_to_parent(self, entry: Work) -> None:
        entry.spans = []  # the time was the parent's
        if isinstance(entry, Trained):
            entry.resume_state, entry.state_follows = [], None  # the parent deletes its own when it moves on
        for named in named_files([entry]):
            named.file.run = named.file.run or self.parent.run


def place_of(entry: object) -> tuple[int, int] | None:
    """The iteration, and the index of the stage, of work that a rerun can inherit."""
    match entry:
        case Shard() if not entry.table.startswith("test_"):
            stage = TABLE_SPECS[entry.table].stage
        case Images() | Joined():
            stage = "blend"
        case Batched() | Measured() | Updated() | Trained() | Skipped():
            stage = "train"
        case Evaluated(split="eval"):
            stage = "evaluate"
        case _:
            return None
    return entry.iteration, STAGES.index(stage)


def _taken_from_training(opened: Opened) -> list[str]:
    return [each.digest for key, each in opened.fingerprints.items() if key.startswith(HELD_OUT)]


def _place(parent: Parent) -> tuple[int, int]:
    return parent.iteration, STAGES.index(parent.stage)


def _forget_what_changed(entry: Work, changes: Mapping[str, str]) -> None:
    """Other sources are read from their start."""
    other_prompts = under(changes, "data.sources", "data.deduplicate")
    if isinstance(entry, Shard) and (under(changes, "select.fixed") if entry.table == "fixed" else other_prompts):
        entry.cursor = None
    if isinstance(entry, Joined) and other_prompts:
        entry.position = 0
