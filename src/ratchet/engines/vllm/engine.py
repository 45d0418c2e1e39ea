"""Keeps vLLM servers full of requests, and hands back their answers shard by shard."""

import logging
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import tenacity
from cachetools import cached

from ratchet import progress
from ratchet.engines.protocol import Completion, Request
from ratchet.engines.vllm.server import Server, ServerFault
from ratchet.errors import InputError, RatchetError
from ratchet.models.chat import ChatFormat
from ratchet.models.locate import ModelFolder
from ratchet.models.pixels import data_url
from ratchet.open_files import connections_that_fit
from ratchet.recipe.generate import Sampling
from ratchet.records import Image, Row

log = logging.getLogger(__name__)
Result = TypeVar("Result")

ATTEMPTS = 5
SECONDS_BETWEEN_LOOKS = 5
LOWEST_TEMPERATURE = 0.01
"""vLLM raises any lower one, but for 0, to this."""
MOST_BANNED = 1024
"""On a GPU, vLLM takes a logit bias for no more ids."""


@dataclass(eq=False)
class _Job:
    """One answer. It has a request to itself, because vLLM would derive the seeds of a request's n answers."""

    server: Server
    request: Request
    images: Callable[[], list[Row]]
    """Encoded when first needed, and once for all answers to a prompt."""
    seed: int
    completion: Completion | None = None
    failures: int = 0


class VllmEngine:
    def __init__(self, servers: Sequence[Server], chat: ChatFormat, setting: str = "generate.vllm.concurrency") -> None:
        self._servers = servers
        self._chat = chat
        self._concurrency = connections_that_fit(servers[0].settings.concurrency, setting, len(servers))
        self._pools = {server: ThreadPoolExecutor(self._concurrency) for server in servers}
        self._processed_logprobs = True
        self._limit_context()

    def load(self, weights: ModelFolder) -> None:
        self._on_all(lambda server: server.load(weights))
        self._limit_context()
        first = self._servers[0]
        only = persistently(first, first.complete, self._chat.probe()[:5], max_tokens=1, temperature=1, top_k=1)
        [logprob] = only["logprobs"]["token_logprobs"]
        if logprob > 0:
            raise InputError(f"{first.name} gives logits for log-probs. Set its --logprobs-mode to processed_logprobs.")
        self._processed_logprobs = is_after_truncation(logprob)

    def park(self) -> None:
        for server in self._servers:
            server.park()

    def unpark(self) -> None:
        for server in self._servers:
            persistently(server, server.unpark)

    def close(self) -> None:
        for server in self._servers:
            server.close()

    def complete(self, shards: Iterable[Sequence[Request]], sampling: Sampling) -> Iterator[list[list[Completion]]]:
        flight = _Flight(self._pools, lambda job: self._ask(job, sampling))
        waiting = iter(shards)
        window: deque[list[list[_Job]]] = deque()
        try:
            while True:
                # Twice what the servers take, so that they stay full while a finished shard is being stored.
                while len(flight) < 2 * self._concurrency * len(self._servers):
                    if (requests := next(waiting, None)) is None:
                        break
                    if flight.is_idle:  # so no failed request would tell of a restart, and of the weights it lost
                        self._on_all(lambda server: server.recover())
                    window.append([flight.add(request) for request in requests])
                if not window:
                    return
                if all(job.completion for group in window[0] for job in group):
                    yield [[job.completion for job in group if job.completion] for group in window.popleft()]
                else:
                    flight.land_one()
        finally:
            flight.cancel()

    def _on_all(self, call: Callable[[Server], None]) -> None:
        """At the same time, since starting, loading and checksums each take a large model long."""
        with ThreadPoolExecutor(len(self._servers)) as threads:
            for future in [threads.submit(persistently, server, call, server) for server in self._servers]:
                future.result()

    def _ask(self, job: _Job, sampling: Sampling) -> Completion:
        most = job.request.max_tokens or sampling.max_new_tokens
        # Every setting is given, so that none comes from the server's defaults or the model's generation config.
        parameters = {
            "seed": job.seed,
            "max_tokens": most,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or 0,
            "min_p": 0,
            "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "stop": sampling.stop,
            "stop_token_ids": self._chat.end_ids,
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
        }
        choice = self._without_padding(job, parameters)
        if choice["finish_reason"] not in ("stop", "length"):
            raise ServerFault(f"{job.server.name} ended an answer with '{choice['finish_reason']}'.")
        room = min(most, (job.server.context or 2**31) - len(job.request.token_ids))
        if choice["finish_reason"] == "length" and (found := len(choice["token_ids"])) < room:
            raise InputError(
                f"{job.server.name} cuts answers off at {found} tokens, though {most} were asked for. Take "
                "max_new_tokens out of its --generation-config or --override-generation-config."
            )
        logprobs = choice["logprobs"]["token_logprobs"] if self._logprobs_are_ours(sampling) else None
        return Completion(choice["token_ids"], logprobs, choice["finish_reason"])

    def _without_padding(self, job: _Job, parameters: Row) -> Row:
        """An answer with no id that stands for no token. Those are rare, and a bias costs time, so it comes second."""
        padding, drawn = self._chat.vocabulary.padding, set[int]()
        while True:
            if rendered := job.request.with_images:
                ids = self._chat.text_ids(rendered)
                choice = job.server.complete_with_images(ids, job.images(), job.request.token_ids, parameters)
            else:
                choice = job.server.complete(job.request.token_ids, None, **parameters)
            if not (found := padding.intersection(choice["token_ids"])):
                return choice
            if found <= drawn or len(drawn := drawn | found) > MOST_BANNED:
                raise RatchetError(
                    f"{job.server.name} keeps choosing ids that the tokenizer lacks, such as {min(found)}. Check that "
                    "the tokenizer is the model's own, or set generate.engine to transformers."
                )
            banned = [*drawn, *sorted(padding - drawn)][:MOST_BANNED]
            parameters = parameters | {"logit_bias": dict.fromkeys(banned, -100)}

    def _logprobs_are_ours(self, sampling: Sampling) -> bool:
        """vLLM gives them before temperature or after everything. Neither is always after temperature alone."""
        if not self._processed_logprobs:
            return sampling.temperature in (0, 1)
        truncated = sampling.temperature and (sampling.top_k or sampling.top_p < 1)
        return sampling.repetition_penalty == 1 and not (truncated or 0 < sampling.temperature < LOWEST_TEMPERATURE)

    def _limit_context(self) -> None:
        self._chat.context = min([self._chat.context, *(server.context for server in self._servers if server.context)])


