"""The user's agent, as one episode's process holds it. It runs in a thread, while the sampler fetches its requests."""

import asyncio
import inspect
import os
import re
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NamedTuple

from ratchet.functions import UserFunction
from ratchet.generate.endpoint import Endpoint
from ratchet.generate.openai_api import MODEL, ChatRequest
from ratchet.records import Message, Row

OFFERED = ("base_url", "api_key", "model", "row", "messages")


class Returned(NamedTuple):
    value: Any


class Raised(NamedTuple):
    description: str
    is_a_refusal: bool
    """It is the client's error for status 400, which the agent has let through."""


class UserAgent:
    def __init__(self, location: str) -> None:
        self._function = UserFunction(location, OFFERED)
        self._events: SimpleQueue[tuple[ChatRequest | Returned | Raised, Future[Row]]] = SimpleQueue()
        self._answer: Future[Row] = Future()
        _warm_up_the_client()

    def start(self, row: Row, messages: list[Message]) -> None:
        for name in ("no_proxy", "NO_PROXY"):  # a proxy would get the key, and could not reach the address
            others = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
            os.environ[name] = others if others == "*" else f"{others},127.0.0.1".lstrip(",")
        endpoint = Endpoint(self._ask)
        offered = dict(zip(OFFERED, (endpoint.url, endpoint.key, MODEL, row, messages), strict=True))
        keywords = {name: offered[name] for name in self._function.keywords}
        threading.Thread(target=self._run, args=[keywords], daemon=True).start()

    def answer(self, body: Row) -> None:
        """To the request that `next` last gave."""
        self._answer.set_result(body)

    def next(self) -> ChatRequest | Returned | Raised:
        """Requests that are sent at once come one at a time."""
        event, self._answer = self._events.get()
        return event

    def _ask(self, request: ChatRequest) -> Row:
        self._events.put((request, answer := Future[Row]()))
        return answer.result()

    def _run(self, keywords: Row) -> None:
        ending: Returned | Raised
        try:
            result = self._function.call(**keywords)
            ending = Returned(asyncio.run(result) if inspect.iscoroutine(result) else result)
        except BaseException as error:
            ending = Raised(self._function.describe(error), _is_a_refusal(error))
        self._events.put((ending, Future()))


def _is_a_refusal(error: BaseException | None) -> bool:
    """Clients and frameworks have no class in common, but they all quote the status or the code."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_a_refusal, error.exceptions))
    quoted = r"\b400\b|max_turns_exceeded|context_length_exceeded"
    return error is not None and (bool(re.search(quoted, str(error))) or _is_a_refusal(error.__cause__))


def _warm_up_the_client() -> None:
    """`openai` imports most of itself at first use, which would be in every episode's fork. This sends nothing."""
    if openai := sys.modules.get("openai"):
        with suppress(Exception), openai.OpenAI(base_url="http://127.0.0.1", api_key="none") as client:
            _ = client.chat.completions
