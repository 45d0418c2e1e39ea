"""Conversations in the spellings of OpenAI, ShareGPT and Anthropic's transcripts, as messages for a chat template."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ratchet.errors import InputError
from ratchet.files.attachments import IMAGE_PARTS, PAYLOADS, VIDEO_PARTS
from ratchet.files.cells import Line, brief, from_json, is_messages_as_text
from ratchet.records import THINK, THINK_END, Message, Row, reasoning_of

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "bing", "bard", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response"], "tool"),
}
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
MEDIA_MARK = re.compile("<(image|video)>")


@dataclass
class Conversation:
    messages: list[Message] = field(default_factory=list)
    """All that comes before the reply."""
    reply: list[Any] = field(default_factory=list)
    """The assistant's turns at the end, as the file has them."""
    files: list[Any] = field(default_factory=list)
    """For each `<image>` and `<video>` in the messages, what its content part held, or None."""
    has_parts: bool = False


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.keys() & {"role", "from"})


def as_turns(value: Any, line: Line, transcripts: bool = False) -> list[Any] | None:
    """None for plain text, and for what is no conversation."""
    if is_messages_as_text(value):
        return from_json(value, line.place, "messages")
    if transcripts and isinstance(value, str) and (start := _SPEAKER.match(value)) and start[1] == "Human":
        pieces = _SPEAKER.split(value)
        return [{"role": role, "content": text} for role, text in zip(pieces[1::2], pieces[2::2], strict=True)]
    if is_turn(value):
        return [value]
    return value if isinstance(value, list) else None


def is_one_sided(value: Any) -> bool:
    """Whether these are turns of only the system and the assistant, or none."""
    return isinstance(value, list) and all(
        isinstance(turn, dict)
        and _ROLES.get(str(turn.get("role") or turn.get("from")).strip().lower()) in ("system", "assistant")
        for turn in value
    )


def converse(turns: list[Any], line: Line) -> Conversation:
    end = len(turns)
    while end and _role(turns[end - 1], line) == "assistant":
        end -= 1
    conversation = Conversation(reply=turns[end:])
    conversation.messages = as_messages(turns[:end], conversation, line)
    return conversation


def as_messages(turns: list[Any], conversation: Conversation, line: Line) -> list[Message]:
    """Their files are added to `conversation`."""
    return [_message(turn, conversation, line) for turn in turns]


def reply_text(conversation: Conversation, line: Line, with_reasoning: bool = True) -> str:
    """Reasoning that the turns keep apart comes first, between the tags that a sampled response would have."""
    turns = as_messages(conversation.reply, Conversation(), line)
    if any("tool_calls" in turn for turn in turns):
        raise InputError(
            f"{line.place}: the response is a tool call, and only text can be scored. Write it as the "
            "model would, in a 'response' column, or leave the row out."
        )
    text = "\n\n".join(turn["content"] for turn in turns)
    return after_reasoning(list(map(reasoning_of, turns)), text, line) if with_reasoning else text


def message_text(message: Message, line: Line) -> str:
    """After its reasoning, and without its tool calls."""
    return after_reasoning([reasoning_of(message)], message["content"], line)


def after_reasoning(thoughts: list[Any], text: str, line: Line) -> str:
    if other := next((each for each in thoughts if each and not isinstance(each, str)), None):
        raise InputError(f"{line.place}: a response's reasoning should be text, not {brief(other)}.")
    # Some files give it both ways, or with its tags.
    bare = (each.strip().removeprefix(THINK).removesuffix(THINK_END).strip() for each in thoughts if each)
    if not (reasoning := "\n\n".join(filter(None, bare))):
        return text
    given, is_closed, rest = text.partition(THINK_END)
    if is_closed and reasoning in given:
        return text
    if is_closed and given.lstrip().startswith(THINK):
        reasoning, text = f"{reasoning}\n\n{given.strip().removeprefix(THINK).strip()}".strip(), rest.lstrip()
    return f"{THINK}\n{reasoning}\n{THINK_END}\n\n{text}"


def tool_definitions(value: Any, line: Line) -> list[Row] | None:
    """In the form that chat templates take. None for a value that defines no tools, such as a list of names."""
    if isinstance(value, str) and re.match(r"\s*(\[\s*)?\{|\s*\[\s*\"\{", value):
        value = from_json(value, line.place, "tool definitions")
    tools = [
        from_json(each, line.place, "a tool definition") if isinstance(each, str) and each.startswith("{") else each
        for each in (value if isinstance(value, list) else [value])
    ]
    if not (tools and all(isinstance(tool, dict) and tool.keys() & {"function", "name", "type"} for tool in tools)):
        return None
    return [
        {"type": "function", "function": {key: item for key, item in tool.items() if key != "type"}}
        if "name" in tool and "function" not in tool
        else tool
        for tool in _without_nulls(tools)
    ]


