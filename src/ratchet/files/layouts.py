"""Where the common layouts keep a row's prompt and its response."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from ratchet.errors import InputError
from ratchet.files.attachments import is_file
from ratchet.files.cells import ABSENT, Line, brief, cell, folded, from_json, has, lookup
from ratchet.files.choices import Choices, choice_columns
from ratchet.files.messages import Conversation, as_turns, converse, is_one_sided, is_turn, reply_text
from ratchet.recipe.sources import Columns
from ratchet.records import Message

SIDES = ("chosen", "rejected")
_CONVERSATIONS = ("messages", "conversations", "conversation", "context_messages")
_RIVALS = (*_CONVERSATIONS, "question", "problem", "instruction", "query")
_LAST_RESORTS = ("input", "inputs")
STEMS = ("question_stem", "ctx", "startphrase", "sentence", "goal")
"""The prompt columns of OpenBookQA, HellaSwag, SWAG, WinoGrande and PIQA. They count only beside choices."""
_BESIDE_TESTS = {"text": "test_list", "description": "public_tests", "question_content": "public_test_cases"}
"""The prompt columns of MBPP, CodeContests and LiveCodeBench. They count only beside their tests."""
_AFTER_AN_INSTRUCTION = ("input", "context")
_RESPONSES = ("completion", "output", "generated_solution")
_VERDICTS = dict.fromkeys(["true", "1", "1.0"], True) | dict.fromkeys(["false", "0", "0.0", "-1", "-1.0"], False)
_NO_INPUT = re.compile(r"\s*<?no ?input>?\s*", re.IGNORECASE)
# Columns that may be a part of the prompt, or another reading of it.
_NOT_READ = (*_RIVALS, "input", "context", "passage", "body", "article", "story", "paragraph", "table", "starter_code")
_CHOICES = re.compile(r"choices|options|(choice|option)[ _]?[a-e0-5]|op[a-d]")


class Asked(NamedTuple):
    columns: tuple[str, ...]
    conversation: Conversation
    is_text: bool
    """It was one text in the file, and not a list of turns."""


def find_prompt(line: Line, named: Columns) -> Asked:
    if named.prompt:
        names = [named.prompt] if isinstance(named.prompt, str) else named.prompt
        if missing := [name for name in names if not has(line, name)]:
            raise no_column(line, "prompt", f"column '{missing[0]}'")
        return _asked(line, named, names, transcripts=names[0] in SIDES)
    keys = folded(tuple(line.row))
    # `prompt` wins outright, because Ratchet's own outputs hold it beside the column that it came from.
    for tier in (("prompt",), _RIVALS if named.recognises else ("messages", "question", "problem"), _LAST_RESORTS):
        if filled := [name for name in tier if name in keys and cell(line, name) is not None]:
            first, *others = [_asked(line, named, _with_its_input(name, line)) for name in filled]
            if any(said(each.conversation.messages) != said(first.conversation.messages) for each in others):
                raise ambiguous(line, "prompt", filled)
            return first
    if all(side in keys for side in SIDES) and (asked := _shared_by_a_pair(line, named)):
        return asked
    if (stems := [name for name in STEMS if name in keys]) and choice_columns(line, named):
        return _asked(line, named, stems[:1])
    if statements := [name for name, tests in _BESIDE_TESTS.items() if name in keys and tests in keys]:
        return _asked(line, named, statements[:1])
    if any(name in keys for name in ("prompt", *_RIVALS, *_LAST_RESORTS)):
        raise InputError(f"{line.place}: the prompt is empty. It should be text or a list of messages.")
    raise no_column(line, "prompt", "prompt column (prompt, messages, conversations, question, problem, instruction)")


def response_columns(line: Line, named: Columns, side: str | None = None) -> list[str]:
    """Those that may hold the row's response, or one side of its pair. There are none if only the prompt's may."""
    if name := side or named.response or ("response" if has(line, "response") else None):
        if lookup(line.row, name) is ABSENT:
            advice = " A pair is a row with `chosen` and `rejected`, as `ratchet select --method pairs` writes them."
            raise InputError(
                f"{line.place} has no '{name}' column. Its columns: {', '.join(line.row)}.{advice if side else ''}"
            )
        return [name]
    asked = find_prompt(line, named)
    if asked.conversation.reply and asked.columns[0] not in SIDES:
        return []
    names = [name for name in _RESPONSES if has(line, name)] or [
        name for name in _CONVERSATIONS if name not in asked.columns and cell(line, name)
    ]
    return [name for name in names if cell(line, name) is not None] or names[:1]


def is_verbatim(line: Line, named: Columns, name: str, side: str | None) -> bool:
    """A model's text is text, whatever it looks like."""
    return has(line, f"{side}_finish_reason") if side else name in ("response", named.response)


