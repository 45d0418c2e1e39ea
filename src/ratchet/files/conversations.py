"""Which turns of a row are its prompt, and which are trained on."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from ratchet.errors import InputError
from ratchet.files import columns
from ratchet.files.cells import Line, cell, has, is_messages_as_text
from ratchet.files.layouts import SIDES, find_prompt, is_verbatim, response_columns, said
from ratchet.files.messages import Conversation, as_messages, as_turns, is_turn, message_text
from ratchet.recipe.sources import Source
from ratchet.recipe.train import Turns
from ratchet.records import Message, Prompt, Row, reasoning_of


class _Whole(NamedTuple):
    messages: list[Message]
    context: int
    """How many of them the row gives only as a prompt, which are never trained on."""


def answers(line: Line, source: Source, prompt: Prompt, sides: Sequence[str | None], turns: Turns) -> list[Row]:
    """A sample's fields for the row's response, or for each side of its pair. `prompt` is what the row asks.

    Anything but one reply of text is a `transcript`, and comes with the `prompt` that it follows.
    """
    if _is_plain(line, source, prompt, sides):
        return [columns.answer_fields(line, source, side) for side in sides]
    wholes = [_whole(line, source, prompt, side) for side in sides]
    start = _first_trained(wholes, prompt) if turns == "all" else len(prompt.messages)
    found = []
    for side, (messages, _) in zip(sides, wholes, strict=True):
        rest, replies = messages[start:], [each for each in messages[start:] if each["role"] == "assistant"]
        is_one_reply = rest == replies and messages[:start] == prompt.messages
        is_text = not any("tool_calls" in each or (turns == "all" and each.get("weight") == 0) for each in replies)
        if not replies or (is_text if is_one_reply else turns == "last"):
            found.append(columns.answer_fields(line, source, side))
        else:
            texts = [message_text(each, line) for each in replies]  # which also checks each one's reasoning
            fields = {"prompt": messages[:start], "transcript": rest, "response": texts[-1]}
            found.append(fields | {"finish_reason": columns.finish_reason(line, side)})
    return found


def turns_left_out(line: Line, source: Source, prompt: Prompt) -> int:
    """How many assistant turns before the row's last reply `train.turns: all` would train on."""
    if isinstance(prompt.prompt, str):
        return 0
    start = _first_trained([_whole(line, source, prompt, None)], prompt)
    return sum(each["role"] == "assistant" for each in prompt.messages[start:])


def _is_plain(line: Line, source: Source, prompt: Prompt, sides: Sequence[str | None]) -> bool:
    """The usual case, made quick."""
    values = (cell(line, name) for side in sides for name in response_columns(line, source.columns, side))
    return isinstance(prompt.prompt, str) and all(
        isinstance(value, str) and not is_messages_as_text(value) for value in values
    )


def _first_trained(wholes: Sequence[_Whole], prompt: Prompt) -> int:
    """The turns that a pair shares say nothing of which side is better. A greeting answers nothing."""
    messages, context = wholes[0]
    roles = [each["role"] for each in messages]
    asked = roles.index("user") + 1 if "user" in roles else len(roles)
    if len(wholes) == 1:
        later = range(max(context, asked), len(roles))
        return next((place for place in later if roles[place] == "assistant"), len(prompt.messages))
    shared = min(_last_reply(each.messages) for each in wholes)
    shared = next((place for place in range(shared) if messages[place] != wholes[1].messages[place]), shared)
    while shared > asked and roles[shared - 1] == roles[shared] == "assistant":  # they are one reply
        shared -= 1
    return shared if shared >= asked else sys.maxsize  # they ask different things, which `answer_fields` reports


def _last_reply(messages: Sequence[Message]) -> int:
    return max((place for place, each in enumerate(messages) if each["role"] == "assistant"), default=0)


def _whole(line: Line, source: Source, prompt: Prompt, side: str | None) -> _Whole:
    """With no reply, where `answer_fields` knows better what to make of the row."""
    before, named = prompt.messages, source.columns
    if cell(line, f"{side}_token_ids" if side else "token_ids") or columns.own_transcript(line, side):
        return _Whole(before, len(before))
    names = response_columns(line, named, side)
    asked = find_prompt(line, named)
    if not names:
        return _Whole([*before, *_noted(as_messages(asked.conversation.reply, Conversation(), line), line)], 0)
    context = 0 if (named.history or "history") in asked.columns else len(before)
    is_text = isinstance(value := cell(line, names[0]), str) and is_verbatim(line, named, names[0], side)
    given = None if is_text else as_turns(value, line, transcripts=asked.columns[0] in SIDES)
    if len(names) > 1 or not (given and all(map(is_turn, given))):
        reply = {"role": "assistant", "content": columns.answer_fields(line, source, side)["response"]}
        return _Whole([*before, reply], context)
    own, as_asked = as_messages(given, found := Conversation(), line), asked.conversation.messages
    is_quoted = any(each["role"] == "user" and said([each]) == said(as_asked) for each in own)
    if is_quoted and not (side or prompt.images or found.has_parts):  # as a `prompt` column beside `messages` is
        system = [each for each in before[:1] if each["role"] == "system" != own[0]["role"]]
        if source.wrapper:
            own = [each | {"content": prompt.question} if said([each]) == said(as_asked) else each for each in own]
        return _Whole([*system, *own], 0)
    unshared, rest = _after_the_prompt(as_asked, own)
    if not unshared or asked.columns[0] in SIDES:
        before, own = before[: len(before) - unshared], rest
    elif own[0]["role"] != "assistant":
        return _Whole(before, len(before))
    if found.has_parts and any("<image>" in each["content"] and each["role"] != "assistant" for each in own):
        raise InputError(f"{line.place}: '{names[0]}' holds images that the prompt lacks. Put them in the prompt.")
    return _Whole([*before, *own], context)


def _after_the_prompt(asked: list[Message], own: list[Message]) -> tuple[int, list[Message]]:
    """Of a conversation that repeats the prompt: how many of that's last messages it lacks, and what follows."""
    asked, own = (each[each[0]["role"] == "system" :] for each in (asked, own))
    shared = 0
    for first, second in zip(asked, own, strict=False):
        if said([first]) != said([second]) or first.get("tool_calls") != second.get("tool_calls"):
            break
        shared += 1
    return len(asked) - shared, own[shared:]


def _noted(replies: list[Message], line: Line) -> list[Message]:
    """With the reasoning that a column holds for the last of them."""
    thought = None if has(line, "finish_reason") else cell(line, "reasoning_content")
    if replies and thought and not reasoning_of(replies[-1]):
        return [*replies[:-1], replies[-1] | {"reasoning_content": thought}]
    return replies
