"""The token ids of a conversation that the model takes part in, from one call to the next.

What the model has seen and written stays as the ids that it was, and only what follows is encoded. Where the template
or the caller changes earlier turns, the whole input is encoded anew.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ratchet.calls import shared_length
from ratchet.errors import first_line
from ratchet.models import replies
from ratchet.models.chat import ChatFormat
from ratchet.models.control_tokens import END_MARK
from ratchet.models.parts import Unrenderable
from ratchet.models.tool_calls import UNREADABLE, tool_call
from ratchet.recipe.generate import Sampling
from ratchet.records import REASONING_KEYS, THINK, THINK_END, Message, Prompt, Row

_READS_REASONING = re.compile(rf"""[.'"]({"|".join(REASONING_KEYS)})\b""")


@dataclass(frozen=True)
class Reply:
    text: str
    """As a `response` has it, with its reasoning and its calls."""
    message: Message
    is_cut_off: bool
    malformed: str | None = None
    """Why its tool call cannot be read. The message then holds the call as text."""


class LiveConversation:
    """Call `input_for` and `read` in turn."""

    def __init__(self, chat: ChatFormat, prompt: Prompt) -> None:
        self._chat, self._prompt = chat, prompt
        self._opening: list[Message] = []
        self._messages: list[Message] = []
        self._tools: list[Row] | None = None
        self._text = ""
        self._ids: list[int] = []
        self._reply: Reply | None = None
        self._calls = 0

    def input_for(self, messages: Sequence[Message], tools: list[Row] | None) -> list[int]:
        """Raises `Unrenderable`."""
        self._opening, self._tools = self._opening or list(messages), tools
        shown = list(map(self._shown, messages))
        text = self._render(shown)
        try:
            ids = self._extended(messages, shown, text) or self._chat.encode(text + self._chat.suffix)
        except ValueError as error:  # a control token that the tokenizer cannot spell
            raise Unrenderable(f"{first_line(error)}.") from None
        self._chat.vocabulary.require_embeddings(ids, "A turn")
        self._messages, self._text, self._ids, self._reply = list(messages), text, ids, None
        return ids

    def read(self, written: list[int], is_cut_off: bool, sampling: Sampling, parses_calls: bool) -> Reply:
        """What the model wrote after the last input. A reply that is cut off calls nothing."""
        text = self._chat.response(self._ids, written, sampling.stop, sampling.skip_special_tokens)
        reasoning, content = replies.split_reasoning(text, (self._text + self._chat.suffix).rstrip().endswith(THINK))
        malformed, may_call = None, parses_calls and not is_cut_off
        try:
            parsed = self._parse(written)
        except UNREADABLE as error:
            parsed, malformed = {}, _complaint(error) if may_call else None
        calls = parsed.get("tool_calls", [])
        thought = next((parsed[key] for key in REASONING_KEYS if parsed.get(key)), None)
        if (may_call and calls) or (thought and reasoning is None and not (calls or is_cut_off)):
            reasoning, content = thought or (None if reasoning is None else ""), parsed.get("content") or ""
        message: Message = {"role": "assistant", "content": content}
        if reasoning is not None:
            message["reasoning_content"] = reasoning
        if may_call and calls:
            message["tool_calls"] = calls
            self._calls += len(calls)
        self._ids, self._reply = [*self._ids, *written], Reply(text, message, is_cut_off, malformed)
        return self._reply

    def _parse(self, written: list[int]) -> Message:
        tokenizer = self._chat.tokenizer
        if not (tokenizer.response_template and written):
            return {}
        parsed = tokenizer.parse_response(written, prefix=self._ids, tools=self._tools)
        calls = []
        for number, call in enumerate(parsed.get("tool_calls") or (), self._calls + 1):
            function = call["function"] if isinstance(call["function"], dict) else {}
            name, arguments = function.get("name"), function.get("arguments")
            if not (isinstance(name, str) and isinstance(arguments, dict)):
                raise ValueError("it needs a name, and its arguments as an object")
            calls.append(tool_call(number, name, arguments))
        json.dumps(calls, allow_nan=False, ensure_ascii=False).encode()  # or it could not be stored
        return parsed | {"tool_calls": calls}

    def _shown(self, message: Message) -> Message:
        """For the template. Only the opening and the system's messages may hold control tokens."""
        if message["role"] != "tool" and (message["role"] == "system" or message in self._opening):
            return message
        shown = self._chat.control_tokens.as_text(message, but_thinking=message["role"] == "assistant")
        if (reasoning := shown.get("reasoning_content")) is None:
            return shown
        if _READS_REASONING.search(self._chat.template.source):
            return shown | replies.turn(shown["content"], reasoning)
        return shown | {"content": f"{THINK}\n{reasoning}\n{THINK_END}\n\n{shown['content']}"}

    def _render(self, shown: list[Message]) -> str:
        text = self._chat.render(replace(self._prompt, prompt=shown, tools=self._tools)).text
        return text.removesuffix(self._chat.suffix)

    def _extended(self, messages: Sequence[Message], shown: list[Message], text: str) -> list[int] | None:
        """None if history is rewritten. A template that only spaces the reply or its calls differently does not."""
        chat, place = self._chat, len(self._messages)
        if not (self._reply and messages[place + 1 :] and text.startswith(self._text)):
            return None
        if _gist(messages[place]) != _gist(self._reply.message):
            return None
        following = shown[place + 1] | {"content": "\ue000" + shown[place + 1]["content"]}
        altered = self._render([*shown[: place + 1], following, *shown[place + 2 :]])
        if (limit := shared_length(text, altered)) == len(text):
            return None
        turn = text[len(self._text) : limit]
        ends = "|".join(re.escape(chat.decode([id])) for id in chat.end_ids)
        closings = list(re.finditer(f"(?:{ends})(?!{END_MARK})", turn)) if ends else []
        if not (closings and self._is_kept_in(turn[: closings[-1].start()], self._reply)):
            return None
        rest = chat.encode(text[len(self._text) + closings[-1].start() :] + chat.suffix)
        return self._ids + (rest[1:] if self._ids[-1] in chat.end_ids else rest)

    def _is_kept_in(self, turn: str, reply: Reply) -> bool:
        message = self._chat.control_tokens.as_text(reply.message, but_thinking=True)
        closed = THINK_END if "reasoning_content" in message and THINK_END in reply.text else ""
        for piece in message.get("reasoning_content", ""), closed, message["content"]:
            if piece := piece.strip():
                _, found, turn = turn.partition(piece)
                if not found:
                    return False
        return True


def _gist(message: Message) -> tuple[object, ...]:
    texts = ((message.get(key) or "").strip() for key in ("content", "reasoning_content"))
    return message["role"], *texts, [call["function"] for call in message.get("tool_calls") or ()]


def _complaint(error: Exception) -> str:
    cause = error.__cause__ if isinstance(error.__cause__, json.JSONDecodeError) else error
    return f"{first_line(cause):.200}".encode(errors="replace").decode()
