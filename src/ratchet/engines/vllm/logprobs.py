"""Asks a vLLM server for the log-probs of given tokens."""

from ratchet.engines.vllm.pool import ServerPool
from ratchet.engines.vllm.server import Server
from ratchet.errors import InputError


class LogprobsEngine(ServerPool[list[int], list[float]]):
    """Gives those of each token after the first, at temperature 1."""

    async def _ask(self, server: Server, request: list[int]) -> list[float]:
        logprobs = await server.prompt_logprobs(request)
        if max(logprobs) > 0:
            raise InputError(f"{server.name} gives logits for log-probs. Restart it without --logprobs-mode.")
        return logprobs
