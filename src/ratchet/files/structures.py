"""References that are lists of right answers, or JSON. Between stages they travel as JSON text."""

import ast
import json
import math
from contextlib import suppress
from decimal import Decimal
from typing import Any

from ratchet.errors import InputError
from ratchet.files.answers import ANSWER_COLUMNS, as_text
from ratchet.files.cells import Line, brief, cell, require_plain
from ratchet.files.choices import parsed
from ratchet.files.layouts import ambiguous
from ratchet.recipe.sources import Columns

LISTS_OF_ANSWERS = ("answers", "aliases", "possible_answers", "golden_answers", "gold_answers", "accepted_answers")
_WITHIN_AN_ANSWER = ("text", "value", "aliases")
"""As in SQuAD and TriviaQA."""


def find_structure(line: Line, named: Columns) -> tuple[str | None, str] | None:
    """The reference and its column, or None if it is to be read as any other."""
    names = [named.answer] if named.answer is not None else [*ANSWER_COLUMNS]
    if named.answer is None and named.structure == "any_of":
        names += LISTS_OF_ANSWERS
    filled = [name for name in names if name and cell(line, name) is not None]
    if not filled or not (isinstance(value := structure_in(line, filled[0]), list | dict)):
        return (as_text(value, line), filled[0]) if filled and filled[0] in LISTS_OF_ANSWERS else None
    rivals = [name for name in filled if isinstance(other := structure_in(line, name), list | dict) and other != value]
    if rivals and filled[0] != "answer":
        raise ambiguous(line, "answer", [filled[0], *rivals])
    if named.structure == "json":
        return _as_json(value, line), filled[0]
    if isinstance(cell(line, filled[0]), str) and not (is_texts(value) or has_answers_within(value)):
        return None  # "[1, 2]" may well be the answer itself
    texts = list(dict.fromkeys(text for each in _answers(value, line) if (text := as_text(each, line))))
    return (texts[0] if len(texts) == 1 else json.dumps(texts, ensure_ascii=False) if texts else None), filled[0]


def structure_in(line: Line, name: str) -> Any:
    """A cell, or the list or object that its text spells as JSON or as Python does."""
    value = parsed(cell(line, name), line)
    if isinstance(value, str) and value.lstrip().startswith("["):  # `parsed` reads only Python's flat lists
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return require_plain(ast.literal_eval(value.strip()), line.place)
    return value


def alternatives(reference: str) -> list[str]:
    """The right answers that a reference stands for."""
    with suppress(ValueError, RecursionError):
        if reference.lstrip().startswith("[") and is_texts(listed := json.loads(reference)):
            return listed
    return [reference]


def is_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, str) for each in value)


def has_answers_within(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(has_answers_within, value))
    return isinstance(value, dict) and (value.keys() >= {"text", "answer_start"} or "aliases" in value)


def _answers(value: Any, line: Line) -> list[Any]:
    if isinstance(value, list):
        return [answer for each in value for answer in _answers(each, line)]
    if not isinstance(value, dict):
        return [value]
    if value and not has_answers_within(value) and value.keys() != {"text"}:
        raise InputError(
            f"{line.place}: the reference {brief(value)} is an object, and no list of right answers. Name a part of it "
            "in the source's columns.answer, as in answer.name, or use the json reward."
        )
    return _answers([value.get(name) for name in _WITHIN_AN_ANSWER], line)


def _as_json(value: Any, line: Line) -> str:
    try:
        return json.dumps(_plain(value), ensure_ascii=False)
    except TypeError:
        raise InputError(f"{line.place}: the reference {brief(value)} holds what JSON cannot. Fix the row.") from None


def _plain(value: Any) -> Any:
    """Parquet has maps, decimals and dates, and pandas writes NaN for null."""
    if isinstance(value, list) and value and all(isinstance(each, tuple) and len(each) == 2 for each in value):
        value = dict(value)
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    return value.isoformat() if hasattr(value, "isoformat") else value
