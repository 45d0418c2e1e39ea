"""The token ids of a reply that came as text, and the prompt that they follow."""

from contextlib import suppress
from dataclasses import replace

from ratchet.models import replies
from ratchet.models.chat import ChatFormat, Rendered
from ratchet.models.long_text import shortened
from ratchet.models.parts import in_parts
from ratchet.models.template import REFUSALS
from ratchet.records import Message, Prompt

_LEAD = 64
"""Characters that are enough to tell how the text after them is tokenised."""


def exchange(chat: ChatFormat, prompt: Prompt, response: str, finished: bool) -> tuple[Rendered, list[int]]:
    """The prompt is the one that is sampled from, less any end of it that the template puts before no such reply."""
    rendered = chat.render(prompt)
    is_huge = any(shortened(text, chat.tokenizer, chat.context) != text for text in (rendered.text, response))
    # Some templates write earlier turns in another way once a reply follows. Those must not be learnt.
    contexts = [prompt, Prompt(prompt_id="", source="", prompt="?")]
    for context in contexts if chat.uses_template and not (chat.suffix or is_huge) else ():
        with suppress(*REFUSALS):
            unwanted, text = _turn(chat, context, response, finished)
            if text is not None and rendered.text.endswith(unwanted):
                rendered = replace(rendered, text=rendered.text.removesuffix(unwanted))
                ids = _ids_after(chat, rendered.text, text)
                lacks_end = finished and not (ids and ids[-1] in chat.end_ids)
                return rendered, ids + chat.end_ids[:1] * lacks_end
    return rendered, chat.answer_ids(response, finished, chat.text_ids(rendered))


def _turn(chat: ChatFormat, prompt: Prompt, response: str, finished: bool) -> tuple[str, str | None]:
    """What to take off the prompt's end, and what then follows; None if the template changes more than that end."""
    messages = in_parts(prompt)[0] if chat.images else prompt.messages

    def write(turn: Message) -> str:
        parts = {"content": [{"type": "text", "text": turn["content"]}]} if chat.images else {}
        return chat.template([*messages, turn | parts], tools=prompt.tools)

    for id in chat.end_ids if finished else ():
        response = response.removesuffix(chat.decode([id]))
    asked = chat.template(messages, tools=prompt.tools, add_generation_prompt=True)
    if not (whole := replies.written(asked, response, finished, write)):
        return "", None
    start = replies.shared_length(whole.text, asked)
    if start < len(asked):
        if start < replies.shared_length(asked, chat.template(messages, tools=prompt.tools)):
            return "", None
        start = _between_tokens(chat, whole.text, start)
    return asked[start:], whole.text[start:] + (_to_its_end(chat, whole.closing) if finished else "")


def _between_tokens(chat: ChatFormat, text: str, place: int) -> int:
    """The last such place up to this one. `<think>` and `</think>` share a character, but no token."""
    lead = max(place - _LEAD, 0)
    ids = chat.encode(text[lead : place + _LEAD])
    while (before := chat.encode(text[lead:place])) != ids[: len(before)]:
        place -= 1
    return place


def _to_its_end(chat: ChatFormat, closing: str) -> str:
    """What follows a reply, up to the token that the model stops on."""
    for ids in (chat.declared_ends, chat.end_ids):
        if places := [closing.index(end) + len(end) for id in ids if (end := chat.decode([id])) and end in closing]:
            return closing[: min(places)]
    return closing.rstrip()


def _ids_after(chat: ChatFormat, before: str, text: str) -> list[int]:
    """Encoded alone, a text would get a leading space from SentencePiece."""
    lead, ids = chat.encode(before[-_LEAD:]), chat.encode(before[-_LEAD:] + text)
    return ids[len(lead) :] if ids[: len(lead)] == lead else chat.encode(text)
