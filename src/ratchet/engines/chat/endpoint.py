"""The client of an OpenAI-compatible chat endpoint: keys, retries and refusals."""

import asyncio
import json
import logging
import math
import re
import time
from asyncio import sleep
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import httpx
import tenacity

from ratchet.engines.chat.replies import Reply, read_error, read_reply, retry_after
from ratchet.engines.http import HttpClient, HttpEngine, spawn
from ratchet.engines.shards import run_shards
from ratchet.errors import InputError, RatchetError, first_line
from ratchet.open_files import connections_that_fit
from ratchet.progress import SECONDS_BETWEEN_LINES
from ratchet.records import Message, Row

log = logging.getLogger(__name__)

ATTEMPTS = 8
_LONGEST_WAIT = 300
_ROUTE = "/chat/completions"
_TOO_LONG = re.compile(r"(?i)context.(length|window|size)|too (long|large)|maximum.{0,30}(length|tokens)|token count")


@dataclass(frozen=True)
class ChatRequest:
    """For one reply: not every endpoint takes `n`."""

    messages: list[Message]
    seed: int
    tools: list[Row] | None = None
    key: str = ""
    """The caller's name for it."""


TRIAL = ChatRequest([{"role": "user", "content": "Reply with the word OK, and nothing else."}], 0)


class ChatSettings(Protocol):
    """The keys of a recipe's section that names an endpoint. A judge's settings describe them."""

    model: str
    url: str | None
    block: str | None
    api_key_variable: str
    concurrency: int
    request_timeout: float
    max_new_tokens: int
    temperature: float | Literal["omit"] | None

    @property
    def api_key(self) -> str | None: ...

    @property
    def sampling_temperature(self) -> float: ...


