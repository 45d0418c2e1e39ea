"""Where the common datasets keep a problem's tests."""

import base64
import json
import pickletools
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ratchet.files.cells import Line, brief, cell
from ratchet.records import Prompt

_ALTERNATIVES = (
    ("test",),  # HumanEval; and MBPP+, whose test_list is only MBPP's
    ("test_list",),
    ("input_output",),  # APPS, TACO
    ("public_tests", "private_tests", "generated_tests"),  # CodeContests
    ("public_test_cases", "private_test_cases"),  # LiveCodeBench
    *((name,) for name in ("tests", "test_cases", "unit_tests", "test_code", "official_tests")),
    ("verification_info.test_cases",),
)
_NAMES_OF_A_FUNCTION = ("entry_point", "fn_name", "func_name")


class BadTests(Exception):
    """The row's tests cannot be read. Its text follows the words 'the tests'."""


@dataclass(frozen=True)
class Script:
    """Tests that are Python."""

    source: str
    entry_point: str | None


@dataclass(frozen=True)
class Calls:
    """A function's arguments, and what it may return for them."""

    function: str
    cases: list[tuple[list[Any], list[Any]]]


@dataclass(frozen=True)
class Streams:
    """What a program reads, and what it should print."""

    cases: list[tuple[str, str]]


Suite = Script | Calls | Streams


def cells_of_tests(prompt: Prompt, column: str | None) -> list[Any]:
    """Nothing if the row has no tests. It is quick enough to ask of every row."""
    line = Line("", prompt.row)
    for names in [(column,)] if column else _ALTERNATIVES:
        if found := [value for name in names if (value := cell(line, name)) not in (None, [], {})]:
            return found
    if not column and isinstance(cell(line, "inputs"), list) and isinstance(cell(line, "outputs"), list):
        return [{"inputs": cell(line, "inputs"), "outputs": cell(line, "outputs")}]
    truth = None if column else cell(line, "reward_model.ground_truth") or prompt.answer
    return [truth] if truth and any(sign in str(truth) for sign in ("assert", '"input', "'input")) else []


def suite_of(prompt: Prompt, column: str | None) -> Suite | None:
    line, cells = Line("", prompt.row), [_parsed(each) for each in cells_of_tests(prompt, column)]
    if not cells:
        return None
    holders = [each for each in (prompt.row, _parsed(cell(line, "metadata")), *cells) if isinstance(each, dict)]
    function = next((str(each[key]) for each in holders for key in _NAMES_OF_A_FUNCTION if each.get(key)), None)
    if all(isinstance(each, str) for each in _listed(cells[0])):
        setup = [*_listed(_parsed(cell(line, "test_imports"))), *_listed(cell(line, "test_setup_code"))]
        return Script("\n".join(map(str, [*setup, *(_dedented(each) for each in _listed(cells[0]))])), function)
    pairs = [pair for each in cells for pair in _pairs(each)]
    if not pairs:
        return None
    function = function or next((pair["fn_name"] for pair in pairs if pair.get("fn_name")), None)
    if function:
        return Calls(function, list(map(_call, pairs)))
    return Streams([(_text(pair["input"]), _text(pair["output"])) for pair in pairs])


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _dedented(test: str) -> str:
    return test.strip() if "\n" not in test.strip() else test


def _parsed(value: Any) -> Any:
    """A cell may hold JSON as text. LiveCodeBench also pickles that text, which is read here without unpickling."""
    if isinstance(value, str) and value.startswith("eJ"):
        with suppress(ValueError, zlib.error, StopIteration):
            steps = pickletools.genops(zlib.decompress(base64.b64decode(value)))
            value = next(argument for _, argument, _ in steps if isinstance(argument, str))
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _pairs(tests: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tests, dict):
        inputs, outputs = (tests.get(f"{name}s", tests.get(name)) for name in ("input", "output"))
        if isinstance(inputs, str) and isinstance(outputs, str):
            inputs, outputs = [inputs], [outputs]
        if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
            raise BadTests(f"should have as many inputs as outputs, but are {brief(tests)}")
        yield from ({"input": i, "output": o, "may_be_wrapped": True} for i, o in zip(inputs, outputs, strict=True))
        return
    for each in _listed(tests):
        pair = dict(zip(("input", "output"), each, strict=False)) if isinstance(each, list) and len(each) == 2 else each
        keys = [
            next((key for key in names if isinstance(pair, dict) and key in pair), None)
            for names in (("input", "stdin"), ("output", "stdout", "expected_output", "expected"))
        ]
        if None in keys:
            raise BadTests(f"should be Python, or inputs with their outputs, but hold {brief(each)}")
        yield pair | {"input": pair[keys[0]], "output": pair[keys[1]]}


def _call(pair: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    given, expected = pair["input"], pair["output"]
    if pair.get("testtype") == "functional":
        try:
            return [json.loads(line) for line in given.splitlines() if line.strip()], [json.loads(expected)]
        except (ValueError, TypeError, AttributeError):
            raise BadTests(f"should have a line of JSON for each argument, but hold {brief(given)}") from None
    # APPS and TACO put a list around the results of some problems, and do not say which.
    is_wrapped = (pair.get("may_be_wrapped") or pair.get("type")) and isinstance(expected, list) and len(expected) == 1
    return given if isinstance(given, list) else [given], [expected, *(expected if is_wrapped else ())]


def _text(value: Any) -> str:
    lines = _listed(value)
    if not all(isinstance(line, str | int | float) for line in lines):
        raise BadTests(f"hold {brief(value)}, which is no text. If it is for a function, name that in `entry_point`")
    return "\n".join(map(str, lines))
