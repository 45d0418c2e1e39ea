"""The ways to make a run's lost file again: from the tables beside it, or from unchanged data. Nothing is sampled."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any, NamedTuple

from ratchet.blend.mix import draw
from ratchet.blend.responses import responses_of
from ratchet.errors import RatchetError
from ratchet.history.fingerprints import (
    class_fingerprints,
    reward_fingerprints,
    rewards_by_key,
    teacher_fingerprint,
    with_frozen_functions,
)
from ratchet.history.measure import samples_held_out
from ratchet.history.state import State
from ratchet.loop import batch
from ratchet.loop.blend import prompt_mix
from ratchet.loop.score import score_samples
from ratchet.loop.select import selected
from ratchet.loop.shards import Draft, read, sums_of
from ratchet.preflight.fit import with_user_code
from ratchet.preflight.inputs import Inputs, locate_models, locate_teacher
from ratchet.preflight.references import fetched
from ratchet.recipe import Recipe
from ratchet.recipe.base import is_code
from ratchet.records import Outcome
from ratchet.runtime.workers import Workers, start_selector, start_workers
from ratchet.score.stage import Failures
from ratchet.select.stage import SelectSamples
from ratchet.store import tables
from ratchet.store.contents import Named
from ratchet.store.entries import File, Fingerprint, Images, Shard, Table
from ratchet.store.objects import Store

Attach = Callable[[Recipe], Recipe]
"""Fills in the blocks that a recipe names."""

_SCORED_AS: dict[Table, Table] = {sampled: scored for sampled, scored in tables.SPLITS.values() if sampled != scored}
_SAMPLED_AS = {scored: sampled for sampled, scored in _SCORED_AS.items()}


class Way(NamedTuple):
    how: str
    sources: Sequence[File]
    """They must be sound first."""
    make: Callable[[], bytes]
    """Raises `RatchetError` if it cannot."""


class Remaker:
    """For the files in one run's own folder, by that run's recipe."""

    def __init__(self, folder: Store, state: State, attach: Attach, stack: ExitStack) -> None:
        """Workers last as long as `stack`."""
        assert state.opened
        self.folder, self.state, self.recipe = folder, state, Recipe.model_validate(state.opened.recipe)
        self.recipe._clock = state.clock
        self._known, self._attach, self._stack = state.opened.fingerprints, attach, stack

    def ways(self, lost: Named) -> Iterator[Way]:
        """The cheapest first. `lost` may be a rerun's reference to a file of this run."""
        if isinstance(lost.entry, Images):
            yield Way("from the data", [], partial(self._image, lost.file.sha256))
        if not (shard := self._own(lost.entry)):
            return
        if (own := getattr(shard, lost.field)).key != lost.file.key:
            yield Way(f"from the repaired '{self.folder.name}'", [own], partial(self.folder.read_checked, own))
        if lost.field == "file" or shard.table == "examples":
            for how, sources, outcome in self._ways_to_rows(shard):
                yield Way(how, [each.file for each in sources], partial(_encoded, shard, lost.field, outcome))

    def _own(self, entry: object) -> Shard | None:
        def identity(shard: Shard) -> tuple[object, ...]:
            return shard.writer_id, shard.iteration, shard.table, shard.first_k, shard.start

        shards = (each for each in self.state.numbered.values() if isinstance(each, Shard))
        return next((each for each in shards if isinstance(entry, Shard) and identity(each) == identity(entry)), None)

    def _ways_to_rows(self, shard: Shard) -> Iterator[tuple[str, Sequence[Shard], Callable[[], Outcome[Any]]]]:
        def beside(table: Table) -> list[Shard]:
            place = shard.first_k, shard.start
            return [each for each in self.state.shards(shard.iteration, table) if (each.first_k, each.start) == place]

        if shard.table in _SCORED_AS and (scores := beside(_SCORED_AS[shard.table])):
            yield "from their scores", scores, lambda: Outcome(read(self, scores))
        is_scored = shard.table == "scores" or samples_held_out(self.recipe)  # else it would take the model
        if shard.table in _SAMPLED_AS and is_scored and (samples := beside(_SAMPLED_AS[shard.table])):
            yield "by scoring their responses", samples, partial(self._scored, shard, samples)
        if shard.table == "examples" and (first := beside("scores")):
            everything = self.state.shards(shard.iteration, "scores")
            sources = everything if self.recipe.score.normalize else [*first, *self.state.later_rounds(first[0])]
            yield (
                "from their scores",
                sources,
                lambda: _as_before(shard, *selected(self, self._select, shard.iteration, first)),
            )
        is_from_data = self.recipe.generate.by == "data"
        if shard.table == "samples" and is_from_data:
            prompts = self.state.shards(shard.iteration, "prompts")
            yield "from the data", prompts, partial(self._taken, shard, prompts)
        # A conversation's sample has only its first turns as prompt, and an episode's has what the model was shown.
        if shard.table == "prompts" and not (is_from_data or self.recipe.generate.plays_episodes):
            answered = [each for each in self.state.shards(shard.iteration, "samples") if not each.first_k]
            yield "from their responses", answered, partial(self._asked, shard, answered)
        if shard.table in ("prompts", "fixed"):
            yield "from the data", [], lambda: _as_before(shard, self._drawn(shard))

    def _asked(self, shard: Shard, answered: Sequence[Shard]) -> Outcome[Any]:
        draws = {each.draw: each for each in read(self, answered)}
        if not draws.keys() >= set(shard.draws):
            raise RatchetError("Some of its prompts have no response.")
        return Outcome([draws[number] for number in shard.draws])

    def _taken(self, shard: Shard, prompts: Sequence[Shard]) -> Outcome[Any]:
        draws = read(self, prompts)[shard.start : shard.stop]
        return _as_before(shard, Draft(shard.draws, Outcome(responses_of(draws, self._inputs.training))))

    def _drawn(self, shard: Shard) -> Draft:
        shards = [each for each in self.state.counting if isinstance(each, Shard) and each.table == shard.table]
        cursor = next((each.cursor for each in reversed(shards[: shards.index(shard)]) if each.cursor), None)
        if shard.table == "fixed":
            return batch.fixed_draft(self._with_classes, self._inputs.fixed, shard.iteration, cursor)
        mix = prompt_mix(self, self._inputs.training, cursor)
        return Draft(shard.draws, Outcome(list(draw(mix, shard.iteration, shard.draws))), cursor=dict(mix.cursor))

    def _scored(self, shard: Shard, samples: Sequence[Shard]) -> Outcome[Any]:
        recipe, workers = self._scorers
        rewards = recipe.score.rewards if shard.table == "scores" else recipe.evaluation_rewards
        scored = score_samples(workers.scorer, read(self, samples), rewards)
        if sums_of(scored).get("unscored", 0) > shard.counts.get("unscored", 0):
            Failures().add(scored).require_at_most(recipe.score.max_unscored)
        if self.state.distils and (shard.table == "scores" or not rewards):
            scored = self._teacher.scorer.with_teacher_logprobs(scored, as_loss=shard.table != "scores")
        return Outcome(scored)

    def _image(self, sha256: str) -> bytes:
        pools = [*(pool for _, pool in self._inputs.pools()), *self._inputs.fixed]
        for image in (image for pool in pools for prompt in pool.prompts for image in prompt.images):
            if image.sha256 == sha256:
                return image.read()
        raise RatchetError("The data no longer holds it.")

    @cached_property
    def _inputs(self) -> Inputs:
        asks_the_loss = self.recipe.select.fixed or self.recipe.generate.by == "data" or self.recipe.teacher
        recipe = self._fetched(self._with_classes if asks_the_loss else self.recipe, weights=False)
        inputs = Inputs(recipe, self.state, weights=False, phase=self.state.phase)
        self._require_unchanged({key: each for key, each in inputs.fingerprints().items() if each.rows is not None})
        return inputs

    @cached_property
    def _select(self) -> SelectSamples:
        recipe = self._with_classes if is_code(self.recipe.select.method) else self.recipe
        return self._stack.enter_context(start_selector(recipe))

    @cached_property
    def _with_classes(self) -> Recipe:
        if not (found := class_fingerprints(self.recipe)):
            return self.recipe
        self._require_unchanged(found)
        return with_user_code(self.recipe)

    @cached_property
    def _scorers(self) -> tuple[Recipe, Workers]:
        recipe = self._attach(self._fetched(with_frozen_functions(self.recipe), weights=True))
        commits = {each.location: each.digest for each in self._known.values()}
        models = locate_models("", rewards_by_key(recipe).values(), commits)
        self._require_unchanged(reward_fingerprints(recipe, models))
        return recipe, self._stack.enter_context(start_workers(recipe, models, ["scorer"]))

    @cached_property
    def _teacher(self) -> Workers:
        recipe = self._fetched(self._attach(self._with_classes), weights=True)
        commits = {each.location: each.digest for each in self._known.values()}
        models = locate_models(recipe.model, [], commits) | locate_teacher(recipe, commits)
        self._require_unchanged(teacher_fingerprint(recipe, models))
        return self._stack.enter_context(start_workers(recipe, models, ["teacher"]))

    def _fetched(self, recipe: Recipe, weights: bool) -> Recipe:
        return self._stack.enter_context(fetched(recipe, self.folder.parent.url, self.state, weights))[0]

    def _require_unchanged(self, found: Mapping[str, Fingerprint]) -> None:
        for key, now in found.items():
            if key in self._known and now.digest != self._known[key].digest:
                raise RatchetError(f"{now.location} has been edited. Restore it, and repair again.")


def _as_before(shard: Shard, draft: Draft) -> Outcome[Any]:
    """Training has rested on these rows, so others must not pass for them."""
    outcome, sums = draft.outcome, sums_of(draft.outcome.kept)
    is_same = (len(outcome.kept), outcome.drop_counts, draft.cursor) == (shard.rows, shard.dropped, shard.cursor)
    if not (is_same and all(sums.get(name, 0) == count for name, count in shard.counts.items())):
        raise RatchetError("It comes out with other rows than the journal counts.")
    return outcome


def _encoded(shard: Shard, field: str, outcome: Callable[[], Outcome[Any]]) -> bytes:
    return tables.encode(shard.table, outcome().kept) if field == "file" else tables.encode_drops(outcome().dropped)
