"""What tells each run of a list from the others."""

import json
from collections.abc import Mapping
from typing import Any

from ratchet.history.invalidation import under
from ratchet.history.state import State
from ratchet.recipe import Recipe
from ratchet.recipe.changes import flattened
from ratchet.report import origin
from ratchet.store.jobs import JobRecord

Settings = dict[str, str]
_CONTENT = " (content)"


def of_run(state: State) -> Settings:
    """Local files go by name, and two of one name may differ."""
    assert state.opened
    located = state.opened.fingerprints.items()
    contents = {key + _CONTENT: each.digest[:8] for key, each in located if origin.is_local(each.location)}
    found = origin.settings(origin.recipe_of(state)) | contents
    if phase := state.own_phase:  # every job has its own names for the same phases
        found = {key: value.replace(f"run:{phase.job}.", "run:JOB.") for key, value in found.items()}
    return found


def of_job(record: JobRecord) -> Settings:
    phases = {each["name"]: each | {"name": None} for each in record.recipe.get("phases", ())}
    given = flattened(record.recipe | {"name": None, "phases": phases})
    return {key: _text(value) for key, value in given.items() if value is not None}


def distinctions(runs: Mapping[str, Settings]) -> dict[str, dict[str, str | None]]:
    """By name, each run's own values of the settings in which it differs from the runs that are most like it.

    So a sweep's runs show the key that was swept, whatever else the store holds. None means unset.
    """
    items = {name: frozenset(settings.items()) for name, settings in runs.items()}
    defaults, found = set(origin.settings(Recipe()).items()), {}
    for name, own in runs.items():
        apart = [keys for other in items.values() if (keys := {key for key, _ in items[name] ^ other})]
        least = min(map(len, apart), default=0)
        keys = set().union(*(each for each in apart if len(each) == least))
        keys -= {key for key in keys if key.endswith(_CONTENT) and under(keys, key.removesuffix(_CONTENT))}
        chosen = [key for key in own if key in keys] or sorted(keys)
        chosen.sort(key=lambda key: (key, own.get(key)) in defaults)
        found[name] = {key: own.get(key) for key in chosen}
    return found


def _text(value: Any) -> str:
    return origin.shareable(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
