"""Brings what a recipe's `run:` locations name to this machine, where it is read like any folder or file."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp

from ratchet.errors import InputError
from ratchet.history.references import kept_rows, reference_in, resolve
from ratchet.history.state import State
from ratchet.recipe import Recipe
from ratchet.recipe.references import Naming, namings
from ratchet.recipe.rewards import ModelReward
from ratchet.store.entries import Reference
from ratchet.store.location import open_store
from ratchet.store.objects import Store
from ratchet.train.losses import needs_of
from ratchet.urls import Fetched, is_stand_in
from ratchet.workers.lifetime import scratch_folder


@contextmanager
def fetched(
    recipe: Recipe,
    store: str | None,
    past: State | None = None,
    weights: bool = True,
    stand_ins: Mapping[str, str] | None = None,
) -> Iterator[tuple[Recipe, list[Reference]]]:
    """A copy of the recipe that can be read while the block lasts, and what its references stand for.

    Those that `past` has resolved stay as they are. `stand_ins` are, by run, models to check with in place of those
    that the run has yet to train.
    """
    if not any(namings(recipe)):
        yield recipe, []
        return
    recipe, root = recipe.model_copy(deep=True), open_store(store)
    found: dict[tuple[str, str], tuple[Reference, Fetched]] = {}

    def fetch(naming: Naming) -> Fetched:
        known = reference_in(past or State(), naming.location, naming.use)
        if not known and stand_ins and (other := stand_ins.get(naming.run)):
            start = next(namings(Recipe(model=other)), None)
            return Fetched.to(naming.location, same_as=fetch(start) if start else other)
        if (key := (naming.location, naming.use)) not in found:
            reference = known or _resolved(naming, recipe, root)
            found[key] = reference, _fetch(reference, root, Path(mkdtemp(dir=scratch)), weights)
        return found[key][1]

    with scratch_folder() as scratch:
        for naming in list(namings(recipe)):
            naming.replace(location := fetch(naming))
            if naming.use == "model" and not is_stand_in(location):
                reference, _ = found[naming.location, "model"]
                if not reference_in(past or State(), naming.location):
                    require_right_kind(naming, recipe, reference.is_reward_model)
                if naming.key == "model" and recipe.generate.vllm.url and reference.root:
                    location.origin = reference.root.location, reference.root.digest
        yield recipe, [reference for reference, _ in found.values()]


def require_right_kind(naming: Naming, recipe: Recipe, is_reward_model: bool) -> None:
    """A run that trains a reward model may start from either kind."""
    if isinstance(naming.section, ModelReward):
        if not is_reward_model:
            raise InputError(
                f"{naming.key} is {naming.location}, which writes text and has no trained reward head. Name a "
                "checkpoint of a run with train.loss: reward, or use this one under kind: judge. If it is such a run, "
                "no checkpoint beat its start on the held-out pairs: train it further, or add @ITERATION."
            )
    elif is_reward_model and (naming.key != "model" or not needs_of(recipe.train).trains_reward_model):
        raise InputError(
            f"{naming.key} is {naming.location}, a reward model, which cannot write text. Name it among the rewards "
            f'instead: {{kind: model, model: "{naming.location}"}}.'
        )


def _resolved(naming: Naming, recipe: Recipe, store: Store) -> Reference:
    if naming.run == recipe.name:
        raise InputError(f"{naming.key} is {naming.location}, which is this very run: a circle. Give another --name.")
    try:
        return resolve(naming, store)
    except InputError as error:
        raise InputError(f"{naming.key} is {naming.location}. {error}") from None


def _fetch(reference: Reference, store: Store, folder: Path, weights: bool) -> Fetched:
    if reference.use == "examples":
        with (file := folder / "examples.jsonl").open("w", encoding="utf-8") as output:
            output.writelines(json.dumps(row) + "\n" for row in kept_rows(reference, store))
        return Fetched.to(reference.location, local=str(file))
    assert reference.root
    if not reference.files:
        return Fetched.to(reference.location, same_as=reference.root.location, digest=reference.root.digest)
    files = [file for file in reference.files if weights or not file.key.endswith(".safetensors")]
    (store / reference.run).download_folder(files, folder)
    return Fetched.to(reference.location, local=str(folder), digest=reference.weights)
