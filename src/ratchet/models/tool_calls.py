"""Finds out, by trying, how a chat template writes tool calls and how to read them back."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from ratchet.calls import shared_length
from ratchet.models.parts import in_parts
from ratchet.models.plain_tools import with_plain_tools
from ratchet.models.response_templates import candidates
from ratchet.models.template import REFUSALS, ChatTemplate
from ratchet.records import THINK, THINK_END, Message, Prompt, Row

UNREADABLE = (ValueError, KeyError, TypeError, RecursionError)
"""What `parse_response` raises for a malformed reply."""

_PART_OF_A_TAG = re.compile(r"<[^<>\s]*\Z")
_MARK = "MarkedText"
_ARGUMENTS = {"city": "Le Havre", "days": 3}
_PROPERTIES = {"city": {"type": "string", "description": "Where"}, "days": {"type": "integer", "description": "When"}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
_TOOL = {"type": "function", "function": {"name": "tides", "description": "High water", "parameters": _PARAMETERS}}
_QUESTION = {"role": "user", "content": "?"}


def tool_call(number: int, name: str, arguments: Row) -> Row:
    """Mistral's templates take only ids of nine letters and digits."""
    return {"id": f"call{number:05d}", "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_result(call: Row, content: str) -> Message:
    return {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": content}


class ToolSyntax:
    def __init__(self, tokenizer: Any, template: ChatTemplate, takes_parts: bool, ends: Sequence[str]) -> None:
        self._tokenizer, self._template, self._takes_parts, self._ends = tokenizer, template, takes_parts, ends

    def complete_tokenizer(self) -> None:
        """Give it the plain format if its template has no tools, and a response template if one is found."""
        tokenizer, call = self._tokenizer, tool_call(1, "tides", _ARGUMENTS)
        answered = [_QUESTION, _calling(call), tool_result(call, _MARK)]
        if not all(text in self._render(answered) for text in ("High water", "Le Havre", _MARK)):
            tokenizer.chat_template = with_plain_tools(tokenizer.chat_template)
        asked = self._render([_QUESTION])
        anchors = [self._render(each).partition(_MARK)[2] for each in ([_QUESTION | {"content": _MARK}], answered)]
        if asked.startswith(unasked := self._render([_QUESTION], add_generation_prompt=False)):
            opening = asked.removeprefix(unasked)
            anchors = [opening, *(each for each in anchors if not (opening and each.endswith(opening)))]
        known = [*filter(None, [tokenizer.response_template]), *candidates(anchors, self._ends)]
        tokenizer.response_template = next((each for each in known if self._reads(each, call)), None)

    def written(self, call: Row) -> str:
        """The reply that makes this call, up to its end token."""
        whole = self._render([_QUESTION, _calling(call)], add_generation_prompt=False)
        asked = self._render([_QUESTION])
        text = whole.removeprefix(_PART_OF_A_TAG.sub("", whole[: shared_length(whole, asked)]))
        if asked.rstrip().endswith(THINK) and THINK_END not in text:
            text = THINK_END + text
        return text[: min((text.index(end) for end in self._ends if end in text), default=None)]

    @cached_property
    def shows_a_result_without_a_call(self) -> bool:
        turns = [_QUESTION, {"role": "assistant", "content": "!"}, {"role": "tool", "content": _MARK}]
        return _MARK in self._render(turns)

    def _reads(self, response_template: Row, call: Row) -> bool:
        with suppress(*UNREADABLE):
            read = self._tokenizer.parse_response(self.written(call), response_template, prefix="", tools=[_TOOL])
            return [each["function"] for each in read["tool_calls"]] == [call["function"]]
        return False

    def _render(self, messages: list[Message], add_generation_prompt: bool = True) -> str:
        if self._takes_parts:
            messages = in_parts(Prompt(prompt_id="", source="", prompt=messages))[0]
        with suppress(*REFUSALS):
            return self._template(messages, tools=[_TOOL], add_generation_prompt=add_generation_prompt)
        return ""


def _calling(call: Row) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": [call]}
