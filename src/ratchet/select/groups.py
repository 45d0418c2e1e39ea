"""Group-relative advantages, as in GRPO."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

from ratchet.records import Sample
from ratchet.select.normalize import mean_and_deviation
from ratchet.select.selector import Decision, Selector, is_tied, reward


class Groups(Selector):
    """A = (reward - mean) / (deviation + 1e-4), over the responses to one prompt."""

    gives = "advantages"
    compares = True
    reads: tuple[str, ...] = ("select.scale_advantages",)

    def select(self, group: Sequence[Sample], rng: Random) -> Sequence[Decision]:
        """Cut-off responses stay: their low advantage is what teaches a model to finish."""
        if is_tied(group):
            return ["tied"] * len(group)
        advantages = self.advantages([reward(sample) for sample in group])
        return [replace(sample, advantage=each) for sample, each in zip(group, advantages, strict=True)]

    def advantages(self, rewards: Sequence[float]) -> list[float]:
        mean, deviation = mean_and_deviation(rewards)
        scale = deviation + 1e-4 if self.settings.scale_advantages else 1.0
        return [(each - mean) / scale for each in rewards]
