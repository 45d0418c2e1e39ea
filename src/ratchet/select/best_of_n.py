"""Rejection sampling: train on the best answers to each prompt."""

from collections.abc import Sequence

from ratchet.recipe.sections import Select
from ratchet.records import Sample


def best_of_n(group: Sequence[Sample], settings: Select) -> list[str | None]:
    reasons: list[str | None] = [None] * len(group)
    seen: set[str] = set()
    kept = 0
    for index, sample in sorted(enumerate(group), key=lambda pair: -(pair[1].reward or 0.0)):
        text = sample.response.strip()
        if sample.reward is None:
            reasons[index] = "unscored"
        elif not sample.finished and not settings.keep_cut_off:
            reasons[index] = "cut_off"
        elif settings.min_reward is not None and sample.reward < settings.min_reward:
            reasons[index] = "below_min_reward"
        elif text in seen and not settings.keep_duplicates:
            reasons[index] = "duplicate"
        elif kept == settings.top_k:
            reasons[index] = "not_top_k"
        else:
            seen.add(text)
            kept += 1
    return reasons
