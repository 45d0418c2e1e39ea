"""From a recipe with phases to an ordinary recipe for each."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from ratchet.errors import InputError
from ratchet.history.invalidation import under
from ratchet.history.measure import measure_of, samples_held_out
from ratchet.preflight.inputs import holds_no_responses
from ratchet.preflight.references import require_right_kind
from ratchet.preflight.unused import unused_keys
from ratchet.recipe import Recipe
from ratchet.recipe.base import is_code
from ratchet.recipe.load import load_settings, stored_recipe
from ratchet.recipe.phases import Settings, in_phase, inherited, merged
from ratchet.recipe.references import namings
from ratchet.select.stage import traits_of
from ratchet.store.jobs import JobRecord
from ratchet.train.losses import needs_of
from ratchet.urls import RUN


@dataclass
class ResolvedPhase:
    name: str
    recipe: Recipe
    """Its `name` is that of the phase's run."""
    dropped: dict[str, str]
    """The inherited keys that it cannot use, each with the reason."""
    trains_policy: bool

    @property
    def run(self) -> str:
        return self.recipe.name or ""


def resolve_phases(
    recipe: Recipe, job: str, declared: Callable[[Recipe], Recipe], origin: JobRecord | None = None
) -> list[ResolvedPhase]:
    """`declared` asks a user's classes what they read. `origin` says which phases a rerun has from its parent."""
    origin = origin or JobRecord(recipe={}, phases=[])
    runs = {name: origin.runs.get(name, f"{job}.{name}") for name in (each["name"] for each in recipe.phases)}
    # A recipe can only name its phases by its own name, whatever --name the job is given.
    aliases = {f"{each}.{name}": run for name, run in runs.items() for each in (recipe.name, job, *origin.aliases)}
    phases: list[ResolvedPhase] = []
    for own in recipe.phases:
        base = inherited(recipe)
        if last := next((each for each in reversed(phases) if each.trains_policy), None):
            base["model"] = f"{RUN}{last.run}"
        with in_phase(own["name"]):
            phase = _without_unused(base, own, runs[own["name"]], declared)
            for naming in namings(phase.recipe):
                naming.replace(naming.moved_to(aliases.get(naming.run, naming.run)))
            _require_order(declared(phase.recipe), phases, {job, *runs.values()})
        phases.append(phase)
    return phases


def _without_unused(base: Settings, own: Settings, run: str, declared: Callable[[Recipe], Recipe]) -> ResolvedPhase:
    """In rounds, since a key may have been in use only because of another."""
    keys, dropped = own | {"name": run}, dict[str, str]()

    def drop(unused: Mapping[str, str]) -> bool:
        count = len(dropped)
        for key, why in unused.items():
            before = deepcopy(merged(base, keys))
            _remove(base, key.split("."))
            dropped.update({key: why} if merged(base, keys) != before else {})
        return len(dropped) > count

    if merged(base, keys).get("generate", {}).get("by") == "data":
        had_rewards = drop(dict.fromkeys(["score.rewards", "evaluate.rewards"], "under generate.by: data"))
        if had_rewards and not load_settings(deepcopy(merged(base, keys)), ()).evaluation_rewards:
            drop({"evaluate.guards": "without rewards"})
    while True:
        recipe = declared(load_settings(deepcopy(merged(base, keys)), ()))
        if not (drop(_unfit_methods(recipe, own) or dict(_unfit_to_measure(recipe))) or drop(unused_keys(recipe))):
            trains_policy = not needs_of(recipe.train).trains_reward_model
            return ResolvedPhase(own["name"], stored_recipe(merged(base, keys), ()), dropped, trains_policy)


def _unfit_methods(recipe: Recipe, own: Settings) -> dict[str, str]:
    """Those that the default can stand in for, as in a warm start before a recipe's policy-gradient training."""
    by, loss, needs = recipe.generate.by, recipe.train.loss, needs_of(recipe.train)
    if by != "model" and needs.trains_on == "advantages" and not is_code(loss):
        return {"train.loss": f"under generate.by: {by}"}
    takes_the_default = needs.trains_on == "responses" or needs.needs_teacher
    is_meant = by == "teacher" or (by == "model" and "loss" in (own.get("train") or {}))  # and not a forgotten loss
    if is_meant and takes_the_default and traits_of(recipe.select).gives != needs.trains_on:
        return {"select.method": f"with the loss {loss}"}
    return {}


def _unfit_to_measure(recipe: Recipe) -> Iterator[tuple[str, str]]:
    """Held-out prompts without responses give no loss. The phase then holds out rows of its own data."""
    measure = measure_of(recipe)
    for name in () if samples_held_out(recipe) else ("sources", "test"):
        sources = (each for each in getattr(recipe.evaluate, name) if not each.path.startswith(RUN))
        if any(holds_no_responses(source, recipe) for source in sources):
            yield f"evaluate.{name}", f"since those rows hold no responses to measure the {measure} on"


def _remove(settings: Any, steps: list[str]) -> None:
    with suppress(LookupError, TypeError):
        for step in steps[:-1]:
            settings = settings[int(step) if isinstance(settings, list) else step]
        del settings[steps[-1]]


def _require_order(recipe: Recipe, earlier: list[ResolvedPhase], of_the_job: set[str]) -> None:
    before = {each.run: each for each in earlier}
    for naming in namings(recipe):
        if naming.run in before and naming.use == "model":
            require_right_kind(naming, recipe, not before[naming.run].trains_policy and naming.iteration != 0)
        elif naming.run in of_the_job - before.keys():
            raise InputError(
                f"{naming.key} is {naming.location}, which cannot be there before this phase ends: a circle. "
                "A phase can name only those before it."
            )


def unused_by_all(recipe: Recipe, phases: list[ResolvedPhase]) -> Iterator[str]:
    """A sentence for each of the recipe's own settings that every phase replaces or drops."""
    given = recipe.model_dump(mode="json", exclude_defaults=True, exclude={"name", "phases"})
    for key in _leaves(given):
        if all(
            under([key], *_leaves(own), *phase.dropped) or (key == "model" and index)
            for index, (own, phase) in enumerate(zip(recipe.phases, phases, strict=True))
        ):
            yield f"{key} is ignored, because every phase sets it anew or cannot use it."


def _leaves(settings: Settings, prefix: str = "") -> Iterator[str]:
    for name, value in settings.items():
        yield from _leaves(value, f"{prefix}{name}.") if isinstance(value, dict) else [prefix + name]
