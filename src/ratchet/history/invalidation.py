"""How far a change of settings reaches: to which stage, and whether to the held-out figures."""

from collections.abc import Iterable, Mapping
from typing import get_args

from ratchet.evaluate.conditions import sampling_conditions
from ratchet.recipe import Recipe
from ratchet.select.conditional import target_template
from ratchet.store.entries import Stage

STAGES: tuple[Stage, ...] = get_args(Stage)

EPISODE_CODE = ("generate.tools", "generate.environment", "generate.agent")

# The first stage of an iteration that a key shapes, by the longest match.
_FIRST_STAGE: dict[str, Stage] = {
    "seed": "blend",
    "data": "blend",
    "data.format": "generate",
    "data.template": "generate",
    "data.chat_template": "generate",
    "data.chat_template_args": "generate",
    "image_processor": "generate",
    "teacher": "generate",
    "generate": "generate",
    "score": "score",
    "score.normalize": "select",
    "select": "select",
    "select.accumulate": "train",
    "select.fixed": "train",
    "select.fixed_per_iteration": "train",
    "select.max_cut_off": "train",
    "train": "train",
    "checkpoint_every": "train",
    "evaluate": "evaluate",
}


def first_stage(key: str) -> Stage | None:
    """None for the model, which comes before every stage."""
    return next((_FIRST_STAGE[each] for each in sorted(_FIRST_STAGE, reverse=True) if under([key], each)), None)


def changes_the_kind_of_run(key: str, before: Recipe, after: Recipe) -> bool:
    """Under `generate.by: data`, these decide which rows there are, and what is measured on them."""
    if "data" not in (before.generate.by, after.generate.by):
        return False
    has_rewards = {bool(each.evaluation_rewards) for each in (before, after)}
    return under([key], "generate.by", "train.loss", "train.turns") or (".rewards" in key and len(has_rewards) > 1)


def shapes_an_adapter(key: str, recipe: Recipe) -> bool:
    return under([key], "train.lora") or (key == "train.freeze_vision" and recipe.train.lora is not None)


def evaluation_sampling_differs(before: Recipe, after: Recipe, changes: Mapping[str, str]) -> bool:
    """Whether the stored held-out answers are not the ones that the new recipe would give."""
    return (
        sampling_conditions(before) != sampling_conditions(after)
        or any(changes_the_kind_of_run(key, before, after) for key in changes)
        or under(changes, *EPISODE_CODE, "evaluate.sources", *["seed"] * _is_random(after))
        or target_template(before.select) != target_template(after.select)
        or _waves(before) != _waves(after)
    )


def _is_random(recipe: Recipe) -> bool:
    return bool(recipe.evaluation_sampling.temperature or recipe.generate.plays_episodes)


def _waves(recipe: Recipe) -> object:
    """What decides the order in which the held-out prompts are stored."""
    return recipe.evaluate.gate == "proven" and (recipe.seed, {guard.source for guard in recipe.evaluate.guards})


def evaluation_scoring_differs(before: Recipe, after: Recipe, changes: Mapping[str, str]) -> bool:
    figures = ["evaluate.rewards", "evaluate.pass_at", "evaluate.majority", "evaluate.pass_reward", "evaluate.guards"]
    if after.evaluate.gate == "proven" and after.evaluate.risk < before.evaluate.risk:
        return True  # best must be proven again
    if under(changes, "teacher") and not after.evaluation_rewards:
        return True  # the loss is the divergence from it
    return under(changes, *figures, *([] if before.evaluate.rewards and after.evaluate.rewards else ["score.rewards"]))


def under(keys: Iterable[str], *prefixes: str) -> bool:
    """Whether any of the dotted keys is one of these, or lies within one."""
    return any(f"{key}.".startswith(f"{prefix}.") for key in keys for prefix in prefixes)
