"""Whether the figures of several runs were measured in the same way."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ratchet.evaluate.conditions import sampling_conditions
from ratchet.history.invalidation import EPISODE_CODE, under
from ratchet.recipe.base import HOW_TO_RUN, LOCATION
from ratchet.report.overview import MeasuredRun
from ratchet.report.prompts import digest
from ratchet.report.text import counted
from ratchet.report.words import SPLIT_NAMES
from ratchet.store.entries import Split

Differences = dict[str, list[str | None]]
"""By key, each run's value."""


def conditions(run: MeasuredRun, split: Split) -> dict[str, str]:
    """All that a figure depends on, but for the model and the seed."""
    prompts, name = run.prompts[split].values(), SPLIT_NAMES[split]
    found = {
        f"{name} prompts": f"{counted(len(prompts), 'prompt')} ({digest(sorted(each.prompt for each in prompts))})"
    }
    if run.state.measure != "reward" and run.state.opened and run.state.distils:
        found["teacher"] = run.state.opened.fingerprints["teacher"].digest[:12]
        return found | _as_text(sampling_conditions(run.recipe))
    if run.state.measure != "reward":  # of the rows' own responses, as the template renders them
        shown = {key: each for key, each in sampling_conditions(run.recipe).items() if key.startswith("data.")}
        found |= {"measure": run.state.measure, f"{name} rows": digest(sorted(each.row for each in prompts))}
        return found | _as_text(shown | {"train.turns": run.recipe.turns})
    assert run.state.opened
    if code := [each.digest for key, each in run.state.opened.fingerprints.items() if under([key], *EPISODE_CODE)]:
        found["the episodes' code"] = digest(sorted(code))
    if code or any(reward.kind == "python" for reward in run.recipe.evaluation_rewards):  # it may read any column
        found[f"{name} rows"] = digest(sorted(each.row for each in prompts))
    rewards = grading(run, "evaluate" if run.recipe.evaluate.rewards else "score")
    return found | _as_text(sampling_conditions(run.recipe)) | rewards


def grading(run: MeasuredRun, section: str) -> dict[str, str]:
    """A reward counts by what it does, whatever its name and wherever its file is."""
    assert run.state.opened
    fingerprints = run.state.opened.fingerprints
    found: dict[str, Any] = {}
    for index, reward in enumerate(getattr(run.recipe, section).rewards):
        known = [each for key, each in fingerprints.items() if under([key], f"{section}.rewards.{index}")]
        prefix = f"reward {index + 1}: "
        found[f"{prefix}rules"] = max((each.rules for each in known), default=1)
        for key, owner, name, declared in reward.walk(prefix):
            if LOCATION in declared.metadata:
                found[f"{prefix}content"] = digest(sorted(each.digest for each in known))  # with what it imports
            elif HOW_TO_RUN not in declared.metadata and name != "name":
                found[key] = getattr(owner, name)
    return _as_text(found)


def unlike(runs: Sequence[MeasuredRun]) -> tuple[list[str], Differences]:
    """Which figures were measured in different ways, `held-out` or `test`, and what differs."""
    names = []
    table: Differences = {}
    for split, name in SPLIT_NAMES.items():
        known = {run: conditions(run, split) for run in runs if (split, 0) in run.state.evaluated}
        if keys := differences(list(known.values())):
            names.append(name)
            table |= {key: [known.get(run, {}).get(key) for run in runs] for key in keys if key not in table}
    return names, table


def differences(settings: Sequence[Mapping[str, str]]) -> Differences:
    keys = dict.fromkeys(key for each in settings for key in each)
    table = {key: [each.get(key) for each in settings] for key in keys}
    return {key: values for key, values in table.items() if len(set(values)) > 1}


def _as_text(settings: Mapping[str, Any]) -> dict[str, str]:
    return {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)
        for key, value in settings.items()
        if value is not None
    }
