"""Warnings of what a recipe or a row gives, and the model is never shown."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from ratchet.models import replies
from ratchet.models.chat import ChatFormat
from ratchet.models.conversation import assistant_turns
from ratchet.models.parts import Unrenderable
from ratchet.records import Message, Prompt, Sample

_SHAPES_TRIED = 16


def unshown(prompts: Sequence[Prompt], chat: ChatFormat) -> list[str]:
    found = [*_unused_settings(chat), *chat.vocabulary.doubts()]
    shapes = {_shape(prompt): prompt for prompt in map(_before_its_last_reply, prompts)} if chat.uses_template else {}
    for prompt in islice(shapes.values(), _SHAPES_TRIED):
        found += [
            f"The chat template of {chat.model.name} leaves out {part}, which prompts of '{prompt.source}' have. "
            "Choose another model, or set data.chat_template."
            for part in _dropped_parts(prompt, chat)
        ]
    found += _lost_beside_calls(prompts, chat)
    return list(dict.fromkeys(found))


def _lost_beside_calls(prompts: Sequence[Prompt], chat: ChatFormat) -> Iterator[str]:
    """Some templates write only the call of a turn that has one."""
    samples = (each for each in prompts if isinstance(each, Sample) and any(map(_beside_a_call, each.transcript or ())))
    for sample in islice(samples, _SHAPES_TRIED):
        trained = (each for each in sample.transcript or () if each["role"] == "assistant" and each.get("weight") != 0)
        with suppress(Unrenderable):
            for message, turn in zip(trained, assistant_turns(chat, sample), strict=True):
                for part, text in _beside_a_call(message).items():
                    if _letters(chat.decode(chat.encode(text))) not in _letters(chat.decode(turn.written)):
                        yield (
                            f"The chat template of {chat.model.name} leaves out {part} beside a tool call, which rows "
                            f"of '{sample.source}' have. It is not trained on."
                        )


def _beside_a_call(message: Message) -> dict[str, str]:
    if not message.get("tool_calls"):
        return {}
    parts = zip(("reasoning", "text"), replies.split_reasoning(replies.as_text(message)), strict=True)
    return {part: text for part, text in parts if text and text.strip()}


def _letters(text: str) -> str:
    return "".join(text.split())


def _unused_settings(chat: ChatFormat) -> Iterator[str]:
    name, recipe = chat.model.name, chat.recipe
    if recipe.data.template is not None and recipe.data.format == "auto" and chat.tokenizer.chat_template:
        yield (
            f"data.template turns the chat template of {name} off, so prompts reach it as plain text. "
            "If that is meant, set data.format to plain."
        )
    for key in recipe.data.chat_template_args:
        if not chat.uses_template:
            yield f"data.chat_template_args is ignored, because {name} has no chat template."
        elif key in ("tokenize", "add_generation_prompt"):
            yield f"data.chat_template_args.{key} is ignored, because Ratchet sets it."
        elif not re.search(rf"\b{re.escape(key)}\b", chat.template.source):
            yield f"data.chat_template_args.{key} is ignored, because the chat template has no such variable."
    given = {"image_processor": recipe.image_processor, "train.freeze_vision": not recipe.train.freeze_vision}
    yield from (f"{key} is ignored, because {name} takes only text." for key in given if given[key] and not chat.images)


def _before_its_last_reply(prompt: Prompt) -> Prompt:
    transcript = prompt.transcript if isinstance(prompt, Sample) else None
    return replace(prompt, prompt=[*prompt.messages, *transcript[:-1]]) if transcript else prompt


def _shape(prompt: Prompt) -> tuple[object, ...]:
    return bool(prompt.tools), frozenset((each["role"], "tool_calls" in each) for each in prompt.messages)


def _dropped_parts(prompt: Prompt, chat: ChatFormat) -> Iterator[str]:
    """A part is dropped if the text is the same without it, or with other words in it."""
    messages = prompt.messages
    variants = {"tools": replace(prompt, tools=None)} if prompt.tools and not chat.offered_tools() else {}
    for role in dict.fromkeys(each["role"] for each in messages if "tool_calls" not in each):
        edited = [each | {"content": each["content"] + "?"} if each["role"] == role else each for each in messages]
        variants[f"messages of the role {role!r}"] = replace(prompt, prompt=edited)
    if any("tool_calls" in each for each in messages):
        edited = [{key: value for key, value in each.items() if key != "tool_calls"} for each in messages]
        variants["tool calls"] = replace(prompt, prompt=edited)
    for part, variant in variants.items():
        with suppress(Unrenderable):
            if chat.render(variant).text == chat.render(prompt).text:
                yield part
