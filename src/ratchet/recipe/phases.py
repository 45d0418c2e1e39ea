"""How a phase's keys go over those of its recipe."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, get_args

from ratchet.errors import InputError
from ratchet.recipe.base import Section, sections_in
from ratchet.recipe.sections import Recipe

Settings = dict[str, Any]


def require_phases(phases: object) -> list[Settings]:
    example = "{name: warm, iterations: 1}"
    if not (isinstance(phases, list) and all(isinstance(each, dict) for each in phases)):
        raise InputError(f"phases should be a list, each with a name and the keys that it changes: [{example}].")
    names = [each.get("name") for each in phases]
    for index, (name, phase) in enumerate(zip(names, phases, strict=True)):
        if not (isinstance(name, str) and re.fullmatch(r"[^\W\d][\w-]*", name)):
            raise InputError(
                f"phases.{index} needs a name that begins with a letter, and holds only letters, digits, '_' and '-', "
                f"as in {example}."
            )
        if names.count(name) > 1:
            raise InputError(f"Two phases have the name '{name}'. Each is a run, and needs its own.")
        if "phases" in phase:
            raise InputError(f"The phase '{name}' cannot have phases of its own.")
    return phases


@contextmanager
def in_phase(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In the phase '{name}': {error}") from None


def inherited(recipe: Recipe) -> Settings:
    """The keys that the recipe gives. A section that was changed from Python may not count as set."""
    given = recipe.model_dump(mode="json", exclude_unset=True)
    changed = recipe.model_dump(mode="json", exclude_defaults=True)
    return merged(changed, {key: value for key, value in given.items() if key != "phases"} | {"phases": None})


def job_settings(recipe: Recipe) -> Settings:
    """For a job's record. A phase takes only the keys that the recipe gives, so no defaults are spelt out."""
    return inherited(recipe) | {"phases": recipe.phases}


def merged(base: Settings, phase: Settings, section: type[Section] | None = Recipe) -> Settings:
    """Mappings merge, and lists replace. `null` brings the default back, unless the setting takes it as a value."""
    result = dict(base)
    for key, value in phase.items():
        annotation = section.model_fields[key].annotation if section and key in section.model_fields else None
        if value is None and annotation and type(None) in get_args(annotation):
            result[key] = None
        elif value is None and (annotation or not section):
            result.pop(key, None)
        elif isinstance(value, dict):
            below = base.get(key) if isinstance(base.get(key), dict) else None
            result[key] = merged(below or {}, value, next(iter(sections_in(annotation)), None))
        else:
            result[key] = value
    return result


def restated(phase: Settings, valid: Settings) -> Settings:
    """The phase's own keys, with their values as they were validated: typed, and with absolute paths."""
    result: Settings = {}
    for key, value in phase.items():
        if isinstance(value, dict) and isinstance(valid.get(key), dict):
            result[str(key)] = restated(value, valid[key])
        else:
            result[str(key)] = None if value is None else valid.get(key)
    return result
