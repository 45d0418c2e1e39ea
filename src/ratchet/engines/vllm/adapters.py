"""Whether a server may be given a LoRA adapter in place of the merged model.

vLLM skips without an error the parts of an adapter that it has no layer for. So that is tried, before any is trusted.
"""

from dataclasses import replace

from ratchet.engines.vllm.server import Server
from ratchet.errors import RatchetError
from ratchet.models.locate import ModelFolder
from ratchet.records import WeightsSeen

_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_MOST_MISSING = 0.2
"""Of what the decoy does to log-probs. Rounding in bfloat16 explains far less."""


def options_for(rank: int) -> list[str]:
    """Of `vllm serve`. Empty if it takes no adapter of this rank."""
    most = next((each for each in _RANKS if each >= rank), None)
    return ["--enable-lora", "--max-loras=1", f"--max-lora-rank={most}"] if most else []


def why_no_adapters(server: Server, start: ModelFolder, decoy: ModelFolder, probe: list[int]) -> str | None:
    """`decoy` is a strong random adapter, merged, and in its folder `adapter` alone. Both must answer alike."""
    try:
        server.load(start)
        plain = WeightsSeen(server.logprobs_of(probe))
        server.load(replace(decoy, path=decoy.path / "adapter", base=start))
        adapted = WeightsSeen(server.logprobs_of(probe))
    except RatchetError as error:
        return str(error)
    server.load(decoy)
    merged = WeightsSeen(server.logprobs_of(probe))
    if not adapted.gap(merged) < _MOST_MISSING * plain.gap(merged):
        return f"With an adapter, {server.name} does not answer as the merged model does."
    return None
