"""Group-relative advantages, as in GRPO: A = (reward - mean) / (deviation + 1e-4), over the answers to one prompt."""

from collections.abc import Sequence
from dataclasses import replace

from ratchet.recipe.select import Select
from ratchet.records import Sample
from ratchet.select.normalize import mean_and_deviation
from ratchet.select.selector import Decision, is_tied, reward


def groups(group: Sequence[Sample], settings: Select, seed: int) -> list[Decision]:
    """Cut-off answers stay: their low advantage is what teaches a model to finish."""
    if is_tied(group):
        return ["tied"] * len(group)
    mean, deviation = mean_and_deviation([reward(sample) for sample in group])
    scale = deviation + 1e-4 if settings.scale_advantages else 1.0
    return [replace(sample, advantage=(reward(sample) - mean) / scale) for sample in group]
