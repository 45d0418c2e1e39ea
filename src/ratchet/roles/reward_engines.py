"""Where a judge or a reward model computes: in its worker, or in a vLLM server."""

import atexit
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ratchet.engines.embedded import EmbeddedEngine
from ratchet.engines.protocol import Engine
from ratchet.engines.vllm.attached import AttachedServer
from ratchet.engines.vllm.engine import VllmEngine
from ratchet.engines.vllm.managed import ManagedServer
from ratchet.errors import InputError
from ratchet.models.chat import ChatFormat
from ratchet.models.device import Placement, choose_placement
from ratchet.models.hybrid import warn_of_missing_kernels, warn_of_unlimited_sequences
from ratchet.models.load import require_language_model
from ratchet.models.locate import ModelFolder
from ratchet.recipe import Recipe
from ratchet.recipe.data import Data
from ratchet.recipe.generate import Generate
from ratchet.recipe.hardware import Vllm
from ratchet.recipe.rewards import JudgeReward, ModelReward, NeuralReward
from ratchet.roles.served_network import PoolingServer, ServedNetwork
from ratchet.score.checkpoint import Checkpoint
from ratchet.score.embedded import EmbeddedNetwork
from ratchet.score.local_judge import LocalRespondent
from ratchet.score.model import Network
from ratchet.workers.lifetime import scratch_folder


def local_respondent(settings: JudgeReward, folder: ModelFolder, recipe: Recipe) -> LocalRespondent:
    placement = choose_placement(recipe)
    own = own_recipe(settings, recipe, len(_devices(recipe, placement)))
    chat = ChatFormat(folder, own)
    require_language_model(folder, chat.config)
    _warn_if_hybrid(settings, folder, chat.config)
    engine: Engine
    if settings.engine == "vllm":
        server = ManagedServer(own, folder, placement, _scratch(), replica=0, sleeps=True)
        server.name = f"vLLM for the reward '{settings.name}'"
        engine = VllmEngine([server], chat, "the judge's concurrency")
    else:
        engine = EmbeddedEngine(None, chat, placement, own, batch_setting="the judge's concurrency")
    return LocalRespondent(settings, folder, engine, chat)


def network(settings: ModelReward, checkpoint: Checkpoint, recipe: Recipe) -> Network:
    placement, folder, tokenizer = choose_placement(recipe), checkpoint.folder, checkpoint.tokenizer
    devices = _devices(recipe, placement)
    _warn_if_hybrid(settings, folder, checkpoint.config)
    if settings.engine == "transformers" and not settings.is_remote:
        return EmbeddedNetwork(checkpoint, devices, placement.dtype, settings.batch_tokens)
    reads_pairs = settings.reads == "conversation" and not tokenizer.chat_template and tokenizer.sep_token
    if reads_pairs and any(tokenizer("a", "b").get("token_type_ids", ())):
        raise InputError(
            f"{folder.name} reads a pair of texts with token types, which vLLM's /classify does not take. Set the "
            "reward's engine to transformers, and give no url."
        )
    own = own_recipe(settings, recipe, len(devices))
    if settings.is_remote:
        vllm = own.generate.vllm.model_copy(update={"served_model": settings.served_model})
        vllm.attach(settings.url or "", settings.api_key)
        return ServedNetwork(AttachedServer(vllm, folder, [], gets_weights=False, section="the reward's "), checkpoint)
    scratch = _scratch()
    view = replace(folder, path=scratch / "model")
    server = PoolingServer(own, view, placement, scratch, replica=0, sleeps=True)
    server.name = f"vLLM for the reward '{settings.name}'"
    return ServedNetwork(server, checkpoint, view)


def own_recipe(settings: NeuralReward, recipe: Recipe, gpus: int) -> Recipe:
    """The recipe as an engine should see it. Of the policy's settings, only those about this machine carry over."""
    policy = recipe.generate.vllm
    rewards = [*recipe.score.rewards, *recipe.evaluation_rewards]
    neighbours = {reward.model_dump_json() for reward in rewards if reward.needs_gpu}  # they share one turn
    is_pooling = isinstance(settings, ModelReward)
    vllm = Vllm(
        command=policy.command,
        start_timeout=policy.start_timeout,
        gpu_memory_utilization=policy.gpu_memory_utilization / max(len(neighbours), 1),
        tensor_parallel_size=gpus,
        prefix_caching=not is_pooling,  # an encoder has no prefixes to share
        args=["--runner=pooling"] * is_pooling + settings.vllm_args,
        api_key_variable=settings.api_key_variable,
        concurrency=settings.concurrency,
        request_timeout=settings.request_timeout,
    )
    return recipe.model_copy(update={"data": Data(), "generate": Generate(vllm=vllm, batch_size=settings.concurrency)})


def _warn_if_hybrid(settings: NeuralReward, folder: ModelFolder, config: Any) -> None:
    if settings.is_remote:
        return
    if settings.engine == "vllm":
        warn_of_unlimited_sequences(folder.name, config, settings.vllm_args, "the reward's vllm_args")
    else:
        warn_of_missing_kernels(folder.name, config)


def _devices(recipe: Recipe, placement: Placement) -> list[torch.device]:
    """The worker sees the scorer's GPUs alone, numbered from 0."""
    if placement.device.type != "cuda" or not recipe.gpus.scorer:
        return [placement.device]
    return [
        torch.device("cuda", index) for index in range(min(len(set(recipe.gpus.scorer)), torch.cuda.device_count()))
    ]


def _scratch() -> Path:
    """A folder for as long as this worker lives."""
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(scratch_folder())
