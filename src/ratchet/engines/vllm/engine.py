"""The `vllm` engine: asks vLLM servers for completions, and checks what they give."""

import asyncio
import math
import threading
from collections.abc import Callable, Sequence

from cachetools import LRUCache, cached

from ratchet.engines.http import spawn
from ratchet.engines.protocol import Completion, Job, Request
from ratchet.engines.vllm.adapters import why_no_adapters
from ratchet.engines.vllm.pool import ServerPool, with_retries
from ratchet.engines.vllm.reload import EMPTY
from ratchet.engines.vllm.server import Server, ServerFault
from ratchet.errors import InputError, RatchetError, TransientError
from ratchet.models.chat import ChatFormat
from ratchet.models.locate import ModelFolder
from ratchet.models.pixels import data_url
from ratchet.recipe.generate import Sampling
from ratchet.records import Image, Row, WeightsSeen

LOWEST_TEMPERATURE = 0.01
"""vLLM raises any lower one, but for 0, to this."""
MOST_BANNED = 1024
"""On a GPU, vLLM takes a logit bias for no more ids."""


class VllmEngine(ServerPool[Request, Completion]):
    """Each answer is an HTTP request of its own, because vLLM would derive the seeds of a request's n answers."""

    def __init__(self, servers: Sequence[Server], chat: ChatFormat, concurrency_setting: str) -> None:
        super().__init__(servers, concurrency_setting)
        self._chat = chat
        self._server_of_group = LRUCache[int, Server](self.lookahead)
        self._processed_logprobs = True
        self._limit_context()

    def load(self, weights: ModelFolder) -> None:
        super().load(weights)
        self._limit_context()
        first, ids = self._servers[0], self._chat.probe()[:5]
        only = with_retries(first, lambda _: spawn(first.complete(ids, max_tokens=1, temperature=1, top_k=1)).result())
        [logprob] = only["logprobs"]["token_logprobs"]
        if logprob > 0:
            raise InputError(f"{first.name} gives logits for log-probs. Set its --logprobs-mode to processed_logprobs.")
        self._processed_logprobs = is_after_truncation(logprob)

    def why_no_adapters(self, decoy: ModelFolder) -> str | None:
        """The replicas are alike, so the first speaks for all. It is left with other weights."""
        self.load(self._chat.model)  # all start at once
        return why_no_adapters(self._servers[0], self._chat.model, decoy, self._chat.probe())

    def receivers(self) -> dict[str, int]:
        """By each server's identity, the number of its workers. That is 0 until `load` has started it."""
        return {server.identity: server.workers() for server in self._servers}

    def update(self, step: Callable[[Server], None]) -> None:
        """A step of a direct transfer, on all servers at once. None can be repeated by itself."""
        self.cancel()
        try:
            self._at_once(step)
        except ServerFault as fault:
            raise TransientError(str(fault)) from None

    def weights_seen(self) -> dict[str, WeightsSeen]:
        seen = {}

        def look(server: Server) -> None:
            checksums = {key: each for key, each in server.checksums().items() if each != EMPTY}
            seen[server.identity] = WeightsSeen(server.logprobs_of(self._chat.probe()), checksums)

        self._on_all(look)
        return seen

    def _start(self, jobs: list[Job[Request, Completion]]) -> None:
        if not self._in_flight:  # so no failed request would tell of a restart that lost the weights
            self._on_all(lambda server: server.recover())
        super()._start(jobs)

    def _choose_server(self, request: Request) -> Server:
        least_busy = super()._choose_server(request)
        return least_busy if request.group is None else self._server_of_group.setdefault(request.group, least_busy)

    async def _ask(self, server: Server, request: Request) -> Completion:
        sampling = request.sampling
        most = request.max_tokens or sampling.max_new_tokens
        # Every setting is given, so that none comes from the server's defaults or the model's generation config.
        parameters = {
            "seed": request.seed,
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
        choice = await self._without_padding(server, request, parameters)
        if choice["finish_reason"] not in ("stop", "length"):
            raise ServerFault(f"{server.name} ended an answer with '{choice['finish_reason']}'.")
        room = min(most, (server.context or 2**31) - len(request.token_ids))
        if choice["finish_reason"] == "length" and (found := len(choice["token_ids"])) < room:
            raise InputError(
                f"{server.name} cuts answers off at {found} tokens, though {most} were asked for. Take "
                "max_new_tokens out of its --generation-config or --override-generation-config."
            )
        logprobs = choice["logprobs"]["token_logprobs"] if self._logprobs_are_ours(sampling) else None
        return Completion(choice["token_ids"], logprobs, choice["finish_reason"])

    async def _without_padding(self, server: Server, request: Request, parameters: Row) -> Row:
        """An answer with no id that stands for no token. Those are rare, and a bias costs time, so it comes second."""
        padding, drawn = self._chat.vocabulary.padding, set[int]()
        while True:
            if rendered := request.with_images:
                ids = self._chat.text_ids(rendered)
                images = [await asyncio.to_thread(_content_part, image) for image in rendered.images]
                choice = await server.complete_with_images(ids, images, request.token_ids, parameters)
            else:
                choice = await server.complete(request.token_ids, None, **parameters)
            if not (found := padding.intersection(choice["token_ids"])):
                return choice
            if found <= drawn or len(drawn := drawn | found) > MOST_BANNED:
                raise RatchetError(
                    f"{server.name} keeps choosing ids that the tokenizer lacks, such as {min(found)}. Check that "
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


@cached(LRUCache(16), condition=threading.Condition())
def _content_part(image: Image) -> Row:
    """Encoded once for all answers to a prompt. By its `uuid` the server knows an image that it has processed."""
    return {"type": "image_url", "url": data_url(image.read()), "uuid": image.sha256}
