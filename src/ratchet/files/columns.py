"""What the columns of a user's row mean."""

import json
import math
import re
from collections.abc import Collection
from dataclasses import replace
from decimal import Decimal
from functools import lru_cache
from typing import Any, TypeVar

from ratchet.errors import InputError
from ratchet.files.read import Line
from ratchet.recipe.sources import Source
from ratchet.records import LARGEST_REWARD, Message, Prompt, Row, Sample

# The first name wins outright, because Ratchet's own outputs hold it beside the column that it came from.
_NAMES = {
    "prompt": ("prompt", "messages", "question", "problem"),
    "answer": ("answer", "gt_answer", "ground_truth", "reward_model.ground_truth"),
}
_WORKED_SOLUTION = re.compile(r"^#### *(\S.*)\Z", re.MULTILINE)
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:(?s:.*)\]\s*\Z""")
_ABSENT = object()

AnyPrompt = TypeVar("AnyPrompt", bound=Prompt)


def to_prompt(line: Line, source: Source, index: int) -> Prompt:
    """The prompt in a source's row."""
    return Prompt(
        prompt_id=f"{source.name}:{index}",
        source=source.name,
        prompt=_prompt(_find(line, "prompt", source.columns.prompt, first_row=index == 0), line),
        answer=_answer(_find(line, "answer", source.columns.answer, first_row=index == 0), line),
        row=line.row,
    )


def to_labelled_prompt(line: Line, source: Source, index: int) -> Prompt:
    """Like `to_prompt`, but the row keeps a `prompt_id` and `source` of its own, as an earlier stage wrote them."""
    own = {name: str(value) for name in ("prompt_id", "source") if (value := cell(line, name)) is not None}
    return replace(to_prompt(line, source, index), **own)  # type: ignore[arg-type]


def to_sample(line: Line, source: Source, index: int) -> Sample:
    """The answer in a row that an earlier stage, or the user, wrote."""
    return Sample(**vars(to_labelled_prompt(line, source, index)), draw=index, **answer_fields(line, source))


def answer_fields(line: Line, source: Source, side: str | None = None) -> dict[str, Any]:
    """What a sample takes from a row's response, or from the `chosen` or `rejected` side of its pair."""
    name, prefix = (side, f"{side}_") if side else (source.columns.response or "response", "")
    response = _lookup(line.row, name)
    if side and not has(line, f"{side}_finish_reason"):  # what a model wrote is text, whatever it looks like
        response = _parsed(response, line)
    if response is _ABSENT and name == "response":
        response = _reply(_parsed(_find(line, "prompt", source.columns.prompt, first_row=False), line), _ABSENT)
    if response is _ABSENT:
        raise InputError(f"{line.place} has no '{name}' column. Its columns: {', '.join(line.row)}.")
    if not isinstance(text := _reply(response, response), str | int | float):
        raise InputError(f"{line.place}: the {side or 'response'} should be text, not {_brief(text)}.")
    if isinstance(response, list) and len(response) > 1:
        _require_same_turns(_prompt(response, line), to_prompt(line, source, 1).messages, line, name)
    ids = {"prompt_token_ids": cell(line, "prompt_token_ids"), "token_ids": cell(line, f"{prefix}token_ids")}
    if not all(isinstance(value, list) and value and all(type(id) is int for id in value) for value in ids.values()):
        ids = {}
    cut_off = str(cell(line, f"{prefix}finish_reason")).strip().lower() == "length"
    return {"response": str(text), "finish_reason": "length" if cut_off else "stop", **ids}


def number(line: Line, name: str, advice: str) -> float | None:
    """None where the cell is empty, or not finite. `advice` says how to get the column."""
    if not has(line, name):
        raise InputError(f"{line.place} has no '{name}' column. {advice}")
    value = cell(line, name)
    try:
        return float(value) if value is not None and abs(float(value)) < LARGEST_REWARD else None
    except (TypeError, ValueError):
        raise InputError(f"{line.place}: the {name} should be a number such as 0.5, not {_brief(value)}.") from None


def spellings(row: Row, names: Collection[str]) -> list[str]:
    """The row's own names for these columns."""
    return [key for key in row if key.strip().lower() in names]


def has(line: Line, name: str) -> bool:
    return _lookup(line.row, name) is not _ABSENT


