"""A judge's model behind an OpenAI-compatible endpoint."""

import logging
import math
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from time import sleep

import httpx
import tenacity

from ratchet.errors import InputError, RatchetError, first_line
from ratchet.open_files import connections_that_fit
from ratchet.progress import SECONDS_BETWEEN_LINES
from ratchet.recipe.rewards import JudgeReward
from ratchet.score.chat_replies import Complaint, read_complaint, read_reply, retry_after
from ratchet.score.conversation import Ask, Reply

log = logging.getLogger(__name__)

ATTEMPTS = 8
_LONGEST_WAIT = 300
_ROUTE = "/chat/completions"
_TRIAL = "Reply with the word OK, and nothing else."
_TOO_LONG = re.compile(r"(?i)context.(length|window|size)|too (long|large)|maximum.{0,30}(length|tokens)|token count")


class _Fault(Exception):
    """A request failed for a reason that may pass. There is no status if there was no answer."""

    def __init__(self, what: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(what)
        self.status = status
        self.retry_after = retry_after


class _Rejected(Exception):
    """The endpoint will not take this request."""

    def __init__(self, what: str, status: int, is_too_long: bool) -> None:
        super().__init__(what)
        self.status = status
        self.is_too_long = is_too_long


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
        self._concurrency = connections_that_fit(settings.concurrency, "the judge's concurrency")
        self._length_field = "max_tokens"
        self._left_out = {"temperature"} if settings.temperature == "omit" else set()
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
                        raise InputError(f"{self._name} {rejection}. {self._advice(rejection)}") from None

    def park(self) -> None: ...

    def reply(self, asks: Sequence[Ask]) -> Iterator[list[Reply]]:
        pool = ThreadPoolExecutor(self._concurrency)
        try:
            # A request for each vote: not every endpoint takes `n`.
            for votes in [[pool.submit(self._vote, ask.text, seed) for seed in ask.seeds] for ask in asks]:
                yield [self._await(vote) for vote in votes]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _adapt_to(self, complaint: str) -> bool:
        """Endpoints disagree on three standard fields. Returns whether there is something new to try."""
        if "max_completion_tokens" in complaint and self._length_field == "max_tokens":
            self._length_field = "max_completion_tokens"
        elif "seed" in complaint and "seed" not in self._left_out:
            log.warning("%s takes no seed, so its verdicts may not be repeatable.", self._name)
            self._left_out.add("seed")
        elif "temperature" in complaint and "temperature" not in self._left_out and self._settings.temperature is None:
            log.warning("%s refuses the temperature and uses its own, so its verdicts may vary.", self._name)
            self._left_out.add("temperature")
        else:
            return False
        return True

    def _advice(self, rejection: _Rejected) -> str:
        """For a refusal of the trial, whose text is not to blame."""
        if rejection.status == 403:
            return f"Check that the key's account may use the model '{self._settings.model}'."
        if rejection.is_too_long:
            return "Lower the reward's max_new_tokens."
        if "temperature" in str(rejection) and "temperature" not in self._left_out:
            return "Set the reward's temperature to omit."
        return "Correct the reward's settings."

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
            self._persistently(_TRIAL, 0)  # an account that has run out of credit may be refused in the same way
            return Reply(failure=f"{'too_long' if failure.is_too_long else 'refused'}: the judge {failure}")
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
            "seed": seed % 2**31,  # some take no more than 32 bits
        }
        try:
            response = self._client.post(self._url, json={key: body[key] for key in body if key not in self._left_out})
        except httpx.HTTPError as error:
            raise _Fault(f"gave no answer: {self._without_key(first_line(error))}") from None
        if reply := read_reply(response):
            return replace(reply, text=self._without_key(reply.text))
        raise self._failure(read_complaint(response), retry_after(response))

    def _failure(self, complaint: Complaint, seconds_to_wait: float) -> Exception:
        settings, status, gist = self._settings, complaint.status, self._gist(complaint.text)
        if status < 300:
            return _Fault(f"sent no chat completion, but {gist}", 200)
        if status == 401 or (status == 403 and not self._key):  # its text may quote a part of the key
            place = f"the block '{settings.block}'" if settings.block else settings.api_key_variable
            refused = "the key" if self._key else "requests with no key"
            return InputError(f"{self._name} refuses {refused}. Put the right one in {place}.")
        what = f"answered {status}: {gist}"
        if complaint.is_out_of_credit:
            return InputError(f"{self._name} {what}.")
        if complaint.is_too_large or status in (400, 403, 422, 451):  # OpenRouter moderates with 403
            return _Rejected(what, status, complaint.is_too_large or bool(_TOO_LONG.search(gist)))
        if status in (408, 409, 429) or status >= 500:
            return _Fault(what, status, seconds_to_wait)
        return InputError(
            f"{self._name} {what}. Check that it has a model '{settings.model}', and the reward's url, which usually "
            "ends in /v1."
        )

    def _gist(self, text: str) -> str:
        words = self._without_key(text).split()[:100]
        if self._key and len(self._key) >= 8:  # providers quote a key by its ends
            words = ["***" if self._key[:8] in word or self._key[-4:] in word else word for word in words]
        return " ".join(words)[:300].rstrip(".") or "an empty body"

    def _without_key(self, text: str) -> str:
        # A server that needs no key is often given one like "x" or "1", which any verdict might hold.
        return text.replace(self._key, "***") if self._key and len(self._key) >= 8 else text
