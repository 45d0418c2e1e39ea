"""A row's reference answer, as text."""

import json
import math
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from ratchet.errors import InputError
from ratchet.files.attachments import is_file
from ratchet.files.cells import Line, brief, cell, folded, has
from ratchet.files.layouts import ambiguous, verdict
from ratchet.recipe.sources import Columns

_VERL = "reward_model.ground_truth"
_RIVALS = ("gt_answer", "ground_truth", _VERL)
_LESS_USUAL = ("final_answer", "expected_answer", "reference_answer", "correct_answer")
_LAST_RESORTS = ("label", "target")
ANSWER_COLUMNS = ("answer", *_RIVALS, *_LESS_USUAL, *_LAST_RESORTS)
_ALL = {*ANSWER_COLUMNS, "reward_model", "solution", "original_question"}
_WORKED_SOLUTION = re.compile(r"^#### *(\S.*)\Z", re.MULTILINE)
_STATED = re.compile(r"The answer is: *(\S.*)\Z")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*)</answer>\s*\Z", re.DOTALL)
_LIST_OF_ONE = re.compile(r'\[\s*"(?:[^"\\]|\\.)*"\s*\]')
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +([^\s$]+))")


def find_answer(line: Line, columns: Columns) -> tuple[str | None, str | None]:
    """The answer, and the column that gave it."""
    if (named := columns.answer) is not None:
        return (as_text(cell(line, named), line) if named else None), named
    keys = folded(tuple(line.row))
    if _ALL.isdisjoint(keys):
        return None, None
    # `answer` wins outright, because Ratchet's own outputs hold it beside the column that it came from.
    for tier in (("answer",), _RIVALS, _LESS_USUAL, _LAST_RESORTS):
        if tier is _LESS_USUAL and not columns.recognises:
            return None, None
        values = {name: single(cell(line, name)) for name in tier if name.partition(".")[0] in keys or name in keys}
        if columns.recognises and _LIST_OF_ONE.fullmatch(str(values.get(_VERL))):
            with suppress(ValueError):
                values[_VERL] = json.loads(values[_VERL])
        if tier in (_LESS_USUAL, _LAST_RESORTS):
            values = {name: value for name, value in values.items() if _is_scalar(value)}
        if "label" in values and (verdict(line) is not None or has(line, "chosen")):
            del values["label"]
        found = {name: text for name, value in values.items() if (text := as_text(value, line)) is not None}
        if len(set(found.values())) > 1:
            raise ambiguous(line, "answer", found)
        for name, text in found.items():
            return text, name
    if "solution" in keys:
        return _result_of(cell(line, "solution"), line), "solution"
    # MetaMathQA's response is a reference. Once Ratchet has sampled, the column holds a model's.
    if "original_question" in keys and "finish_reason" not in keys:
        stated = _STATED.search(str(cell(line, "response")).rstrip())
        return (stated[1] if stated else None), "response"
    return None, None


def is_worked(text: str) -> bool:
    """Whether it is a solution that ends in its result, as GSM8K's do."""
    return bool(_WORKED_SOLUTION.search(text.rstrip()))


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | int | float) and not is_file(value)


def single(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def as_text(value: Any, line: Line) -> str | None:
    value = single(value)
    if value in (None, [], {}) or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, list | dict | bytes) or is_file(value):
        shown = "bytes" if is_file(value) else brief(value)
        raise InputError(
            f"{line.place}: the reference answer should be text or a number, not {shown}. Name another in "
            "the source's columns.answer, or set that to false and read this column from `row` in a python reward."
            + " For a list of right answers set columns.answer_format to any_of, and for JSON to json."
            * (shown != "bytes")
        )
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return format(Decimal(repr(value)), "f")
    text = str(value)
    solution = _WORKED_SOLUTION.search(text.rstrip())
    return solution[1] if solution else text if text.strip() else None


def _result_of(solution: Any, line: Line) -> str | None:
    """What a worked solution ends in, tags or last puts in a box, or all of one that is a bare result."""
    if not _is_scalar(solution) or (text := as_text(solution, line)) is None:
        return None
    if tagged := _TAGGED.search(text):
        text = tagged[1].strip()
    if not (boxes := list(_BOX.finditer(text))):
        is_marked = isinstance(solution, str) and text != solution
        return (text or None) if is_marked or ("\n" not in text.strip() and len(text.split()) <= 3) else None
    if boxes[-1][1]:
        return boxes[-1][1]
    depth, rest = 1, text[boxes[-1].end() :]
    for brace in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return rest[: brace.start()].strip() or None
    return None
