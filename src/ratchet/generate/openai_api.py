"""OpenAI's chat completions, as an agent sends and expects them."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt

from ratchet.recipe.base import Texts
from ratchet.records import Message, Row

MODEL = "policy"
_WITHOUT_EFFECT_ANYWHERE = ("model", "user", "metadata", "store", "safety_identifier", "prompt_cache_key")


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Function(BaseModel):
    name: str
    arguments: str | Row = "{}"


class _Call(BaseModel):
    id: str = ""
    function: _Function

    @property
    def for_a_template(self) -> Row:
        arguments = self.function.arguments
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        return {"id": self.id, "type": "function", "function": {"name": self.function.name, "arguments": arguments}}


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: (
        Annotated[
            list[_Text],
            BeforeValidator(lambda given: [{"type": "text", "text": given}] if type(given) is str else given),
        ]
        | None
    ) = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


class _Definition(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Definition


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: list[_Tool] | None = None
    tool_choice: str | Row | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: Texts | None = None
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: Row | None = None

    @property
    def conversation(self) -> list[Message]:
        """As chat templates take it."""
        names = {call.id: call.function.name for each in self.messages for call in each.tool_calls or ()}
        messages = []
        for each in self.messages:
            message: Message = {"role": "system" if each.role == "developer" else each.role}
            message["content"] = "\n".join(part.text for part in each.content or ())
            more = {
                "reasoning_content": each.reasoning_content,
                "tool_calls": [call.for_a_template for call in each.tool_calls or ()] or None,
                "tool_call_id": each.tool_call_id,
                "name": names.get(each.tool_call_id) if each.tool_call_id else None,
            }
            messages.append(message | {key: value for key, value in more.items() if value is not None})
        return messages

    @property
    def definitions(self) -> list[Row] | None:
        return [tool.model_dump() for tool in self.tools or ()] or None

    @property
    def ignored(self) -> list[str]:
        given = (name for name, value in (self.model_extra or {}).items() if value is not None)
        forces_a_call = self.tool_choice not in (None, "auto", "none")
        return [name for name in given if name not in _WITHOUT_EFFECT_ANYWHERE] + ["tool_choice"] * forces_a_call


def completion(number: int, message: Message, is_cut_off: bool, tokens_seen: int, tokens_written: int) -> Row:
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    said = message | ({"content": message["content"] or None, "tool_calls": calls} if calls else {})
    ending = "length" if is_cut_off else "tool_calls" if calls else "stop"
    usage = {"prompt_tokens": tokens_seen, "completion_tokens": tokens_written}
    return {
        "id": f"chatcmpl-{number}",
        "object": "chat.completion",
        "created": 0,
        "model": MODEL,
        "choices": [{"index": 0, "message": said, "finish_reason": ending, "logprobs": None}],
        "usage": usage | {"total_tokens": tokens_seen + tokens_written},
    }


def chunks(whole: Row, with_usage: bool) -> Iterator[Row]:
    """A finished completion, as a stream."""
    [choice] = whole["choices"]
    delta = dict(choice["message"])
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
    common = whole | {"object": "chat.completion.chunk", "usage": None}
    yield common | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield common | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if with_usage:
        yield common | {"choices": [], "usage": whole["usage"]}


def error(code: str, message: str) -> dict[str, Any]:
    return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}
