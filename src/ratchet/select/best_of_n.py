"""Rejection sampling: train on the best responses to each prompt."""

from collections.abc import Sequence
from functools import cached_property
from random import Random

from ratchet.records import Sample
from ratchet.select.selector import Decision, Selector, reward


class BestOfN(Selector):
    reads = ("select.min_reward", "select.top_k", "select.keep_duplicates")

    @cached_property
    def drops_groups(self) -> bool:
        return self.settings.min_reward is not None

    def select(self, group: Sequence[Sample], rng: Random) -> Sequence[Decision]:
        settings = self.settings
        decisions: list[Decision] = list(group)
        seen: set[str] = set()
        kept = 0
        for index, sample in sorted(enumerate(group), key=lambda pair: -reward(pair[1])):
            text = sample.content
            if not sample.finished and not settings.keep_cut_off:
                decisions[index] = "cut_off"
            elif settings.min_reward is not None and reward(sample) < settings.min_reward:
                decisions[index] = "below_min_reward"
            elif text in seen and not settings.keep_duplicates:
                decisions[index] = "duplicate"
            elif kept == settings.top_k:
                decisions[index] = "not_top_k"
            else:
                seen.add(text)
                kept += 1
        return decisions
