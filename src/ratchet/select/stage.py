"""Applies the recipe's selector to each group."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby

from ratchet import progress
from ratchet.recipe.sections import Select
from ratchet.records import Drop, Outcome, Sample
from ratchet.select.best_of_n import best_of_n

Selector = Callable[[Sequence[Sample], Select], list[str | None]]
"""For each sample of one group, the reason to drop it, or None to keep it."""

SELECTORS: dict[str, Selector] = {"best_of_n": best_of_n}

_ADVICE = {
    "cut_off": "Raise generate.max_new_tokens, or give a base model generate.stop",
    "below_min_reward": "Lower select.min_reward, raise generate.n, or use easier prompts",
    "unscored": "Mend the reward that fails",
    "prompt_too_long": "Raise generate.max_prompt_tokens, or lower generate.max_new_tokens",
    "prompt_unrenderable": "Use conversations that the model's chat template accepts",
}


def select(samples: Sequence[Sample], settings: Select) -> Outcome[Sample]:
    """`samples` holds whole groups, each in one stretch."""
    outcome = Outcome[Sample]()
    for _, members in groupby(samples, key=lambda sample: sample.draw):
        group = list(members)
        for sample, reason in zip(group, SELECTORS[settings.method](group, settings), strict=True):
            if reason is None:
                outcome.kept.append(sample)
            else:
                outcome.dropped.append(Drop(sample.prompt_id, sample.draw, sample.k, reason))
    progress.advance(len(samples))
    return outcome


def why_not_train(kept: int, dropped: Mapping[str, int], settings: Select) -> str | None:
    """Why a whole table's selection is no good to train on and what to change, or None if it is good."""
    total, cut_off = kept + sum(dropped.values()), dropped.get("cut_off", 0)
    if cut_off > settings.max_cut_off * total:
        return f"{cut_off:,} of {total:,} answers were cut off. {_ADVICE['cut_off']}."
    if not kept:
        return f"No answer was kept ({progress.tally(dropped)}). {_ADVICE[max(dropped, key=lambda key: dropped[key])]}."
    return None