def is_after_truncation(logprob: float) -> bool:
    """Of a token sampled with top-k 1. It is then certain, or one of a few with equal logits, which vLLM may keep."""
    return logprob == 0 or any(math.isclose(logprob, -math.log(tied), abs_tol=1e-6) for tied in (2, 3, 4))


class _Flight:
    """The jobs that have been sent and have no answer yet."""

    def __init__(self, pools: dict[Server, ThreadPoolExecutor], ask: Callable[[_Job], Completion]) -> None:
        self._pools = pools
        self._ask = ask
        self._jobs: dict[Future[Completion], _Job] = {}
        self._landed: SimpleQueue[Future[Completion]] = SimpleQueue()
        self._load = Counter[Server]()

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def is_idle(self) -> bool:
        return all(future.done() for future in self._jobs)

    def add(self, request: Request) -> list[_Job]:
        """A prompt's answers all go to the least busy server, whose prefix cache then computes it once."""
        server = min(self._pools, key=self._load.__getitem__)
        images = request.with_images.images if request.with_images else []
        parts = cached({}, condition=threading.Condition())(partial(_content_parts, images))
        return [self._send(_Job(server, request, parts, seed)) for seed in request.seeds]

    def land_one(self) -> None:
        """Wait for an answer. After a failure, let the rest land, mend the servers, and send again what is missing.

        No request is retried by itself: a server that has restarted meanwhile would answer from the wrong weights.
        """
        job, fault = self._land()
        if fault is None:
            return
        self.cancel()
        missing = [job, *(each for each, _ in [self._land() for _ in range(len(self))] if not each.completion)]
        if any(each.failures >= ATTEMPTS for each in missing):
            raise RatchetError(f"{fault} It has failed {ATTEMPTS} times on one answer.")
        log.warning("%s Asking again for %d answers.", fault, len(missing))
        time.sleep(2 ** (job.failures - 1))
        for server in {each.server for each in missing}:
            persistently(server, server.recover)
        for each in missing:
            self._send(each)

    def _land(self) -> tuple[_Job, ServerFault | None]:
        future = self._wait()
        job = self._jobs.pop(future)
        self._load[job.server] -= 1
        if not future.cancelled():
            try:
                job.completion = future.result()
            except ServerFault as fault:
                job.failures += 1
                return job, fault
            progress.advance()
        return job, None

    def _wait(self) -> Future[Completion]:
        """Long answers land late, so meanwhile the servers' counters are the sign of progress."""
        before: list[float | None] = []
        while True:
            with suppress(Empty):
                return self._landed.get(timeout=SECONDS_BETWEEN_LOOKS)
            now = [server.tokens_so_far() for server in self._pools]
            if any(old is not None and new is not None and new != old for old, new in zip(before, now, strict=False)):
                progress.pulse()
            before = now

    def cancel(self) -> None:
        for future in self._jobs:
            future.cancel()

    def _send(self, job: _Job) -> _Job:
        future = self._pools[job.server].submit(self._ask, job)
        self._jobs[future] = job
        self._load[job.server] += 1
        future.add_done_callback(self._landed.put)
        return job


def _content_parts(images: Sequence[Image]) -> list[Row]:
    """By its `uuid` the server knows an image that it has processed already."""
    return [{"type": "image_url", "url": data_url(image.read()), "uuid": image.sha256} for image in images]


def persistently(server: Server, call: Callable[..., Result], *arguments: Any, **keywords: Any) -> Result:
    """Make a call, and again after mending the server if it fails."""
    for attempt in tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(ServerFault),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=tenacity.wait_exponential(),
        reraise=True,
    ):
        with attempt:
            if attempt.retry_state.attempt_number > 1:
                server.recover()
            result = call(*arguments, **keywords)
    return result
