"""Warnings of what a recipe or a row gives, and the model is never shown."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from ratchet.models.chat import ChatFormat
from ratchet.models.parts import Unrenderable
from ratchet.records import Prompt, Sample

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
    return list(dict.fromkeys(found))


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
