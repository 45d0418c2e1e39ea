"""An episode's messages as text, for people and for judges."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from ratchet.records import THINK, THINK_END, Message, reasoning_of


class Turn(NamedTuple):
    speaker: str
    text: str


def turns_of(transcript: Sequence[Message] | None, response: str) -> list[Turn]:
    """Nothing if the response says it all. An agent's final answer comes last, unless it is the last reply."""
    if not transcript:
        return []
    turns = [Turn(message["role"], _text(message)) for message in transcript]
    if transcript[-1]["content"].strip() not in response:
        turns.append(Turn("answer", response))
    return turns if turns[1:] or "tool_calls" in transcript[0] else []


def as_text(transcript: Sequence[Message] | None, response: str) -> str:
    """A turn's later lines are indented, so that no text can pass for another turn."""
    turns = turns_of(transcript, response)
    written = (f"{speaker.capitalize()}: " + "\n    ".join(text.splitlines()) for speaker, text in turns)
    return "\n\n".join(written) or response


def _text(message: Message) -> str:
    reasoning = reasoning_of(message)
    parts = [f"{THINK}{reasoning}{THINK_END}" if reasoning else "", message["content"]]
    for call in message.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        parts.append(f"calls {call['function']['name']} with {arguments}")
    return "\n".join(filter(None, parts))