def find_response(line: Line, named: Columns, side: str | None = None, with_reasoning: bool = True) -> str:
    """The text of a row's response, or of one side of its pair."""
    if not (names := response_columns(line, named, side)):
        if (asked := find_prompt(line, named)).conversation.reply and asked.columns[0] not in SIDES:
            return reply_text(asked.conversation, line, with_reasoning)
        is_pair = all(has(line, each) for each in SIDES)
        raise InputError(
            f"{line.place} has no 'response' column. Its columns: {', '.join(line.row)}. Name the one with the "
            "model's responses in the source's columns.response."
            + " The row holds a pair. Set train.loss to dpo or reward to train on both sides."
            * is_pair
        )
    texts = {
        _response(lookup(line.row, name), name, line, named, not is_verbatim(line, named, name, side), with_reasoning)
        for name in names
    }
    if len(texts) > 1:
        raise ambiguous(line, "response", names)
    return texts.pop()


def with_choices(line: Line, named: Columns, asked: Asked, choices: Choices) -> Asked | None:
    """The prompt with its choices under their labels, or None if it is finished as it stands."""
    is_joined = len(choices.columns) == 1 and choices.columns[0] in [name.strip().lower() for name in asked.columns]
    if is_joined and (key := folded(tuple(line.row)).get(choices.columns[0])):
        return find_prompt(line._replace(row=line.row | {key: choices.shown}), named)
    *earlier, last = asked.conversation.messages
    is_finished = named.prompt or asked.columns[0] in ("prompt", *_CONVERSATIONS, *SIDES)
    is_shown = choices.labels == choices.texts or choices.label_in(last["content"], 0)
    if (is_finished and not named.choices) or is_shown or last["role"] != "user":
        return None
    last = last | {"content": "\n".join([last["content"].rstrip(), "", *(_lines_of(choices.shown) or ())])}
    return Asked(
        (*asked.columns, *choices.columns), replace(asked.conversation, messages=[*earlier, last]), asked.is_text
    )


def with_an_example(line: Line, named: Columns, asked: Asked) -> Asked:
    """The prompts of MBPP, APPS and LiveCodeBench do not name the function to write, so more of the row is shown."""
    if not (named.rules > 1 and asked.is_text and not named.prompt):
        return asked
    [message] = asked.conversation.messages
    if not (example := _example(line, message["content"])):
        return asked
    message = message | {"content": f"{message['content'].rstrip()}\n{example}"}
    return asked._replace(conversation=replace(asked.conversation, messages=[message]))


def _example(line: Line, prompt: str) -> str | None:
    tests, start = cell(line, "test_list"), cell(line, "starter_code")
    if isinstance(tests, list) and tests and isinstance(tests[0], str):
        is_named = any(f"{name}(" in prompt for name in re.findall(r"(\w+) ?\(", tests[0]))
        return None if is_named else f"Your code should pass this test:\n{tests[0]}"
    if isinstance(start, str) and (has(line, "input_output") or has(line, "public_test_cases")):
        return None if start.strip() in prompt else f"Start from this code:\n```python\n{start.strip()}\n```"
    return None


def has_no_user_turn(line: Line, named: Columns) -> bool:
    """Chat logs hold conversations that are empty, or only a greeting. They ask nothing."""
    keys = folded(tuple(line.row))
    if keys.keys().isdisjoint(_CONVERSATIONS) or not named.recognises or named.prompt not in (None, *_CONVERSATIONS):
        return False
    filled = [name for name in ("prompt", *_RIVALS) if name in keys and cell(line, name) is not None]
    return bool(filled) and all(name in _CONVERSATIONS and is_one_sided(cell(line, name)) for name in filled)


