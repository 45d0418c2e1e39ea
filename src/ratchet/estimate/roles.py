"""What each role's processes hold, on their device and beside it."""

import re
from dataclasses import dataclass
from itertools import pairwise
from math import ceil

from ratchet.estimate.trainer import TrainerMemory, logit_bytes
from ratchet.estimate.work import Facts, Work, longest_reply, needs_pairs
from ratchet.history.measure import roles_of
from ratchet.models.machine import Shape
from ratchet.recipe import Recipe
from ratchet.recipe.hardware import Role
from ratchet.recipe.rewards import JudgeReward, ModelReward
from ratchet.recipe.weight_sync import sends_adapters
from ratchet.roles.teaching import distils, teacher_of
from ratchet.runtime.gpus import GpuAssignment
from ratchet.train.losses import needs_of

_VLLM_BATCH_TOKENS = 8192
_JUDGES_TEMPLATE_TOKENS = 200


@dataclass(frozen=True)
class Holder:
    """One model, in as many processes as it takes. Its sizes are of each."""

    role: Role
    processes: int
    peak: float
    weights: float
    parked: float
    """In host memory, while another role has its GPU."""
    is_vllm: bool = False
    """It then takes a set share of the GPU, and `peak` is the least that will do."""


def trainer_memory(recipe: Recipe, facts: Facts, work: Work, ranks: int, size: int, on_gpu: bool) -> TrainerMemory:
    train, sides = recipe.train, 2 if needs_pairs(recipe) else 1
    in_a_step = ceil(min(train.batch_size, work.examples) / ranks) * sides * work.tokens
    tokens = max(work.longest, min(train.micro_batch_tokens, ceil(in_a_step)))
    needs = needs_of(train)
    measures_margins = recipe.generate.by == "data" and sides == 2 and not needs.trains_reward_model
    has_reference = (needs.needs_reference and train.reference == "start") or measures_margins
    return TrainerMemory(train, facts.policy, size, ranks, tokens, on_gpu, has_reference)


def holders(recipe: Recipe, facts: Facts, work: Work, gpus: GpuAssignment, size: int, on_gpu: bool) -> list[Holder]:
    """All but the trainer."""
    generate, found = recipe.generate, []

    def vllm(role: Role, shape: Shape, arguments: list[str], split: int, copies: int = 1) -> Holder:
        """It refuses to start without room for one sequence of its greatest length."""
        length = _max_model_length(arguments) or shape.context
        cache = size * length * 2 * shape.layers * shape.keys * bool(shape.vocabulary)
        in_use = _forward(shape, size, _VLLM_BATCH_TOKENS) + 16 * 256 * shape.vocabulary
        weights, keeps_a_copy = size * shape.parameters / split, role != "sampler" or sends_adapters(recipe)
        return Holder(role, split * copies, weights + cache / split + in_use, weights, weights * keeps_a_copy, True)

    def embedded(role: Role, shape: Shape, in_use: float, split: int = 1, copies: int = 1) -> Holder:
        weights = size * shape.parameters / split
        return Holder(role, split * copies, weights + in_use, weights, weights)

    def decoding(shape: Shape, rows: int, sharing: int, prompt: float, reply: float) -> float:
        """Responses share their prompt's keys and values, and the room for their own grows by halves."""
        prompts, room = ceil(rows / sharing), 128.0
        while room < reply:
            room *= 1.5
        cache = size * 2 * shape.layers * shape.keys * (prompts * max(prompt, 128) + rows * room)
        return cache + max(_forward(shape, size, prompts * prompt), 16 * rows * shape.vocabulary)

    prompt, reply = facts.data.most_tokens, max(longest_reply(recipe), recipe.evaluate.max_new_tokens or 0)
    prompt = max(prompt, work.longest - reply) if generate.plays_episodes else prompt
    if "sampler" in roles_of(recipe) and generate.engine == "transformers":
        rows = min(generate.batch_size, generate.shard_size)
        in_use = decoding(facts.policy, rows, 1 if generate.plays_episodes else generate.n, prompt, reply)
        found.append(embedded("sampler", facts.policy, in_use, copies=gpus.replicas))
    elif "sampler" in roles_of(recipe) and not (generate.vllm.url or generate.vllm.block):
        replicas = generate.vllm.replicas or gpus.replicas
        found.append(vllm("sampler", facts.policy, generate.vllm.args, generate.vllm.tensor_parallel_size, replicas))

    if (teacher := teacher_of(recipe)) and not teacher.is_remote:
        shape, tokens = facts.others[teacher.model], max(recipe.train.micro_batch_tokens, work.longest)
        scoring = _forward(shape, size, tokens) + logit_bytes(shape, tokens, size, on_gpu)
        in_use = scoring if distils(recipe) else decoding(shape, teacher.at_once, generate.n, prompt, reply)
        served = vllm("teacher", shape, teacher.vllm_args, len(set(recipe.gpus.teacher or [0])))
        found.append(served if teacher.engine == "vllm" else embedded("teacher", shape, in_use))

    split = len(set(recipe.gpus.scorer or [0]))
    for reward in local_rewards(recipe):
        shape = facts.others[reward.model]
        if reward.engine == "vllm":
            found.append(vllm("scorer", shape, reward.vllm_args, split))
        elif isinstance(reward, JudgeReward):
            asked = work.longest + _JUDGES_TEMPLATE_TOKENS
            in_use = decoding(shape, reward.concurrency, reward.votes, asked, reward.max_new_tokens)
            found.append(embedded("scorer", shape, in_use))
        else:
            in_use = _forward(shape, size, max(reward.batch_tokens, work.longest))
            found.append(embedded("scorer", shape, in_use, split))
    return found


def local_rewards(recipe: Recipe) -> list[ModelReward | JudgeReward]:
    """Those with a model here. Equal ones share a worker."""
    rewards = {each.model_dump_json(): each for each in (*recipe.score.rewards, *recipe.evaluation_rewards)}
    return [each for each in rewards.values() if isinstance(each, ModelReward | JudgeReward) and each.needs_gpu]


def _forward(shape: Shape, size: int, tokens: float) -> float:
    """Without gradients, one layer's activations exist at a time."""
    return tokens * size * (4 * shape.hidden + 3 * shape.feed_forward)


def _max_model_length(arguments: list[str]) -> int | None:
    """The last that is given. vLLM also takes `32k`, and `auto` for as much as fits."""
    words = [part for word in arguments for part in word.split("=", 1)]
    given = [value for name, value in pairwise(words) if name.replace("_", "-") == "--max-model-len"]
    if not given:
        return None
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM]?)", given[-1])
    units = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
    return int(float(found[1]) * units[found[2]]) if found else 1
