"""Sizes that cannot work. A run that has begun is not held to them, so the settings' own types do not state them."""

from collections.abc import Iterator

from ratchet.errors import InputError
from ratchet.recipe.rewards import JudgeReward, NeuralReward
from ratchet.recipe.sections import Recipe

ANSWERS_TO_A_PROMPT = 2**14
"""They are sampled, scored and stored together."""
ROWS_IN_AN_ITERATION = 10_000_000
"""The flow and every rank hold them in memory."""
EPOCHS = 10_000
LORA_RANK = 2**14
REQUESTS_IN_FLIGHT = 2**14
WORKERS_ON_A_MACHINE = 64
WORKERS_ON_A_CLUSTER = 4096


def require_workable_sizes(recipe: Recipe, is_loop: bool = True) -> None:
    """A single stage streams its rows, and has no iterations."""
    for what, size, limit in [*_sizes(recipe), *(_sizes_of_an_iteration(recipe) if is_loop else ())]:
        if size and size > limit:
            raise InputError(f"{what} is {size:,}, and the limit is {limit:,}. Lower it.")


def _sizes(recipe: Recipe) -> Iterator[tuple[str, int | None, int]]:
    generate, train = recipe.generate, recipe.train
    workers = WORKERS_ON_A_CLUSTER if recipe.ray.address else WORKERS_ON_A_MACHINE
    yield "generate.n", generate.n, ANSWERS_TO_A_PROMPT
    if generate.adaptive:
        yield "generate.adaptive.max_answers", generate.adaptive.max_answers, ANSWERS_TO_A_PROMPT
    yield "evaluate.n" if recipe.evaluate.n else "evaluate.pass_at", recipe.evaluate.answers, ANSWERS_TO_A_PROMPT
    yield "train.epochs", train.epochs, EPOCHS
    yield "train.lora.rank", train.lora.rank if train.lora else 0, LORA_RANK
    yield "train.processes", train.processes, workers
    yield "ray.samplers", recipe.ray.samplers, WORKERS_ON_A_CLUSTER
    yield "generate.vllm.replicas", generate.vllm.replicas, workers
    yield "generate.vllm.tensor_parallel_size", generate.vllm.tensor_parallel_size, WORKERS_ON_A_MACHINE
    yield "generate.vllm.concurrency", generate.vllm.concurrency, REQUESTS_IN_FLIGHT
    for reward in [*recipe.score.rewards, *recipe.evaluation_rewards]:
        if isinstance(reward, NeuralReward):
            yield f"The concurrency of the reward '{reward.name}'", reward.concurrency, REQUESTS_IN_FLIGHT
        if isinstance(reward, JudgeReward):
            yield f"The number of votes of the reward '{reward.name}'", reward.votes, ANSWERS_TO_A_PROMPT


def _sizes_of_an_iteration(recipe: Recipe) -> Iterator[tuple[str, int | None, int]]:
    n, select = recipe.generate.n, recipe.select
    yield "data.prompts_per_iteration times generate.n", recipe.data.prompts_per_iteration * n, ROWS_IN_AN_ITERATION
    # Not its max_prompts, which a run reaches only if it must.
    if select.refill:
        yield "select.refill.groups times generate.n", select.refill.groups * n, ROWS_IN_AN_ITERATION
    yield "select.fixed_per_iteration", select.fixed_per_iteration, ROWS_IN_AN_ITERATION