def verdict(line: Line) -> bool | None:
    """In a KTO set, whether the row's response is a good one."""
    label = cell(line, "kto_tag" if has(line, "kto_tag") else "label")
    if label is None:
        return None
    spelled = str(label).strip().lower()
    if has(line, "kto_tag") or has(line, "completion"):
        return _VERDICTS.get(spelled)
    answered = any(has(line, name) for name in ("response", *_RESPONSES, *_CONVERSATIONS))
    return _VERDICTS[spelled] if answered and spelled in ("true", "false") else None


def known_columns(named: Columns) -> set[str]:
    """The names by which a header, or a row, can be told from what surrounds it."""
    return {"prompt", *_RIVALS, *_LAST_RESORTS, *SIDES, *named_columns(named)}


def named_columns(named: Columns) -> set[str]:
    given = [named.prompt] if isinstance(named.prompt, str) else named.prompt or []
    return {part for name in given for part in (name.strip().lower(), name.strip().lower().partition(".")[0])}


def unread(line: Line, named: Columns, asked: Asked) -> list[str]:
    """Columns that a user may have meant to be in the prompt."""
    names = [
        name for name in _suspects(tuple(line.row)) if name != "history" or (named.history is None and asked.is_text)
    ]
    read = {name.partition(".")[0] for name in asked.columns}
    others = [name for name in names if name not in read and cell(line, name)]
    said = "\n".join(turn["content"] for turn in asked.conversation.messages) if others else ""
    return [name for name in others if not all(text.strip() in said for text in _texts(cell(line, name), line))]


@lru_cache(maxsize=64)
def _suspects(columns: tuple[str, ...]) -> list[str]:
    keys = folded(columns)
    letters = list("abcde") if keys.keys() >= set("abcd") else []
    return [name for name in keys if name in (*_NOT_READ, "history", *letters) or _CHOICES.fullmatch(name)]


def no_column(line: Line, role: str, wanted: str) -> InputError:
    return InputError(
        f"{line.place} has no {wanted}. Its columns: {', '.join(line.row) or 'none':.1000}. Name the right one in the "
        f"source's columns.{role}."
    )


def holds_bytes(line: Line, name: str) -> InputError:
    return InputError(
        f"{line.place}: '{name}' holds bytes, not text. Save it as strings, or name another in `columns`."
    )


def ambiguous(line: Line, role: str, names: Iterable[str]) -> InputError:
    return InputError(
        f"{line.place}: the {role} could be in {' or '.join(map(repr, names))}. Name the right one in the source's "
        f"columns.{role}."
    )


def _texts(value: Any, line: Line) -> list[str]:
    """What a cell would add to a prompt."""
    with suppress(InputError):
        if turns := as_turns(value, line):
            return [turn["content"] for turn in converse(turns, line).messages]
    return [] if _is_no_input(value) or value == "[]" else _lines_of(value) or [str(value)]


def _is_no_input(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and bool(_NO_INPUT.fullmatch(value)))


def _lines_of(value: Any) -> list[str] | None:
    """A cell as lines of a prompt: a text, a list of them, or choices with their labels. Else None."""
    if isinstance(value, dict) and value.keys() == {"text", "label"} and isinstance(value["text"], list):
        value = dict(zip(value["label"], value["text"], strict=False)) if isinstance(value["label"], list) else value
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    if any(isinstance(item, dict | list) for item in items):
        return None
    if isinstance(value, dict):
        return [f"{label}: {item}" for label, item in value.items() if item is not None]
    return [str(item) for item in items if item is not None and item == item]


def _with_its_input(name: str, line: Line) -> list[str]:
    if name == "question" and has(line, "question.stem"):
        return ["question.stem"]
    extras = _AFTER_AN_INSTRUCTION if name == "instruction" else ()
    return [name, *(extra for extra in extras if not _is_no_input(cell(line, extra)))]


def _asked(line: Line, named: Columns, names: list[str], transcripts: bool = False) -> Asked:
    values = [lookup(line.row, name) for name in names]
    for name, value in zip(names, values, strict=True):
        if is_file(value):
            raise holds_bytes(line, name)
    if len(names) > 1:
        values = ["\n\n".join(text for name in names if (text := _joinable(line, name)).strip())]
    turns = as_turns(values[0], line, transcripts)
    if turns is not None:
        return _with_context(line, named, names, turns, is_text=False)
    if not (isinstance(values[0], str) and values[0].strip()):
        raise InputError(f"{line.place}: the prompt is {brief(values[0])}. It should be text or a list of messages.")
    return _with_context(line, named, names, [{"role": "user", "content": values[0]}], is_text=True)


