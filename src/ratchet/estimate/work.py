"""How much a recipe samples and trains on. Every response is taken to be as long as it may be."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil

from ratchet.generate.teacher import teachers_sampling
from ratchet.history.passes import Passes
from ratchet.models.machine import Device, Shape
from ratchet.recipe import Recipe
from ratchet.roles.teaching import distils
from ratchet.select.stage import traits_of
from ratchet.train.losses import needs_of


@dataclass(frozen=True)
class Data:
    """Its lengths are of prompts, or under `generate.by: data` of whole examples."""

    mean_tokens: float
    most_tokens: int
    rows: int
    gate: int
    test: int


@dataclass(frozen=True)
class Facts:
    """All that an estimate needs besides the settings."""

    device: Device
    policy: Shape
    others: Mapping[str, Shape]
    """Of the teacher and the rewards' models, by name."""
    data: Data


@dataclass(frozen=True)
class Work:
    """Of one iteration."""

    iterations: int
    checkpoints: int
    prompts: int
    responses: int
    kept: int
    """Responses."""
    examples: int
    """Responses or pairs that are trained on, in the last iteration."""
    prompt_tokens: float
    response_tokens: float
    longest: int
    """Of a prompt with its response."""

    @property
    def tokens(self) -> float:
        return self.prompt_tokens + self.response_tokens


def work_of(recipe: Recipe, facts: Facts) -> Work:
    data, generate, select = facts.data, recipe.generate, recipe.select
    in_an_example = 2 if needs_pairs(recipe) else 1
    if generate.by == "data":
        sizes = list(Passes(recipe, max(data.rows, 1)).sizes())
        rows, checkpoints = ceil(sum(sizes) / len(sizes)), ceil(len(sizes) / recipe.checkpoint_every)
        responses, half = rows * in_an_example, data.mean_tokens / 2
        return Work(len(sizes), checkpoints, rows, responses, responses, rows, half, half, data.most_tokens)
    written = longest_reply(recipe) * (generate.max_turns if generate.plays_episodes else 1)
    limit = min(generate.max_total_tokens or facts.policy.context, facts.policy.context)
    prompts, examples = most_prompts(recipe), most_examples(recipe)
    return Work(
        iterations=recipe.iterations,
        checkpoints=ceil(recipe.iterations / recipe.checkpoint_every),
        prompts=prompts,
        responses=prompts * generate.n,
        kept=min(examples * in_an_example, prompts * generate.n),
        examples=examples * (recipe.iterations if select.accumulate else 1),
        prompt_tokens=data.mean_tokens,
        response_tokens=max(min(written, limit - data.mean_tokens), 1),
        longest=min(data.most_tokens + written, limit),
    )


def needs_pairs(recipe: Recipe) -> bool:
    return needs_of(recipe.train).trains_on == "pairs"


def longest_reply(recipe: Recipe) -> int:
    return (teachers_sampling(recipe) if recipe.generate.by == "teacher" else recipe.generate).max_new_tokens


def most_prompts(recipe: Recipe) -> int:
    return recipe.select.refill.budget if recipe.select.refill else recipe.data.prompts_per_iteration


def most_examples(recipe: Recipe) -> int:
    """Responses or pairs that an iteration adds."""
    select, n = recipe.select, recipe.generate.n
    most = n * (n - 1) if traits_of(select).gives == "pairs" else n
    pairs = n * n // 4 if select.pairing == "all" else 1
    from_a_group = {"best_of_n": min(select.top_k, n), "pairs": pairs}.get(select.method, most)
    fixed = (select.fixed_per_iteration or recipe.data.prompts_per_iteration) if select.fixed else 0
    groups = select.refill.groups if select.refill else most_prompts(recipe)
    return groups * (n if distils(recipe) else from_a_group) + fixed
