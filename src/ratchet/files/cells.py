"""A row of a user's file, and its cells by name."""

import json
import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from ratchet.errors import InputError
from ratchet.files import limits
from ratchet.records import LARGEST_REWARD, Row

ABSENT = object()

_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_DECIMAL_COMMA = re.compile(r"\s*[-+]?(?![1-9]\d{0,2},\d{3}\s*$)\d+,\d+([eE][-+]?\d+)?\s*")  # 1,250 may be either
# What an undecodable byte, or half of an escaped pair, becomes. No tokenizer or Parquet file takes one.
NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class Codes(NamedTuple):
    """What a source's references stand for, which only all of its rows can show."""

    formats: tuple[str, ...] = ()
    """How they name their choices. Several if the rows leave that open, and none if they name no choices."""
    as_in: str | None = None
    """The known layout that settled the format, if the rows did not."""
    are_numbers: bool = False
    are_classes: bool = False
    """They count up from 0, so -1 is none of them."""


class Line(NamedTuple):
    place: str
    row: Row
    folder: str = ""
    """The path or URL that the row's own paths start from."""
    classes: Mapping[str, list[str]] = {}
    """The names of the classes in each column that `datasets` marks as a `ClassLabel`."""
    codes: Codes = Codes()


def lookup(row: Row, name: str) -> Any:
    """A column by name, whatever its case or padding, or a nested one by a dotted name. Else `ABSENT`."""
    if name in row:
        return row[name]
    if (key := folded(tuple(row)).get(name.strip().lower())) is not None:
        return row[key]
    if "." not in name:
        return ABSENT
    outer, _, inner = name.partition(".")
    value = lookup(row, outer) if inner else None
    if isinstance(value, list):
        value = {str(index): item for index, item in enumerate(value)}
    return lookup(value, inner) if isinstance(value, dict) else ABSENT


@lru_cache(maxsize=64)
def folded(keys: tuple[str, ...]) -> dict[str, str]:
    return {key.strip().lower(): key for key in keys}


def has(line: Line, name: str) -> bool:
    return lookup(line.row, name) is not ABSENT


def cell(line: Line, name: str) -> Any:
    """None where the column is missing or empty."""
    value = lookup(line.row, name)
    return None if value is ABSENT or value == "" else value


def number(line: Line, name: str, advice: str) -> float | None:
    """None where the cell is empty, or not finite. `advice` says how to get the column."""
    if not has(line, name):
        raise InputError(f"{line.place} has no '{name}' column. {advice}")
    value = cell(line, name)
    if isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value):
        value = value.replace(",", ".")
    try:
        return float(value) if value is not None and abs(float(value)) < LARGEST_REWARD else None
    except OverflowError:
        return None
    except (TypeError, ValueError):
        raise InputError(f"{line.place}: the {name} should be a number such as 0.5, not {brief(value)}.") from None


def spellings(row: Row, names: Collection[str]) -> list[str]:
    """The row's own names for these columns."""
    return [key for key in row if key.strip().lower() in names]


def is_messages_as_text(value: Any) -> bool:
    """A CSV cell can hold messages only as JSON text."""
    return isinstance(value, str) and bool(_MESSAGES_AS_TEXT.match(value)) and value.rstrip().endswith("]")


def from_json(text: str, place: str, what: str) -> Any:
    """The value of a cell that holds JSON as text."""
    try:
        return require_plain(json.loads(text), place)
    except RecursionError:
        raise limits.too_deep(place) from None
    except ValueError:
        raise InputError(f"{place}: {brief(text)} looks like {what}, but is not valid JSON.") from None


def require_plain(value: Any, place: str) -> Any:
    """Refuses parsed JSON that is nested too deeply, or holds what is not text."""
    level = [value]
    for _ in range(limits.NESTING + 1):
        below: list[Any] = []
        for each in level:
            if isinstance(each, str):
                if not each.isascii() and NOT_TEXT.search(each.replace("\0", "")):
                    raise InputError(
                        f"{place} holds half of a \\u surrogate pair, which is not text. Fix or remove the row."
                    )
            elif isinstance(each, list):
                below += each
            elif isinstance(each, dict):
                below += [*each, *each.values()]
        if not (level := below):
            return value
    raise limits.too_deep(place)


def not_text(path: str, line: int) -> InputError:
    return InputError(f"{path}, line {line} is not UTF-8 text. Save the file as UTF-8.")


def brief(value: Any) -> str:
    shown = repr(value)
    return "empty" if value is None or not str(value).strip() else shown if len(shown) < 60 else f"{shown[:57]}..."
