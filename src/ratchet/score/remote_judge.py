"""A judge's model behind an OpenAI-compatible endpoint."""

import logging
import math
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import sleep
from typing import Any

import httpx
import tenacity

from ratchet.errors import InputError, RatchetError, first_line
from ratchet.progress import SECONDS_BETWEEN_LINES
from ratchet.recipe.rewards import JudgeReward
from ratchet.score.conversation import Ask, Reply

log = logging.getLogger(__name__)

ATTEMPTS = 8
_LONGEST_WAIT = 300
_ROUTE = "/chat/completions"
_TRIAL = "Reply with the word OK, and nothing else."
_TOO_LONG = re.compile(r"context.(length|window|size)|too (long|large)|maximum.{0,30}(length|tokens)", re.IGNORECASE)


class _Fault(Exception):
    """A request failed for a reason that may pass. There is no status if there was no answer."""

    def __init__(self, what: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(what)
        self.status = status
        self.retry_after = retry_after


class _Rejected(Exception):
    """The endpoint will not take this request."""


class RemoteRespondent:
    def __init__(self, settings: JudgeReward) -> None:
        self._settings = settings
        self._key = settings.api_key
        url = httpx.URL(settings.url or "")
        self._url = url.copy_with(path=url.path.rstrip("/").removesuffix(_ROUTE) + _ROUTE)
        self._name = f"The judge at {self._url}"
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(settings.request_timeout, connect=min(settings.request_timeout, 20)),
            # Servers close idle connections after a few seconds, and a request sent just then would be lost.
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
        )
        self._length_field, self._sends_seed = "max_tokens", True
        self._tried = False
        self._unreported: _Fault | None = None
        self._next_report = 0.0

    def prepare(self, weights: bool) -> None:
        """One short request finds a wrong address, key, model or setting."""
        with ThreadPoolExecutor(1) as pool:
            while not self._tried:
                try:
                    self._await(pool.submit(self._persistently, _TRIAL, 0))
                    self._tried = True
                except _Fault as fault:
                    kind = InputError if fault.status in (None, 200) else RatchetError
                    raise kind(f"{self._name} {fault}. Check that it is up, and the reward's url.") from None
                except _Rejected as rejection:
                    if not self._adapt_to(str(rejection)):
                        raise InputError(f"{self._name} {rejection}. Correct the reward's settings.") from None

    def park(self) -> None: ...

    def reply(self, asks: Sequence[Ask]) -> Iterator[list[Reply]]:
        pool = ThreadPoolExecutor(self._settings.concurrency)
        try:
            # A request for each vote: not every endpoint takes `n`.
            for votes in [[pool.submit(self._vote, ask.text, seed) for seed in ask.seeds] for ask in asks]:
                yield [self._await(vote) for vote in votes]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _adapt_to(self, complaint: str) -> bool:
        """Endpoints disagree on two standard fields. Returns whether there is something new to try."""
        if "max_completion_tokens" in complaint and self._length_field == "max_tokens":
            self._length_field = "max_completion_tokens"
        elif "seed" in complaint and self._sends_seed:
            log.warning("%s takes no seed, so its verdicts may not be repeatable.", self._name)
            self._sends_seed = False
        else:
            return False
        return True

    def _await(self, future: Future[Reply]) -> Reply:
        """Retries are reported from here, because only one thread may write to a worker's parent."""
        while True:
            done = wait([future], timeout=1).done
            if self._unreported and time.monotonic() > self._next_report and not done:
                log.warning("%s %s. Trying again.", self._name, self._unreported)
                self._unreported, self._next_report = None, time.monotonic() + SECONDS_BETWEEN_LINES
            if done:
                return future.result()

    def _vote(self, text: str, seed: int) -> Reply:
        try:
            try:
                return self._persistently(text, seed)
            except (_Fault, _Rejected) as failure:
                return self._find_blame(text, seed, failure)
        except (_Fault, _Rejected) as failure:
            raise RatchetError(
                f"{self._name} has stopped working: it {failure}. Run again when it is back. If it is overloaded, "
                "lower the reward's concurrency or raise its request_timeout."
            ) from None

    def _find_blame(self, text: str, seed: int, failure: _Fault | _Rejected) -> Reply:
        """An outage must fail the stage, and one text that the endpoint cannot take must not fail every resume."""
        if isinstance(failure, _Rejected):
            if _TOO_LONG.search(str(failure)):
                return Reply(failure=f"too_long: the judge {failure}")
            self._persistently(_TRIAL, 0)  # an account that has run out of credit may be refused in the same way
            return Reply(failure=f"refused: the judge {failure}")
        if failure.status not in (200, 500):
            raise failure
        self._request(_TRIAL, 0)
        try:
            return self._request(text, seed)  # it may have come back just now
        except _Fault as again:
            if again.status != failure.status:
                raise
            return Reply(failure=f"error: the judge works, but on this answer it always {again}")

    def _persistently(self, text: str, seed: int) -> Reply:
        backoff = tenacity.wait_exponential_jitter(max=60)

        def pause(state: tenacity.RetryCallState) -> float:
            fault = state.outcome and state.outcome.exception()
            assert isinstance(fault, _Fault)
            self._unreported = fault
            # An address that has never answered is likelier wrong than busy.
            hurry = not self._tried and fault.status in (None, 200)
            return 0.25 if hurry else max(backoff(state), min(fault.retry_after, _LONGEST_WAIT))

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Fault),
            stop=tenacity.stop_after_attempt(ATTEMPTS) | tenacity.stop_after_delay(math.inf if self._tried else 120),
            wait=pause,
            sleep=sleep,
            reraise=True,
        )
        return retrying(self._request, text, seed)

    def _request(self, text: str, seed: int) -> Reply:
        settings = self._settings
        body = {
            "model": settings.model,
            "messages": [{"role": "user", "content": text}],
            "temperature": settings.sampling_temperature,
            self._length_field: settings.max_new_tokens,
        } | ({"seed": seed % 2**31} if self._sends_seed else {})  # some take no more than 32 bits
        try:
            response = self._client.post(self._url, json=body)
        except httpx.HTTPError as error:
            raise _Fault(f"gave no answer: {self._without_key(first_line(error))}") from None
        status = response.status_code
        if response.is_success:
            with suppress(ValueError, LookupError, TypeError, AttributeError):
                return self._parse(response.json()["choices"][0])
            raise _Fault(f"sent no chat completion, but {self._gist(response)}", 200)
        if status in (401, 403):  # its text may quote a part of the key
            place = f"the block '{settings.block}'" if settings.block else settings.api_key_variable
            refused = "the key" if self._key else "requests with no key"
            raise InputError(f"{self._name} refuses {refused}. Put the right one in {place}.")
        what = f"answered {status}: {self._gist(response)}"
        if status in (408, 409, 429) or response.is_server_error:
            raise _Fault(what, status, _retry_after(response))
        if status in (400, 413, 422):
            raise _Rejected(what)
        advice = f"Check that it has a model '{settings.model}', and the reward's url, which usually ends in /v1."
        raise InputError(f"{self._name} {what}. {'' if status == 402 else advice}".rstrip())

    def _parse(self, choice: Any) -> Reply:
        message = choice["message"]
        text = message.get("content") or ""
        if isinstance(text, list):
            text = "".join(part.get("text", "") for part in text)
        if thought := message.get("reasoning_content") or message.get("reasoning"):
            text = f"<think>{thought}</think>{text}"
        if choice.get("finish_reason") == "content_filter" or message.get("refusal"):
            return Reply(failure="refused: the judge declined to read this answer")
        # JSON can spell half of a surrogate pair, which no table can store.
        return Reply(self._without_key(text).encode(errors="replace").decode(), choice.get("finish_reason") == "length")

    def _gist(self, response: httpx.Response) -> str:
        text = response.text
        with suppress(ValueError, LookupError, TypeError):
            text = str(response.json()["error"]["message"])
        return " ".join(self._without_key(text).split())[:300].rstrip(".") or "an empty body"

    def _without_key(self, text: str) -> str:
        # A server that needs no key is often given one like "x" or "1", which any verdict might hold.
        return text.replace(self._key, "***") if self._key and len(self._key) >= 8 else text


def _retry_after(response: httpx.Response) -> float:
    """The header holds seconds or a date."""
    given = response.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", given):
        return float(given)
    with suppress(ValueError):
        return parsedate_to_datetime(given).timestamp() - time.time()
    return 0
