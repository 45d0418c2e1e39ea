"""What a run's held-out figure is, and so which workers it needs."""

from ratchet.measures import Measure
from ratchet.recipe import Recipe
from ratchet.recipe.hardware import Role
from ratchet.roles.teaching import distils, teacher_of
from ratchet.train.losses import needs_of


def measure_of(recipe: Recipe) -> Measure:
    if recipe.evaluation_rewards:
        return "reward"
    if recipe.generate.by != "data":
        return "loss" if distils(recipe) else "reward"
    return "accuracy" if needs_of(recipe.train).trains_on == "pairs" else "loss"


def samples_held_out(recipe: Recipe) -> bool:
    """Whether the model answers the held-out prompts. Otherwise the trainer measures the rows' own responses."""
    return recipe.generate.by != "data" or bool(recipe.evaluation_rewards)


def roles_of(recipe: Recipe) -> tuple[Role, ...]:
    if not samples_held_out(recipe):
        return "trainer", "scorer"
    teacher = teacher_of(recipe)
    has_worker = teacher and (distils(recipe) or not teacher.is_remote)
    return ("sampler", "trainer", "scorer", "teacher") if has_worker else ("sampler", "trainer", "scorer")
