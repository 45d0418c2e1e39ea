"""What a run's held-out figure is, and so which workers it needs."""

from ratchet.recipe import Recipe
from ratchet.recipe.hardware import Role
from ratchet.records import Measure
from ratchet.train.losses import needs_of


def measure_of(recipe: Recipe) -> Measure:
    if recipe.generate.by != "data" or recipe.evaluation_rewards:
        return "reward"
    return "accuracy" if needs_of(recipe.train).trains_on == "pairs" else "loss"


def roles_of(recipe: Recipe) -> tuple[Role, ...]:
    """The trainer itself measures a loss or an accuracy."""
    return ("sampler", "trainer", "scorer") if measure_of(recipe) == "reward" else ("trainer", "scorer")