def _role(turn: Any, line: Line) -> str:
    given = turn.get("role") or turn.get("from") if isinstance(turn, dict) else None
    if not isinstance(given, str):
        raise InputError(f"{line.place}: a message should have a text role and content, unlike {brief(turn)}.")
    if (role := _ROLES.get(given.strip().lower())) is None and not turn.get("role"):
        raise InputError(f"{line.place}: a turn is from {brief(given)}. Use human, gpt, system or observation.")
    return role or given


def _message(turn: Any, conversation: Conversation, line: Line) -> Message:
    role = _role(turn, line)
    if turn.keys() == {"role", "content"} and turn["role"] == role and type(turn["content"]) is str:
        return {"role": role, "content": _text(turn["content"], conversation, line)}  # the usual case, made quick
    content = next((turn[key] for key in ("content", "value", "text") if turn.get(key) is not None), None)
    calls = turn.get("tool_calls") or turn.get("function_call")
    if "function_call" in (turn.get("from"), turn.get("role")):
        calls, content = content, None
    calls = _tool_calls(calls, line) if calls else []
    if role == "tool" and not _is_content(content):
        content = "" if content is None else json.dumps(content, ensure_ascii=False, default=str)
    if content is None and not calls and not reasoning_of(turn):
        raise InputError(f"{line.place}: a message should have a text role and content, unlike {brief(turn)}.")
    parts = content if isinstance(content, list) else [content or ""] if content != 0 else [content]
    if not (isinstance(content, str) and MEDIA_MARK.search(content)):
        parts = [*({"type": "image", "image": each} for each in turn.get("images") or ()), *parts]
    thoughts = [_thought(part, line) for part in parts if _is_thought(part)]
    parts = [part for part in parts if not _is_thought(part)]
    text = ""
    for before, part in zip([None, *parts], parts, strict=False):
        text += "\n" * (_is_text(before) and _is_text(part)) + _text(part, conversation, line)
    spent = {"role", "from", "content", "value", "text", "tool_calls", "function_call", "images"}
    message = {"role": role, "content": text} | ({"reasoning_content": "\n\n".join(thoughts)} if thoughts else {})
    message |= {key: item for key, item in turn.items() if item is not None and key not in spent}
    return message | ({"tool_calls": calls} if calls else {})


def _is_content(value: Any) -> bool:
    """Text, or the parts of a message. A tool's result may be any other JSON too."""
    kinds = ("thinking", *IMAGE_PARTS, *VIDEO_PARTS)
    parts = [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)]
    return isinstance(value, str) or any(
        _is_text(part) or part.get("type") in kinds or part.keys() == {"text"} for part in parts
    )


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "thinking"


def _thought(part: Any, line: Line) -> str:
    """Anthropic's part holds a text, and Mistral's a list of parts."""
    given = part.get("thinking")
    return "".join(_text(each, Conversation(), line) for each in (given if isinstance(given, list) else [given]))


def _is_text(part: Any) -> bool:
    return isinstance(part, str) or (
        isinstance(part, dict) and part.get("type") in ("text", "input_text", "output_text")
    )


def _text(part: Any, conversation: Conversation, line: Line) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in (*IMAGE_PARTS, *VIDEO_PARTS):
        conversation.has_parts = True
        conversation.files.append(next((part[key] for key in PAYLOADS if part.get(key)), None))
        return "<image>" if kind in IMAGE_PARTS else "<video>"
    text = part.get("text") if isinstance(part, dict) and (kind is None or _is_text(part)) else part
    if not isinstance(text, str):
        what = f"a part of the type {brief(kind)}" if kind else brief(part)
        raise InputError(f"{line.place}: a message should hold text, images or frames, not {what}.")
    conversation.files += [None] * len(MEDIA_MARK.findall(text))
    return text


def _tool_calls(calls: Any, line: Line) -> list[Row]:
    """Templates expect arguments as an object, where OpenAI's files have JSON text."""
    if isinstance(calls, str):
        calls = from_json(calls, line.place, "a tool call")
    made = []
    for call in _without_nulls(calls if isinstance(calls, list) else [calls]):
        whole = call if isinstance(call, dict) and "function" in call else {"function": call}
        if not (isinstance(function := whole["function"], dict) and isinstance(function.get("name"), str)):
            raise InputError(f"{line.place}: a tool call should have a name and arguments, unlike {brief(call)}.")
        if isinstance(arguments := function.get("arguments") or {}, str):
            with suppress(InputError):  # a model's call need not be valid
                arguments = from_json(arguments, line.place, "arguments")
        made.append({"type": "function", **whole, "function": function | {"arguments": arguments}})
    return made


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all others in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
