"""Settings with the reason for each, and the recipe file that they make."""

import os
import textwrap
from collections.abc import Iterator, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import yaml

from ratchet.history.invalidation import under
from ratchet.recipe import Recipe, load_settings
from ratchet.recipe.base import file_of
from ratchet.recipe.text import key_steps
from ratchet.terminal import printable

_WIDTH = 118
_PATHS = ("path", "model", "function", "filter", "schema", "environment", "agent", "method", "loss")


class Draft:
    def __init__(self, data: str, overrides: Sequence[str]) -> None:
        self.reasons: list[tuple[str, str]] = []
        """Each with the first key that it explains."""
        self._settings: dict[str, Any] = {"data": {"sources": [{"path": data}]}}
        self._overrides = overrides

    @property
    def recipe(self) -> Recipe:
        return load_settings(deepcopy(self._settings), self._overrides)

    def is_given(self, key: str) -> bool:
        return under([key], *(".".join(key_steps(each)) for each in self._overrides))

    def choose(self, settings: dict[str, Any], why: str) -> None:
        """What the user has set stays. A later choice replaces an earlier one."""
        own = {key: value for key, value in settings.items() if not self.is_given(key)}
        for key, value in own.items():
            *outer, name = key.split(".")
            section: Any = self._settings
            for step in outer:
                section = section[int(step)] if step.isdigit() else section.setdefault(step, {})
            section[name] = value
        if own:
            partly = " (--set overrides some of this.)" * (len(own) < len(settings))
            self.reasons.append((next(iter(own)), why + partly))

    def text(self, folder: Path, heading: Sequence[str]) -> str:
        """For a recipe in this folder."""
        recipe = self.recipe
        settings = recipe.model_dump(mode="json", exclude_unset=True)
        _without_own_names(settings, recipe)
        given = self._settings.get("score", {}).get("rewards", ())
        for reward, written in zip(given, settings.get("score", {}).get("rewards", ()), strict=False):
            if reward.get("schema"):  # the recipe has the file's content by now
                written["schema"] = reward["schema"] if "://" in reward["schema"] else os.path.abspath(reward["schema"])  # noqa: PTH100
        lines = [line for each in heading for line in _comment(each, "")] + [""] * bool(heading)
        for name, value in sorted(_near(settings, folder).items(), key=lambda each: isinstance(each[1], dict)):
            if not (isinstance(value, dict) and value):
                lines += self._entry(name, value, "")
                continue
            lines += ["", f"{name}:"]
            keys = [".".join(key.split(".")[:2]) for key, _ in self.reasons] + [f"{name}.{each}" for each in value]
            # A key that has no reason of its own follows the one that it was chosen with.
            chosen = [f"{name}.{each}" for each in (*self._settings.get(name, ()), *value)]
            for key in dict.fromkeys(each for each in chosen if each in keys and each.partition(".")[2] in value):
                lines += self._entry(key, value[key.partition(".")[2]], "  ")
        return "\n".join(lines) + "\n"

    def _entry(self, key: str, value: Any, indent: str) -> Iterator[str]:
        for explained, why in self.reasons:
            yield from _comment(why, indent) if under([explained], key) else ()
        flow = yaml.dump(
            [value], Dumper=_Dumper, default_flow_style=True, allow_unicode=True, sort_keys=False, width=2**30
        )
        yield f"{indent}{key.rpartition('.')[2]}: {flow.strip()[1:-1]}"


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if data.isprintable() else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def _comment(text: str, indent: str) -> list[str]:
    """It may quote the user's rows."""
    plain = "".join(each if each.isprintable() else " " for each in printable(text))
    return textwrap.wrap(
        plain, _WIDTH, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}# ", break_on_hyphens=False
    )


def _without_own_names(settings: dict[str, Any], recipe: Recipe) -> None:
    for key in ("data.sources", "evaluate.sources", "evaluate.test", "score.rewards"):
        section, name = key.split(".")
        for item, written in zip(
            getattr(getattr(recipe, section), name), settings.get(section, {}).get(name, ()), strict=False
        ):
            if item.name == (item.kind if name == "rewards" else item.stem):
                del written["name"]


def _near(value: Any, folder: Path, key: str = "") -> Any:
    """With paths from the recipe's folder, where both are under the current one. So they can be moved together."""
    if isinstance(value, dict):
        return {name: _near(each, folder, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_near(each, folder, key) for each in value]
    if key in _PATHS and isinstance(value, str) and Path(file_of(value)).is_relative_to(here := Path.cwd()):
        if not folder.is_relative_to(here) or folder != folder.resolve():
            return value
        return os.path.relpath(value, folder)
    return value
