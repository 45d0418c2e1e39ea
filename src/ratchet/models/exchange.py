"""The token ids of a reply that came as text, and the prompt that they follow."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace

from ratchet.calls import shared_length
from ratchet.errors import first_line
from ratchet.models import replies
from ratchet.models.chat import ChatFormat, Rendered
from ratchet.models.long_text import shortened
from ratchet.models.parts import Unrenderable, in_parts
from ratchet.models.template import REFUSALS
from ratchet.records import THINK_END, Message, Prompt, reasoning_of

_LEAD = 64
"""Characters that are enough to tell how the text after them is tokenised."""


_BARE = Prompt(prompt_id="", source="", prompt="?")
"""Some templates write earlier turns in another way once a reply follows. Those must not be learnt, so the reply is
then taken from this conversation."""


class UnwrittenToolCall(Unrenderable):
    reason = "tool_calls_unrenderable"


def exchange(
    chat: ChatFormat, prompt: Prompt, response: str, finished: bool, abridged: Prompt | None = None
) -> tuple[Rendered, list[int]]:
    """The prompt is the one that is sampled from, less any end of it that the template puts before no such reply.

    `abridged` is a shorter prompt, after which a reply is written in the same way.
    """
    rendered = chat.render(prompt)
    texts = [response] if abridged else [rendered.text, response]
    is_huge = any(shortened(text, chat.tokenizer, chat.context) != text for text in texts)
    for context in [abridged or prompt, _BARE] if chat.uses_template and not (chat.suffix or is_huge) else ():
        with suppress(*REFUSALS):
            unwanted, text = _turn(chat, context, response, finished)
            if text is not None and rendered.text.endswith(unwanted):
                rendered = replace(rendered, text=rendered.text.removesuffix(unwanted))
                ids = ids_after(chat, rendered.text, text)
                lacks_end = finished and not (ids and ids[-1] in chat.end_ids)
                return rendered, ids + chat.end_ids[:1] * lacks_end
    return rendered, chat.answer_ids(response, finished, chat.text_ids(rendered))


def tool_call_exchange(chat: ChatFormat, prompt: Prompt, message: Message) -> tuple[Rendered, list[int]]:
    """`exchange` for a reply with tool calls. There is no way to write those but the template's."""
    rendered = chat.render(prompt)
    try:
        unwanted, text = _calling(chat, prompt, rendered.text, message)
        if text is None:
            bare = replace(_BARE, tools=prompt.tools)
            unwanted, text = _calling(chat, bare, chat.render(bare).text, message)
    except REFUSALS as error:
        why = first_line(error).rstrip(".")
        raise UnwrittenToolCall(f"The chat template refuses a tool call of {prompt.prompt_id}: {why}.") from None
    names = Counter(call["function"]["name"] for call in message["tool_calls"])
    if not (text and rendered.text.endswith(unwanted)) or any(text.count(name) < names[name] for name in names):
        raise UnwrittenToolCall(
            f"The chat template of {chat.model.name} does not write every tool call of {prompt.prompt_id}. Choose "
            "another model, or set data.chat_template."
        )
    rendered = replace(rendered, text=rendered.text.removesuffix(unwanted))
    body, ends = text.rstrip(), [end for id in chat.end_ids if (end := chat.decode([id]))]
    while end := next((each for each in ends if body.endswith(each)), ""):
        body = body.removesuffix(end).rstrip()
    ids = ids_after(chat, rendered.text, body + _to_its_end(chat, text[len(body) :]))
    last = chat.tokenizer.added_tokens_decoder.get(ids[-1]) if ids[-1] not in chat.end_ids else None
    has_end = ids[-1] in chat.end_ids or (last and last.special)  # a call may have an end token of its own
    return rendered, ids if has_end else ids + chat.end_ids[:1]


def _calling(chat: ChatFormat, prompt: Prompt, asked: str, message: Message) -> tuple[str, str | None]:
    """Like `_turn`. Reasoning that the template has no place for goes in the content, if that precedes the calls."""
    messages = _messages(chat, prompt)
    whole = chat.template([*messages, _in_form(chat, message)], tools=chat.tools_for(prompt))
    if (reasoning := reasoning_of(message)) and reasoning.strip() not in whole:
        turn = _in_form(chat, message | {"content": replies.as_text(message)})
        joined = chat.template([*messages, turn], tools=chat.tools_for(prompt))
        if message["tool_calls"][0]["function"]["name"] in joined.rpartition(THINK_END)[2]:
            whole = joined
    start = _start_of_reply(chat, prompt, asked, whole)
    return ("", None) if start is None else (asked[start:], whole[start:])


def _turn(chat: ChatFormat, prompt: Prompt, response: str, finished: bool) -> tuple[str, str | None]:
    """What to take off the prompt's end, and what then follows; None if the template changes more than that end."""
    messages = _messages(chat, prompt)

    def write(turn: Message) -> str:
        return chat.template([*messages, _in_form(chat, turn)], tools=chat.tools_for(prompt))

    for id in chat.end_ids if finished else ():
        response = response.removesuffix(chat.decode([id]))
    asked = chat.template(messages, tools=chat.tools_for(prompt), add_generation_prompt=True)
    whole = replies.written(asked, response, finished, write)
    if not whole or (start := _start_of_reply(chat, prompt, asked, whole.text)) is None:
        return "", None
    return asked[start:], whole.text[start:] + (_to_its_end(chat, whole.closing) if finished else "")


def _start_of_reply(chat: ChatFormat, prompt: Prompt, asked: str, whole: str) -> int | None:
    if (start := shared_length(whole, asked)) == len(asked):
        return start
    if start < shared_length(asked, chat.template(_messages(chat, prompt), tools=chat.tools_for(prompt))):
        return None
    return _between_tokens(chat, whole, start)


def _messages(chat: ChatFormat, prompt: Prompt) -> list[Message]:
    return in_parts(prompt)[0] if chat.images else prompt.messages


def _in_form(chat: ChatFormat, turn: Message) -> Message:
    return turn | {"content": [{"type": "text", "text": turn["content"]}]} if chat.images else turn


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


def ids_after(chat: ChatFormat, before: str, text: str) -> list[int]:
    """Encoded alone, a text would get a leading space from SentencePiece."""
    lead, ids = chat.encode(before[-_LEAD:]), chat.encode(before[-_LEAD:] + text)
    return ids[len(lead) :] if ids[: len(lead)] == lead else chat.encode(text)
