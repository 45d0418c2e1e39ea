"""Everything that a recipe points to, read and fingerprinted."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain

from ratchet.blend.hold_out import hold_out
from ratchet.blend.pool import Pool, ReadResponses, identities, read_pools
from ratchet.errors import InputError
from ratchet.files.columns import to_prompt
from ratchet.files.examples import fixed_examples
from ratchet.files.hub import commit_of
from ratchet.files.read import quietly, read_rows
from ratchet.files.reference_responses import reference_column
from ratchet.history.fingerprints import (
    class_fingerprints,
    episode_fingerprints,
    function_fingerprints,
    reward_fingerprints,
    rewards_by_key,
    teacher_fingerprint,
)
from ratchet.history.measure import measure_of
from ratchet.history.state import State
from ratchet.models.locate import ModelFolder, locate_model
from ratchet.preflight.preview import first_responses
from ratchet.preflight.readings import sources_at
from ratchet.recipe import Recipe
from ratchet.recipe.data import Data
from ratchet.recipe.evaluate import HELD_OUT, Evaluate
from ratchet.recipe.rewards import AnyReward
from ratchet.recipe.sources import Source
from ratchet.roles.teaching import teacher_of
from ratchet.store.entries import Fingerprint, Phase, Split
from ratchet.train.losses import needs_of


class Inputs:
    def __init__(self, recipe: Recipe, past: State, weights: bool = True, phase: Phase | None = None) -> None:
        """A hub model stays at the commit that `past` knows, so that an upload there does not disturb a run."""
        self._recipe = recipe
        system, listed = recipe.data.system, partial(sources_at, recipe=recipe, past=past)
        data = _data(recipe, past)
        self.measure = measure_of(recipe)
        own = _responses(recipe) if recipe.generate.by == "data" else None
        self.held_out = read_held_out(recipe, past, data)
        self.reserved = identities(chain.from_iterable(self.held_out.values()))
        untrained = self.reserved | (phase.identities if phase else set())
        self.training = read_pools(data, untrained, past.parts, own)
        recipe._has_tools = bool(own) and any(
            pool.recognised["tools"] or any(each.has_tools for each in first_responses(pool)) for pool in self.training
        )
        self.fixed = [Pool(source, system, untrained, _responses(recipe)) for source in listed("select.fixed")]
        known = past.opened.fingerprints if past.opened else {}
        commits = {fingerprint.location: fingerprint.digest for fingerprint in known.values()}
        self.models = locate_models(recipe.model, rewards_by_key(recipe).values(), commits, weights)
        self.models |= locate_teacher(recipe, commits, weights)

    @property
    def rows(self) -> int:
        """That can be drawn for training."""
        return sum(len(pool.prompts) for pool in self.training)

    def pools(self) -> Iterator[tuple[str, Pool]]:
        """Each pool of prompts to answer, with its key in the recipe."""
        gate = "evaluate.sources" if self._recipe.evaluate.sources else HELD_OUT
        lists = {"data.sources": self.training, gate: self.held_out["eval"]}
        for key, pools in (lists | {"evaluate.test": self.held_out["test"]}).items():
            yield from ((f"{key}.{index}", pool) for index, pool in enumerate(pools))

    def fingerprints(self) -> dict[str, Fingerprint]:
        found = {"model": Fingerprint(location=self._recipe.model, digest=self.models[self._recipe.model].digest())}
        for key, pool in [*self.pools(), *((f"select.fixed.{index}", pool) for index, pool in enumerate(self.fixed))]:
            found[key] = Fingerprint(
                location=pool.source.path,
                digest=pool.digest,
                rows=len(pool.prompts),
                dropped=pool.dropped,
                read_as=pool.read_as if pool.source.columns.recognises else None,
                rules=pool.source.columns.rules,
                commit=commit_of(pool.source),
            )
            if pool.source.filter and not key.startswith(HELD_OUT):
                found |= function_fingerprints(f"{key}.filter", pool.source.filter)
        found |= episode_fingerprints(self._recipe)
        found |= teacher_fingerprint(self._recipe, self.models)
        return found | reward_fingerprints(self._recipe, self.models) | class_fingerprints(self._recipe)


def read_held_out(recipe: Recipe, past: State, data: Data | None = None) -> dict[Split, list[Pool]]:
    """`data` is what `_data` gives, if the caller has it."""
    data = data or _data(recipe, past)
    own = _responses(recipe) if recipe.generate.by == "data" else None
    held = None if measure_of(recipe) == "reward" else own

    def pools(key: str) -> list[Pool]:
        sources = sources_at(key, recipe, past)
        return [Pool(_like(data, source) if held else source, data.system, (), held) for source in sources]

    test, gate = pools("evaluate.test"), pools("evaluate.sources")
    return {"eval": gate or _hold_out(data, recipe.evaluate, test, own), "test": test}


def holds_no_responses(source: Source, recipe: Recipe) -> bool:
    """By its first row. A source that cannot be read at all is left for `Inputs` to explain."""
    try:
        with quietly():
            line = next(read_rows(source))
            prompt = to_prompt(line, source, 0)
    except InputError:
        return False
    try:
        _responses(recipe)(prompt, _like(_with_references(recipe.data, recipe), source), line.place)
    except InputError:
        return True
    return False


def locate_models(
    policy: str, rewards: Iterable[AnyReward], commits: Mapping[str, str], weights: bool = True
) -> dict[str, ModelFolder]:
    names = [policy, *(reward.local_model for reward in rewards)]
    return {name: locate_model(name, commits.get(name), weights) for name in names if name}


def locate_teacher(recipe: Recipe, commits: Mapping[str, str], weights: bool = True) -> dict[str, ModelFolder]:
    teacher = teacher_of(recipe)
    return locate_models(teacher.model, [], commits, weights) if teacher and not teacher.is_remote else {}


def _data(recipe: Recipe, past: State) -> Data:
    """With its sources as `past` reads them."""
    return _with_references(
        recipe.data.model_copy(update={"sources": sources_at("data.sources", recipe, past)}), recipe
    )


def _with_references(data: Data, recipe: Recipe) -> Data:
    if recipe.generate.by != "data" or needs_of(recipe.train).trains_on == "pairs":
        return data
    return data.model_copy(update={"sources": [_with_reference(source) for source in data.sources]})


def _like(data: Data, held_out: Source) -> Source:
    """The loss on bare references would say little of a model that learns to write other responses."""
    return _with_reference(held_out) if any(each._trained_reference for each in data.sources) else held_out


def _with_reference(source: Source) -> Source:
    source = source.model_copy()
    source._trained_reference = reference_column(source)
    return source


def _responses(recipe: Recipe) -> ReadResponses:
    trains_on = needs_of(recipe.train).trains_on
    return lambda prompt, source, place: fixed_examples(prompt, source, trains_on, place, recipe.turns)


def _hold_out(data: Data, evaluate: Evaluate, test: list[Pool], responses: ReadResponses | None) -> list[Pool]:
    steady = data.model_copy(update={"sources": [source for source in data.sources if not source.growing]})
    pools = [
        hold_out(pool, evaluate.hold_out, evaluate.hold_out_at_most)
        for pool in read_pools(steady, identities(test), read_responses=responses)
    ]
    if not any(pool.prompts for pool in pools):
        raise InputError(
            "The recipe needs evaluate.sources, because no training source has enough prompts to hold any out."
        )
    return [pool for pool in pools if pool.prompts]