class _Failure(Exception):
    def __init__(self, what: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(what)
        self.status, self.retry_after = status, retry_after


class _Fault(_Failure):
    """A request failed for a reason that may pass. There is no status if there was no answer."""


class _Rejected(_Failure):
    """The endpoint will not take this request. The status is 413 if that is for its length."""


class ChatEndpoint(HttpEngine[ChatRequest, Reply]):
    def __init__(self, settings: ChatSettings, role: str, fields: Row | None = None) -> None:
        """`role`, such as `judge`, is what messages call it. `fields` go into the body of every request."""
        super().__init__()
        self._settings, self._role, self._fields = settings, role, fields or {}
        self._key = settings.api_key
        url = httpx.URL(settings.url or "")
        url = url.copy_with(path=url.path.rstrip("/").removesuffix(_ROUTE) + _ROUTE)
        self._name = f"The {role} at {url}"
        self._http = HttpClient(str(url), self._key, httpx.create_ssl_context())
        concurrency = connections_that_fit(settings.concurrency, f"the {role}'s concurrency")
        self.lookahead, self._slots = 2 * concurrency, asyncio.Semaphore(concurrency)
        self._length_field = "max_tokens"
        self._left_out = {"temperature"} if settings.temperature == "omit" else set()
        self._tried = False
        self._unreported: _Fault | None = None
        self._next_report = 0.0

    def check(self) -> None:
        """Before any other request. One short trial finds a wrong address, key, model or setting."""
        while not self._tried:
            try:
                next(run_shards(self, [[TRIAL]]))
                self._tried = True
            except _Fault as fault:
                kind = InputError if fault.status in (None, 200) else RatchetError
                raise kind(f"{self._name} {fault}. Check that it is up, and the {self._role}'s url.") from None
            except _Rejected as rejection:
                if not self._adapt_to(str(rejection)):
                    raise InputError(f"{self._name} {rejection}. {self._advice(rejection)}") from None

    def _send(self, request: ChatRequest) -> Future[Reply]:
        return spawn(self._with_retries(request) if request is TRIAL else self._reply(request))

    def _step(self) -> None:
        super()._step()
        if self._unreported and self._sent and time.monotonic() > self._next_report:
            log.warning("%s %s. Trying again.", self._name, self._unreported)
            self._unreported, self._next_report = None, time.monotonic() + SECONDS_BETWEEN_LINES

    def _adapt_to(self, complaint: str) -> bool:
        """Endpoints disagree on three standard fields. Returns whether there is something new to try."""
        if "max_completion_tokens" in complaint and self._length_field == "max_tokens":
            self._length_field = "max_completion_tokens"
        elif "seed" in complaint and "seed" not in self._left_out:
            log.warning("%s takes no seed, so its replies may not be repeatable.", self._name)
            self._left_out.add("seed")
        elif "temperature" in complaint and "temperature" not in self._left_out and self._settings.temperature is None:
            log.warning("%s refuses the temperature and uses its own, so its replies may vary.", self._name)
            self._left_out.add("temperature")
        else:
            return False
        return True

    def _advice(self, rejection: _Rejected) -> str:
        """For a refusal of the trial, whose text is not to blame."""
        if rejection.status == 403:
            return f"Check that the key's account may use the model '{self._settings.model}'."
        if rejection.status == 413:
            return f"Lower the {self._role}'s max_new_tokens."
        if "temperature" in str(rejection) and "temperature" not in self._left_out:
            return f"Set the {self._role}'s temperature to omit."
        return f"Correct the {self._role}'s settings."

    async def _reply(self, request: ChatRequest) -> Reply:
        try:
            async with self._slots:
                try:
                    return await self._with_retries(request)
                except _Failure as failure:
                    return await self._find_blame(request, failure)
        except _Failure as failure:
            raise RatchetError(
                f"{self._name} has stopped working: it {failure}. Run again when it is back. If it is overloaded, "
                f"lower the {self._role}'s concurrency or raise its request_timeout."
            ) from None

    async def _find_blame(self, request: ChatRequest, failure: _Failure) -> Reply:
        """An outage must fail the stage, and one text that the endpoint cannot take must not fail every resume."""
        if isinstance(failure, _Rejected):
            await self._with_retries(TRIAL)  # an account that has run out of credit may be refused in the same way
            return Reply(failure=f"{'too_long' if failure.status == 413 else 'refused'}: the {self._role} {failure}")
        if failure.status not in (200, 500):
            raise failure
        await self._post(TRIAL)
        try:
            return await self._post(request)  # it may have come back just now
        except _Fault as again:
            if again.status != failure.status:
                raise
            return Reply(failure=f"error: the {self._role} works, but on this text it always {again}")

    async def _with_retries(self, request: ChatRequest) -> Reply:
        backoff = tenacity.wait_exponential_jitter(max=60)

        def pause(state: tenacity.RetryCallState) -> float:
            fault = state.outcome and state.outcome.exception()
            assert isinstance(fault, _Fault)
            self._unreported = fault
            # An address that has never answered is likelier wrong than busy.
            hurry = not self._tried and fault.status in (None, 200)
            return 0.25 if hurry else max(backoff(state), min(fault.retry_after, _LONGEST_WAIT))

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_Fault),
            stop=tenacity.stop_after_attempt(ATTEMPTS) | tenacity.stop_after_delay(math.inf if self._tried else 120),
            wait=pause,
            sleep=sleep,
            reraise=True,
        )
        return await retrying(self._post, request)

    async def _post(self, request: ChatRequest) -> Reply:
        settings = self._settings
        body = {
            "model": settings.model,
            "messages": request.messages,
            "temperature": settings.sampling_temperature,
            self._length_field: settings.max_new_tokens,
            "seed": request.seed % 2**31,  # some take no more than 32 bits
        }
        body = {key: value for key, value in body.items() if key not in self._left_out} | self._fields
        body |= {"tools": request.tools} if request.tools else {}
        timeout = httpx.Timeout(settings.request_timeout, connect=min(settings.request_timeout, 20))
        try:
            response = await self._http.request("POST", "", body, timeout)
        except httpx.HTTPError as error:
            raise _Fault(f"gave no answer: {self._without_key(first_line(error))}") from None
        if reply := read_reply(response):
            calls = json.loads(self._without_key(json.dumps(reply.tool_calls)))
            failure = reply.failure and self._without_key(reply.failure)
            return replace(reply, text=self._without_key(reply.text), tool_calls=calls, failure=failure)
        raise self._failure(response)

    def _failure(self, response: httpx.Response) -> Exception:
        status, text, code = read_error(response)
        settings, gist = self._settings, self._gist(text)
        if status < 300:
            return _Fault(f"sent no chat completion, but {gist}", 200)
        if status == 401 or (status == 403 and not self._key):  # its text may quote a part of the key
            place = f"the block '{settings.block}'" if settings.block else settings.api_key_variable
            refused = "the key" if self._key else "requests with no key"
            return InputError(f"{self._name} refuses {refused}. Put the right one in {place}.")
        what = f"answered {status}: {gist}"
        if status == 402 or code == "insufficient_quota":
            return InputError(f"{self._name} {what}.")
        if status == 413 or (status == 429 and "too large" in text.lower()):  # above a whole minute's allowance
            return _Rejected(what, 413)
        if status in (400, 403, 422, 451):  # OpenRouter moderates with 403
            return _Rejected(what, 413 if _TOO_LONG.search(gist) else status)
        if status in (408, 409, 429) or status >= 500:
            return _Fault(what, status, retry_after(response))
        return InputError(
            f"{self._name} {what}. Check that it has a model '{settings.model}', and the {self._role}'s url, which "
            "usually ends in /v1."
        )

    def _gist(self, text: str) -> str:
        words = self._without_key(text).split()[:100]
        if self._key and len(self._key) >= 8:  # providers quote a key by its ends
            words = ["***" if self._key[:8] in word or self._key[-4:] in word else word for word in words]
        return " ".join(words)[:300].rstrip(".") or "an empty body"

    def _without_key(self, text: str) -> str:
        # A server that needs no key is often given one like "x" or "1", which any reply might hold.
        return text.replace(self._key, "***") if self._key and len(self._key) >= 8 else text
