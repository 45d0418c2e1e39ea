"""Reads what an OpenAI-compatible endpoint answers, in its providers' dialects."""

import json
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from ratchet.records import Row

# Finish reasons. Gemini adds its own to OpenAI's, as in "content_filter: SAFETY", and gateways pass those on bare.
_FILTERED = re.compile(r"(?i)content_filter|safety|recitation|blocklist|prohibited_content|spii|refusal|guardrail")
_CUT_OFF = ("length", "model_length", "max_tokens")
_BROKEN_OFF = ("error", "insufficient_system_resource")


@dataclass(frozen=True)
class Reply:
    text: str = ""
    cut_off: bool = False
    failure: str | None = None
    """Why this request can get no reply, as `reason: detail`. A fault that may pass is raised instead."""
    tool_calls: list[Row] = field(default_factory=list)
    """As chat templates take them."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    """As the model's provider counts them, reasoning included. Both are 0 if it does not say."""


def read_reply(response: httpx.Response) -> Reply | None:
    """None if it holds no whole chat completion."""
    if response.is_success:
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            body = response.json()
            return (reply := _read_choice(body["choices"][0])) and _with_usage(reply, body.get("usage"))
    return None


def _read_choice(choice: Any) -> Reply | None:
    ending = choice.get("finish_reason") or ""
    message = choice.get("message") or {}
    if _FILTERED.match(ending) or message.get("refusal"):
        return Reply(failure=f"refused: the model declined to read this text (finish_reason {ending!a:.60})")
    is_cut_off = ending.lower() in _CUT_OFF  # there may be no message, if all its tokens went into reasoning
    if ending in _BROKEN_OFF or not (message or is_cut_off):
        return None
    text = message.get("content") or ""
    if isinstance(text, list):
        text = "".join(part.get("text", "") for part in text)
    if thought := message.get("reasoning_content") or message.get("reasoning"):
        text = f"<think>{thought}</think>{text}"
    try:
        calls = list(map(_tool_call, message.get("tool_calls") or ()))
    except (ValueError, LookupError, TypeError):  # asking again would only be paid for again
        return Reply(failure="bad_tool_call: it made a call whose arguments are no JSON object")
    return Reply(_storable(text), is_cut_off, tool_calls=calls)


def _tool_call(call: Any) -> Row:
    name, arguments = call["function"]["name"], call["function"]["arguments"] or {}
    function = {"name": name, "arguments": {**(json.loads(arguments) if isinstance(arguments, str) else arguments)}}
    return {"type": "function", "function": json.loads(_storable(json.dumps(function, ensure_ascii=False)))}


def _with_usage(reply: Reply, usage: Any) -> Reply:
    """Gemini leaves reasoning out of `completion_tokens`, but not out of the total."""
    counts = {name: count for name, count in usage.items() if type(count) is int} if isinstance(usage, dict) else {}
    prompt = counts.get("prompt_tokens", 0)
    completion = max(counts.get("completion_tokens", 0), counts.get("total_tokens", 0) - prompt)
    return replace(reply, prompt_tokens=prompt, completion_tokens=completion)


def read_error(response: httpx.Response) -> tuple[int, str, object]:
    """Its status, its message, and the provider's code for it."""
    with suppress(ValueError, LookupError, TypeError):
        body = response.json()
        error = (body[0] if isinstance(body, list) else body)["error"]  # Gemini's is in a list
        text, code = _storable(str(error["message"])), error.get("code")
        is_its_status = response.is_success and code in range(400, 600)  # OpenRouter has sent 200 by then
        return code if is_its_status else response.status_code, text, code
    return response.status_code, response.text, None


def retry_after(response: httpx.Response) -> float:
    """The header holds seconds or a date."""
    given = response.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", given):
        return float(given)
    with suppress(ValueError):
        return parsedate_to_datetime(given).timestamp() - time.time()
    return 0


def _storable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no table can store."""
    return text.encode(errors="replace").decode()
