"""Wraps a row's last user turn in its source's instruction."""

import json
from dataclasses import replace
from functools import partial

from ratchet.errors import InputError
from ratchet.files.attachments import is_file
from ratchet.files.cells import Line, cell, has
from ratchet.files.choices import Choices
from ratchet.files.layouts import Asked, holds_bytes
from ratchet.files.run_rows import for_rewards, is_from_run
from ratchet.recipe.instruction import around_the_prompt, columns_in
from ratchet.recipe.sources import Source
from ratchet.records import Message, Prompt


def shows(source: Source, *columns: str | None) -> bool:
    """Whether its instruction puts one of these columns in the prompt."""
    named = {name.lower().partition(".")[0] for name in columns_in(source.wrapper or "")}
    return any(column.lower() in named for column in columns if column)


def instructed(line: Line, source: Source, asked: Asked, choices: Choices | None = None) -> Asked:
    """A turn that is wrapped already, as in the output of an earlier stage, stays as it is."""
    if not source.wrapper or is_from_run(line.row):
        return asked
    before, after = around_the_prompt(source.wrapper, partial(_text, line, choices))
    turn = _question(messages := asked.conversation.messages)
    if _within(turn["content"], before, after) is not None:
        return asked
    conversation = replace(asked.conversation, messages=_with(messages, turn, before + turn["content"] + after))
    return asked._replace(conversation=conversation)


def without_instruction(prompt: Prompt, source: Source) -> Prompt:
    """With the columns that the instruction shows and none of its wording, to tell whether two rows ask the same."""
    line = Line("", for_rewards(prompt.row))
    if not source.wrapper or not all(has(line, name) for name in columns_in(source.wrapper)):
        return prompt
    text_of, turn = partial(_text, line, None), _question(messages := prompt.messages)
    if (bare := _within(turn["content"], *around_the_prompt(source.wrapper, text_of))) is None:
        return prompt
    shown = [text_of(name) for name in sorted(columns_in(source.wrapper))]
    return replace(prompt, prompt=_with(messages, turn, "\n\n".join([*shown, bare])))


def _within(text: str, before: str, after: str) -> str | None:
    is_wrapped = len(text) > len(before + after) and text.startswith(before) and text.endswith(after)
    return text[len(before) : len(text) - len(after)] if is_wrapped else None


def _question(messages: list[Message]) -> Message:
    return next(each for each in reversed(messages) if each["role"] == "user")


def _with(messages: list[Message], turn: Message, content: str) -> list[Message]:
    return [each | {"content": content} if each is turn else each for each in messages]


def _text(line: Line, choices: Choices | None, name: str) -> str:
    if not has(line, name):
        raise InputError(
            f"{line.place} has no column '{name}', which the instruction names. Its columns: "
            f"{', '.join(line.row):.1000}. For the braces themselves, write {{{{{name}}}}}."
        )
    if choices and choices.columns == (name.lower(),):
        return "\n".join(f"{label}: {text}" for label, text in choices.shown.items())
    if is_file(value := cell(line, name)):
        raise holds_bytes(line, name)
    if value is None or value != value:
        return ""
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return "\n".join(value)
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
