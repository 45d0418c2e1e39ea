"""Preference pairs. A response is kept once however many pairs it is in, and `beats` names its partners."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from random import Random
from statistics import fmean

from ratchet.recipe.select import Select
from ratchet.records import Sample
from ratchet.select.selector import Decision, Selector, are_equal, is_tied, reward


class Pairs(Selector):
    gives = "pairs"
    reads = ("select.min_reward", "select.pairing", "select.min_margin")

    def select(self, group: Sequence[Sample], rng: Random) -> Sequence[Decision]:
        """A cut-off response can be the rejected one, which teaches a model to finish."""
        if is_tied(group):
            return ["tied"] * len(group)
        settings = self.settings
        right, wrong = _sides(group, settings)
        if settings.pairing == "best_worst":
            right, wrong = sorted(right, key=lambda sample: -reward(sample)), sorted(wrong, key=reward)
        elif settings.pairing == "random":
            right, wrong = (sorted(side, key=lambda _: rng.random()) for side in (right, wrong))

        beats: dict[int, list[int]] = defaultdict(list)
        for chosen, rejected in islice(_allowed(right, wrong, settings), None if settings.pairing == "all" else 1):
            beats[chosen.k].append(rejected.k)
        paired = {*beats, *(k for partners in beats.values() for k in partners)}
        reason = "not_paired" if paired else "no_pair"
        return [replace(sample, beats=beats.get(sample.k, [])) if sample.k in paired else reason for sample in group]


def _sides(group: Sequence[Sample], settings: Select) -> tuple[list[Sample], list[Sample]]:
    """The responses that may be chosen, and those that may be rejected."""
    least, mean = settings.min_reward, fmean(map(reward, group))
    extremes = settings.pairing == "best_worst"

    def is_right(sample: Sample) -> bool:
        return (extremes or reward(sample) > mean) if least is None else reward(sample) >= least

    right = [sample for sample in group if is_right(sample) and (sample.finished or settings.keep_cut_off)]
    return right, [sample for sample in group if extremes or not is_right(sample)]


def _allowed(right: list[Sample], wrong: list[Sample], settings: Select) -> Iterator[tuple[Sample, Sample]]:
    def is_apart(high: float, low: float) -> bool:
        return not are_equal([high, low]) and high - low >= settings.min_margin * (1 - 1e-9)  # 0.3 - 0.1 is under 0.2

    lowest = min(map(reward, wrong), default=float("inf"))
    for chosen in (sample for sample in right if is_apart(reward(sample), lowest)):
        for rejected in wrong:
            if is_apart(reward(chosen), reward(rejected)) and chosen.content != rejected.content:
                yield chosen, rejected
