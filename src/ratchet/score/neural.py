"""What a local judge and a reward model share: their engine's settings, and their devices."""

import torch

from ratchet.models.device import Placement
from ratchet.recipe import Recipe
from ratchet.recipe.data import Data
from ratchet.recipe.generate import Generate
from ratchet.recipe.hardware import Vllm
from ratchet.recipe.rewards import ModelReward, NeuralReward

ARGUMENTS_SETTING = "the reward's vllm_args"


def engine_recipe(settings: NeuralReward, recipe: Recipe, gpus: int) -> Recipe:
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
    if isinstance(settings, ModelReward) and settings.is_remote:
        vllm.served_model = settings.served_model
        vllm.attach(settings.url or "", settings.api_key)
    engine = "vllm" if settings.is_remote else settings.engine
    generate = Generate(engine=engine, vllm=vllm, batch_size=settings.concurrency)
    return recipe.model_copy(update={"data": Data(), "generate": generate})


def scorer_devices(recipe: Recipe, placement: Placement) -> list[torch.device]:
    """The worker sees the scorer's GPUs alone, numbered from 0."""
    if placement.device.type != "cuda" or not recipe.gpus.scorer:
        return [placement.device]
    count = min(len(set(recipe.gpus.scorer)), torch.cuda.device_count())
    return [torch.device("cuda", index) for index in range(count)]
