"""From `--over KEY=A,B,C` to the overrides and the name of each run."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from ratchet.errors import InputError
from ratchet.recipe.text import key_steps

_LONGEST_SUFFIX = 64
_PIECE = re.compile(r"""(?:^|(?<=[,\[{])|(?<=:\s))\s*(?:"(?:\\.|[^"\\])*"|'[^']*')|.""", re.DOTALL)
"""A quoted text where a YAML value can begin, or else one character."""


@dataclass(frozen=True)
class Point:
    """One value for each key of a sweep."""

    values: dict[str, str]

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={value}" for key, value in self.values.items()]

    @property
    def label(self) -> str:
        return " ".join(self.overrides)

    def run_name(self, sweep: str) -> str:
        """It depends on no other point, so that values can be added or reordered."""
        pairs = sorted(self.values.items())
        exact = "-".join(f"{key}-{value}" for key, value in pairs)
        suffix = re.sub(r"[^A-Za-z0-9._-]+", "-", exact).strip("-.")
        # Some file systems ignore case.
        if suffix != exact.lower() or len(suffix) > _LONGEST_SUFFIX:
            digest = hashlib.sha256(repr(pairs).encode()).hexdigest()[:8]
            suffix = f"{re.sub('-+', '-', suffix)[: _LONGEST_SUFFIX - 9].rstrip('-.')}-{digest}"
        return f"{sweep}-{suffix}"


def points_of(over: Sequence[str], overrides: Sequence[str] = ()) -> list[Point]:
    """Every combination of the keys' values. `overrides` are those that all runs get."""
    grid: dict[str, list[str]] = {}
    for each in over:
        key, values = ".".join(key_steps(each)), split_values(each.partition("=")[2])
        if "=" not in each or not key:
            raise InputError(f"--over takes KEY=A,B,C, such as train.learning_rate=1e-6,1e-5, not '{each}'.")
        if key == "name":
            raise InputError("A sweep names its runs itself. --name gives the part that they share.")
        if key in grid or key in (".".join(key_steps(override)) for override in overrides):
            raise InputError(f"{key} is given twice. List all of its values in one --over.")
        if "" in values:
            raise InputError(f"--over {key} has an empty value. To unset the key, write null.")
        grid[key] = values
    points = [Point(dict(zip(grid, values, strict=True))) for values in product(*grid.values())]
    if len(points) < 2:
        raise InputError("A sweep needs two values or more, as in --over train.learning_rate=1e-6,1e-5.")
    return points


def split_values(text: str) -> list[str]:
    """At each comma that is outside brackets and quotes."""
    values, depth = [""], 0
    for piece in _PIECE.findall(text):
        depth = max(depth + (piece in ("[", "{")) - (piece in ("]", "}")), 0)
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    return [value.strip() for value in values]