def with_system(prompt: AnyPrompt, system: str | None) -> AnyPrompt:
    if system is None or prompt.messages[0]["role"] == "system":
        return prompt
    return replace(prompt, prompt=[{"role": "system", "content": system}, *prompt.messages])


def _find(line: Line, role: str, named: str | None, first_row: bool) -> Any:
    names = (named,) if named else _NAMES[role]
    values = {name: value for name in names if (value := _lookup(line.row, name)) is not _ABSENT}
    filled = [name for name, value in values.items() if value is not None]
    how = f"Name the right one in the source's columns.{role}"
    if not values and (role == "prompt" or (named and first_row)):
        wanted = f"column '{named}'" if named else f"{role} column ({', '.join(names)})"
        raise InputError(f"{line.place} has no {wanted}. Its columns: {', '.join(line.row) or 'none'}. {how}.")
    if len(filled) > 1 and filled[0] != names[0]:
        raise InputError(f"{line.place}: the {role} could be in {' or '.join(map(repr, filled))}. {how}.")
    return values[filled[0]] if filled else None


def cell(line: Line, name: str) -> Any:
    value = _lookup(line.row, name)
    return None if value is _ABSENT or value == "" else value


def _lookup(row: Row, name: str) -> Any:
    """A column by name, whatever its case or padding, or a nested one by a dotted name."""
    if name in row:
        return row[name]
    if (key := _folded(tuple(row)).get(name.strip().lower())) is not None:
        return row[key]
    outer, _, inner = name.partition(".")
    nested = _lookup(row, outer) if inner else None
    return _lookup(nested, inner) if isinstance(nested, dict) else _ABSENT


@lru_cache(maxsize=64)
def _folded(keys: tuple[str, ...]) -> dict[str, str]:
    return {key.strip().lower(): key for key in keys}


def _reply(conversation: Any, otherwise: Any) -> Any:
    """The content of a conversation's last turn, if that is the assistant's."""
    last = conversation[-1] if isinstance(conversation, list) and conversation else None
    return last.get("content") if isinstance(last, dict) and last.get("role") == "assistant" else otherwise


def _require_same_turns(own: Any, prompt: list[Message], line: Line, name: str) -> None:
    ours, theirs = ([turn["content"].strip() for turn in turns if turn["role"] != "system"] for turns in (own, prompt))
    if ours != theirs:
        raise InputError(
            f"{line.place}: the conversation in '{name}' does not begin with the prompt and end with one answer. Put "
            "all turns before its last in the prompt."
        )


def _parsed(value: Any, line: Line) -> Any:
    """A CSV cell can hold messages only as JSON text."""
    if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value):
        try:
            return json.loads(value)
        except ValueError:
            raise InputError(f"{line.place}: {_brief(value)} looks like messages, but is not valid JSON.") from None
    return value


def _prompt(value: Any, line: Line) -> str | list[Message]:
    value = _parsed(value, line)
    if isinstance(value, str) and value.strip():
        return value
    if not isinstance(value, list):
        raise InputError(f"{line.place}: the prompt is {_brief(value)}. It should be text or a list of messages.")
    for message in value:
        if not (isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))):
            raise InputError(f"{line.place}: a message should have a text role and content, unlike {_brief(message)}.")
    messages = [{key: item for key, item in message.items() if item is not None} for message in value]
    while messages and messages[-1]["role"] == "assistant":  # an old reply is not part of the prompt
        messages.pop()
    if not any(message["role"] == "user" for message in messages):
        raise InputError(f"{line.place}: none of the prompt's messages has the role 'user'.")
    return messages


def _answer(value: Any, line: Line) -> str | None:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, list | dict | bytes):
        raise InputError(
            f"{line.place}: the reference answer should be text or a number, not {_brief(value)}. Name another in "
            "the source's columns.answer, or rename this column and read it from `row` in a python reward."
        )
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return format(Decimal(repr(value)), "f")
    text = str(value)
    solution = _WORKED_SOLUTION.search(text.rstrip())
    return solution[1] if solution else text if text.strip() else None


def _brief(value: Any) -> str:
    shown = repr(value)
    return "empty" if value is None or not str(value).strip() else shown if len(shown) < 60 else f"{shown[:57]}..."
