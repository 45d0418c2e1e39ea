"""What a run was made from: its recipe, data and parent. For pages that will be shared, without local paths."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any

import yaml

from ratchet.history.state import State
from ratchet.progress import tally
from ratchet.recipe import Recipe
from ratchet.recipe.base import HOW_TO_RUN, LOCATION, Section, sections_in
from ratchet.recipe.evaluate import HELD_OUT

USES = {
    "train": "Training prompts",
    "fixed": "Fixed examples",
    "eval": "Held-out, for the gate",
    "test": "Test",
    "earlier": "Training, before the branch",
}
WHY_LEFT_OUT = {
    "in_evaluation": "held out for evaluation",
    "filtered": "filtered out",
    "duplicate": "left out as a repeat",
    "no_user_turn": "left out for having no user turn",
}
_KEYS = {"data.sources": "train", "select.fixed": "fixed", "evaluate.sources": "eval", "evaluate.test": "test"}
_FOLDERS = re.compile(
    r"""(?<=['"])(/[^/'"\n]+)+/(?=[^/'"\n]+['"])"""
    r"""|(?<![\w:/.<])(file://|~)?(/[^/'"\s]+)+/(?=\.?\w)"""
)


def recipe_of(state: State) -> Recipe:
    assert state.opened
    return Recipe.model_validate(state.opened.recipe)


def branch(state: State) -> dict[str, Any] | None:
    assert state.opened
    return state.opened.parent.model_dump() if state.opened.parent else None


def sources(state: State) -> list[dict[str, Any]]:
    assert state.opened
    found = []
    for key, use in _KEYS.items():
        section, name = key.split(".")
        for index, source in enumerate(state.opened.recipe[section].get(name, ())):
            known = state.opened.fingerprints[f"{key}.{index}"]
            if parts := source.get("growing") and state.parts(source["name"]):
                digest = hashlib.sha256("".join(part.digest for part in parts).encode()).hexdigest()
                known = known.model_copy(update={"digest": digest, "rows": sum(part.rows for part in parts)})
            found.append({"name": source["name"], "use": use, **known.model_dump()})
    names = {each["location"]: each["name"] for each in found if each["use"] == "train"}
    taken = [each for key, each in state.opened.fingerprints.items() if key.startswith(HELD_OUT)]
    found += [{"name": names[each.location], "use": "eval", **each.model_dump()} for each in taken]
    return found + [{"name": "-", "use": "earlier", **each.model_dump()} for each in state.earlier_data]


def is_local(location: str) -> bool:
    return location.startswith(("/", "file://"))


def left_out(dropped: Mapping[str, int]) -> str:
    return tally({WHY_LEFT_OUT.get(reason, reason): count for reason, count in dropped.items()})


def shareable(location: str) -> str:
    """A local file by its name alone. URLs and hub names mean the same to every reader."""
    return PurePosixPath(location).name if is_local(location) else location


def without_folders(message: str, locations: Iterable[str]) -> str:
    """Local files by name alone. A folder with a space in its name must be in quotes, or hold one of `locations`."""
    known = {str(folder) for each in locations if is_local(each) for folder in PurePosixPath(each).parents}
    for folder in sorted((each for each in known if " " in each), key=len, reverse=True):
        message = message.replace(f"{folder}/", "/folder/")
    return _FOLDERS.sub("", message)


def recipe_text(recipe: Recipe) -> str:
    """The settings that shape results and are not the defaults, as a recipe."""
    length = {} if recipe.generate.by == "data" else {"iterations": recipe.iterations}
    settings = {"model": shareable(recipe.model)} | length | _chosen(recipe)
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, width=100)


def settings(recipe: Recipe) -> dict[str, str]:
    """Every setting that shapes results, by its dotted key."""
    found = {"iterations": str(recipe.iterations)}
    for key, section, name, declared in recipe.walk():
        value = getattr(section, name)
        if HOW_TO_RUN not in declared.metadata and not sections_in(declared.annotation) and value is not None:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            found[key] = shareable(text) if LOCATION in declared.metadata else text
    return found


def _chosen(section: Section) -> dict[str, Any]:
    """How to run is left out: it names hosts and folders, and means nothing on another machine."""
    chosen: dict[str, Any] = {}
    for name, declared in type(section).model_fields.items():
        value = getattr(section, name)
        if HOW_TO_RUN in declared.metadata or value == declared.default:
            continue
        if isinstance(value, Section):
            if (inner := _chosen(value)) or declared.default is None:
                chosen[name] = inner
        elif isinstance(value, list):
            chosen[name] = [_chosen(each) if isinstance(each, Section) else each for each in value]
        else:
            chosen[name] = shareable(value) if LOCATION in declared.metadata else value
    return chosen