def _joinable(line: Line, name: str) -> str:
    value = lookup(line.row, name)
    if (lines := _lines_of(value)) is not None:
        return "\n".join(lines)
    if isinstance(value, list) and any(map(is_turn, value)):
        raise InputError(
            f"{line.place}: '{name}' holds a conversation, which cannot be joined to a text. Name it alone in the "
            "source's columns.prompt, or in columns.history."
        )
    return str(value)


def _with_context(line: Line, named: Columns, names: list[str], turns: list[Any], is_text: bool) -> Asked:
    """With the earlier turns and the system message that other columns hold."""
    if is_text and (history := _history(line, named)):
        names, turns, is_text = [*names, named.history or "history"], [*history, *turns], False
    conversation = converse(turns, line)
    if not any(message["role"] == "user" for message in conversation.messages):
        roles = brief([message["role"] for message in conversation.messages])
        raise InputError(
            f"{line.place}: none of the prompt's messages has the role 'user'. Their roles: {roles}. Fix the row, or "
            "leave it out with the source's filter."
        )
    for name in ("system", "system_prompt", "system_message") if named.system is None else [named.system]:
        system = cell(line, name)
        is_given = system.strip() if isinstance(system, str) else isinstance(system, list) and system
        if is_given and named.wants("system") and conversation.messages[0]["role"] != "system":
            conversation = converse([{"role": "system", "content": system}, *turns], line)
            names, is_text = [*names, name], False
    return Asked(tuple(names), conversation, is_text)


def _history(line: Line, named: Columns) -> list[Any]:
    if (value := cell(line, named.history or "history")) is None or not named.wants("history"):
        return []
    if isinstance(value, str) and re.match(r'\s*\[\s*\[\s*"', value):  # as a CSV cell holds it
        value = from_json(value, line.place, "earlier turns")
    earlier = as_turns(value, line) or []
    if all(isinstance(pair, list) and len(pair) == 2 for pair in earlier):
        roles = ("user", "assistant")
        return [{"role": role, "content": text} for pair in earlier for role, text in zip(roles, pair, strict=True)]
    return earlier if all(map(is_turn, earlier)) else []


def _shared_by_a_pair(line: Line, named: Columns) -> Asked | None:
    if as_turns(cell(line, "chosen"), line, transcripts=True):
        return _asked(line, named, ["chosen"], transcripts=True)
    texts = [value for value in line.row.values() if isinstance(value, str)]
    # With any other text in the row, that is as likely the prompt as the words that both answers start with.
    if len(texts) == 2 and all(isinstance(cell(line, side), str) for side in SIDES):
        shared = os.path.commonprefix(texts)  # noqa: RUF071
        if words := re.match(r"(?s:.*)\S(?=\s)", shared):
            return _with_context(line, named, list(SIDES), [{"role": "user", "content": words[0]}], is_text=True)
    return None


def _response(value: Any, name: str, line: Line, named: Columns, parse: bool, with_reasoning: bool) -> str:
    if is_file(value):
        raise holds_bytes(line, name)
    asked = find_prompt(line, named) if name in SIDES else None
    transcripts = bool(asked and asked.columns[0] in SIDES)
    turns = as_turns(value, line, transcripts) if parse or not isinstance(value, str) else None
    if turns is None and isinstance(value, str | int | float):
        return str(value).removeprefix(asked.conversation.messages[-1]["content"] if asked and transcripts else "")
    is_conversation = turns and all(isinstance(turn, dict) for turn in turns)
    if not (turns and is_conversation and (own := converse(turns, line)).reply):
        raise InputError(f"{line.place}: the {name if asked else 'response'} should be text, not {brief(value)}.")
    if own.messages and said(own.messages) != said((asked or find_prompt(line, named)).conversation.messages):
        raise InputError(
            f"{line.place}: the conversation in '{name}' does not begin with the prompt and end with one response. Put "
            f"all turns before its last in the prompt, or set the source's columns.prompt to {name}. To train on "
            "several turns of it, set train.turns to all."
        )
    return reply_text(own, line, with_reasoning)


def said(messages: list[Message]) -> list[str]:
    return [message["content"].strip() for message in messages if message["role"] != "system"]
