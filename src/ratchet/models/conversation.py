"""A conversation that came as text, as the calls that a model would have made to write it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from ratchet.models import replies
from ratchet.models.chat import ChatFormat, Rendered
from ratchet.models.exchange import exchange, ids_after, tool_call_exchange
from ratchet.models.parts import Unrenderable
from ratchet.records import IMAGE_MARK, Message, Prompt, Sample


class Turn(NamedTuple):
    rendered: Rendered
    seen: list[int]
    written: list[int]


def assistant_turns(chat: ChatFormat, sample: Sample) -> Iterator[Turn]:
    """Each is written as the template writes a last turn, after the history as it would be sampled from.

    No generation marks are needed. Where the template writes a turn in another way once it is history, the next call
    does not extend it, and so starts a new row. A turn with OpenAI's `weight: 0` is only history.
    """
    if not chat.uses_template:
        raise Unrenderable(f"{sample.prompt_id} has several turns or tools, which need a chat template.")
    transcript = sample.transcript or []
    history = [*sample.messages, *(_as_history(chat, message) for message in transcript)]
    before = None
    for place, message in enumerate(transcript, len(sample.messages)):
        if message["role"] != "assistant" or message.get("weight") == 0:
            continue
        prompt, finished = _up_to(sample, history, place), sample.finished or place < len(history) - 1
        if message.get("tool_calls"):
            rendered, written = tool_call_exchange(chat, prompt, history[place])
        else:
            rendered, written = exchange(chat, prompt, replies.as_text(message), finished, _latest(prompt))
        yield (before := Turn(rendered, _seen(chat, rendered, before), written))


def _as_history(chat: ChatFormat, message: Message) -> Message:
    """Its reasoning is where the template looks for it, whatever the data calls it."""
    if message["role"] != "assistant":
        return chat.control_tokens.as_text(message) if message["role"] == "tool" else message
    reasoning, content = replies.split_reasoning(replies.as_text(message))
    if reasoning is None or not _takes_reasoning(chat):
        return message
    return message | replies.turn(content, reasoning)


@lru_cache(maxsize=1)
def _takes_reasoning(chat: ChatFormat) -> bool:
    return replies.has_place_for_reasoning(lambda turn: chat.template([{"role": "user", "content": "?"}, turn]))


def _up_to(sample: Sample, history: list[Message], place: int) -> Prompt:
    marked = [bool(IMAGE_MARK.search(each["content"])) for each in history] if sample.images else []
    are_yet_to_come = any(marked) and not any(marked[:place])
    return replace(sample, prompt=history[:place], images=[] if are_yet_to_come else sample.images)


def _latest(prompt: Prompt) -> Prompt:
    """As much as tells how a reply is written. That takes several renderings, which should not be of everything."""
    messages = prompt.messages
    last = {each["role"]: place for place, each in enumerate(messages)}
    system, since = messages[: messages[0]["role"] == "system"], max(last["user"] + 1, last.get("assistant", 0))
    return replace(prompt, prompt=[*system, messages[last["user"]], *messages[since:]], images=[])


def _seen(chat: ChatFormat, rendered: Rendered, before: Turn | None) -> list[int]:
    """What is already there is not tokenised again."""
    if before and before.rendered.images == rendered.images:
        known = before.rendered.text + chat.continuation(before.seen, before.written)
        if rendered.text.startswith(known):
            added = ids_after(chat, known, rendered.text[len(known) :])
            chat.vocabulary.require_embeddings(added, "A prompt")
            return [*before.seen, *before.written, *added]
    return chat.ids_of(rendered)
