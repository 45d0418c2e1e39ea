"""Builds the engine that a recipe's `generate` section names."""

from pathlib import Path
from typing import Any

from ratchet.engines.protocol import TokenEngine
from ratchet.engines.transformers.engine import TransformersEngine
from ratchet.engines.vllm.attached import AttachedServer
from ratchet.engines.vllm.engine import VllmEngine
from ratchet.engines.vllm.managed import ManagedServer, worker_scratch
from ratchet.models.chat import ChatFormat
from ratchet.models.device import Placement
from ratchet.models.hybrid import warn_of_missing_kernels, warn_of_unlimited_sequences
from ratchet.models.load import require_language_model
from ratchet.recipe.generate import Generate


def build_engine(
    chat: ChatFormat,
    placement: Placement,
    scratch: Path | None = None,
    replicas: int = 1,
    sleeps: bool = True,
    gets_weights: bool = False,
    owner: str | None = None,
) -> TokenEngine:
    """For `chat`'s model and recipe, with no weights loaded. Messages name the `owner` of any model but the policy."""
    recipe, start, settings = chat.recipe, chat.model, chat.recipe.generate
    require_language_model(start, chat.config)
    concurrency = owner and f"the concurrency of {owner}"
    if settings.engine == "transformers":
        return TransformersEngine(None, chat, placement, recipe, concurrency or "generate.batch_size")
    concurrency = concurrency or "generate.vllm.concurrency"
    if settings.vllm.url:
        return VllmEngine([AttachedServer(settings.vllm, start, chat.probe(), gets_weights)], chat, concurrency)
    servers = [
        ManagedServer(recipe, start, placement, scratch or worker_scratch(), replica, sleeps, gets_weights, owner)
        for replica in range(replicas)
    ]
    return VllmEngine(servers, chat, concurrency)


def warn_if_hybrid(name: str, config: Any, settings: Generate, arguments_setting: str = "generate.vllm.args") -> None:
    if settings.engine == "transformers":
        warn_of_missing_kernels(name, config)
    elif not settings.vllm.url:
        warn_of_unlimited_sequences(name, config, settings.vllm.args, arguments_setting)
