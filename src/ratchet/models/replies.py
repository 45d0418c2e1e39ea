"""How a chat template writes a reply that came as text.

Nothing here knows a particular template. Each is given a reply made of marks, to see what it puts around them.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ratchet.calls import shared_length
from ratchet.models.template import REFUSALS
from ratchet.records import REASONING_KEYS, THINK, THINK_END, Message, reasoning_of

Write = Callable[[Message], str]
"""Renders the whole conversation, given the fields of its last turn."""

LONGEST_TAG = 64

_CONTENT, _REASONING = "\ue000the reply\ue000", "\ue000the reasoning\ue000"
_OPEN_TAG = re.compile(r"<([\w:]+)>\s*\Z")
_NO_THOUGHT = re.compile(rf"({THINK}\s*)?{THINK_END}\s*\Z")


class Written(NamedTuple):
    text: str
    """The conversation, up to the reply's last character."""
    closing: str
    """What the template puts after that."""


def written(prompt: str, response: str, finished: bool, write: Write) -> Written | None:
    """None if the template writes no such reply. `prompt` is the conversation as it would be sampled from."""
    frame = _attempt(write, _CONTENT)
    head, found, closing = frame.partition(_CONTENT)
    if not found:
        return None
    tag = _open_tag(prompt)
    reasoning, content = split_reasoning(response, is_open=tag == "think")
    thinking_head, has_place, _ = _attempt(write, _CONTENT, _REASONING).partition(_REASONING)
    if reasoning is not None and has_place:
        text = _attempt(write, content, reasoning).removesuffix(closing)
        if _holds(text, thinking_head, [reasoning, content]):
            return Written(text, closing)

    heads = [each for each in (head, thinking_head if has_place else "") if len(each) > len(prompt)]
    is_inside_tag = tag and (not finished or f"</{tag}>" in response or response.lstrip().startswith(f"<{tag}>"))
    if is_inside_tag or (prompt + response).startswith(tuple(heads)):  # it is already as the model writes it
        return Written(prompt + continuing(prompt, response), closing)

    text = _attempt(write, response).removesuffix(closing)
    thinks = THINK_END in response or response.lstrip().startswith(THINK)
    bare_head = _NO_THOUGHT.sub("", head) if thinks else head
    is_doubled = bare_head != head and text.startswith(head)
    if is_doubled or not _holds(text, head, re.split(f"{THINK}|{THINK_END}", response)):
        text = bare_head + response
    return Written(text, closing)


def continuing(prompt: str, response: str) -> str:
    """The response without its first tag, such as `<think>`, if the prompt ends in that."""
    if (tag := _open_tag(prompt)) and (rest := response.lstrip()).startswith(f"<{tag}>"):
        rest = rest.removeprefix(f"<{tag}>")
        return rest.lstrip() if prompt[-1].isspace() else rest
    return response


def split_reasoning(response: str, is_open: bool = False) -> tuple[str | None, str]:
    """The reasoning, if the response begins with any, and the rest. `is_open` says that the prompt began it."""
    before, found, after = response.lstrip().partition(THINK_END)
    if not (found and (is_open or before.startswith(THINK))):
        return None, response
    return before.removeprefix(THINK).removeprefix("\n").removesuffix("\n"), after.lstrip("\n")


def turn(content: str, reasoning: str | None = None) -> Message:
    """The reasoning is under each name that a template may read."""
    return {"role": "assistant", "content": content} | (
        {} if reasoning is None else dict.fromkeys(REASONING_KEYS, reasoning)
    )


def as_text(message: Message) -> str:
    """Its content after its reasoning, as a sampled response would have them."""
    reasoning, content = reasoning_of(message), message["content"]
    if not reasoning or split_reasoning(content)[0] is not None:
        return content
    return f"{THINK}\n{reasoning.strip().removeprefix(THINK).removesuffix(THINK_END).strip()}\n{THINK_END}\n\n{content}"


def has_place_for_reasoning(write: Write) -> bool:
    return _REASONING in _attempt(write, _CONTENT, _REASONING)


def _attempt(write: Write, content: str, reasoning: str | None = None) -> str:
    with suppress(*REFUSALS):
        return write(turn(content, reasoning))
    return ""


def _open_tag(prompt: str) -> str | None:
    return found[1] if (found := _OPEN_TAG.search(prompt[-LONGEST_TAG:])) else None


def _holds(text: str, head: str, pieces: list[str]) -> bool:
    """Whether the template has kept these parts of a reply. It may have changed the space around them."""
    place = shared_length(text, head)
    for piece in map(str.strip, pieces):
        if (place := text.find(piece, place)) < 0:
            return False
        place += len(piece)
    return bool(text)
