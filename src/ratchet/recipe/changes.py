"""Which differences between two recipes would change a run's results."""

import json
from typing import Any

from ratchet.recipe.base import HOW_TO_RUN, LOCATION, OR_BUILT_IN, is_code, sections_in
from ratchet.recipe.sections import Recipe


def changed_settings(before: Recipe, after: Recipe) -> dict[str, str]:
    """A description of each result-shaping difference, by key."""
    old, new = shaping_settings(before), shaping_settings(after)
    return {
        key: f"was {json.dumps(old[key], ensure_ascii=False)}, is now {json.dumps(new[key], ensure_ascii=False)}"
        for key in old
        if key in new and old[key] != new[key]
    }


def differing_keys(before: Recipe, after: Recipe) -> list[str]:
    """Of every kind of setting but the name. A list counts as one setting."""
    old, new = (flattened(each.model_dump(mode="json", exclude={"name"})) for each in (before, after))
    return [key for key in old | new if old.get(key) != new.get(key) or (key in old) != (key in new)]


def flattened(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """By dotted key."""
    found: dict[str, Any] = {}
    for name, value in settings.items():
        found |= flattened(value, f"{prefix}{name}.") if isinstance(value, dict) and value else {prefix + name: value}
    return found


def shaping_settings(recipe: Recipe) -> dict[str, Any]:
    settings = {}
    for key, section, name, declared in recipe.walk():
        value = getattr(section, name)
        if name in ("filter", "environment", "agent"):  # its file is fingerprinted, but only while there is one
            settings[key] = value and "set"
        if OR_BUILT_IN in declared.metadata:  # and so is a class's
            settings[key] = f"the class {value.rpartition(':')[2]}" if is_code(value) else value
        if name == "revision":  # as with a path, a resume compares the rows that are there
            continue
        if HOW_TO_RUN in declared.metadata or LOCATION in declared.metadata:
            continue
        if not sections_in(declared.annotation) or value is None:
            settings[key] = value
        elif isinstance(value, list):
            settings[key] = [item.name for item in value]
        else:
            settings[key] = "set"
    return settings
