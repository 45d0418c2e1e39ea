"""Applies the recipe's selector to each group."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from random import Random

from ratchet import progress
from ratchet.recipe.select import Select
from ratchet.records import Drop, Outcome, Sample
from ratchet.seeds import derive_seed
from ratchet.select.best_of_n import BestOfN
from ratchet.select.conditional import Conditional
from ratchet.select.groups import Groups
from ratchet.select.pairs import Pairs
from ratchet.select.rloo import Rloo
from ratchet.select.selector import Decision, Selector

SELECTORS: dict[str, type[Selector]] = {
    "best_of_n": BestOfN,
    "conditional": Conditional,
    "pairs": Pairs,
    "groups": Groups,
    "rloo": Rloo,
}

_ADVICE = {
    "cut_off": "Raise generate.max_new_tokens, or give a base model generate.stop",
    "below_min_reward": "Lower select.min_reward, raise generate.n, or use easier prompts",
    "tied": "Raise generate.n or generate.temperature, or use prompts that the model gets right only sometimes",
    "no_pair": "Lower select.min_margin or select.min_reward, or raise generate.n",
    "unscored": "Fix the reward that fails",
    "prompt_too_long": "Raise generate.max_prompt_tokens, or lower generate.max_new_tokens",
    "prompt_unrenderable": "Use conversations that the model's chat template accepts",
    "unknown_token": "Give the model its own tokenizer, or resize its embeddings",
    "image_unreadable": "Fix the images, or check image_processor",
}


def select(samples: Sequence[Sample], settings: Select, seed: int = 0) -> Outcome[Sample]:
    """`samples` holds whole groups, each in one stretch."""
    outcome = Outcome[Sample]()
    for _, members in groupby(samples, key=lambda sample: sample.draw):
        group = list(members)
        scored = [sample for sample in group if sample.reward is not None]
        decisions = iter(_decide(scored, settings, seed) if scored else ())
        for sample in group:
            decision = "unscored" if sample.reward is None else next(decisions)
            if isinstance(decision, Sample):
                outcome.kept.append(decision)
            else:
                outcome.dropped.append(Drop(sample.prompt_id, sample.draw, sample.k, decision))
    progress.advance(len(samples))
    return outcome


def keeps_any(group: Sequence[Sample], settings: Select, seed: int) -> bool:
    scored = [sample for sample in group if sample.reward is not None]
    return bool(scored) and any(isinstance(each, Sample) for each in _decide(scored, settings, seed))


def _decide(group: Sequence[Sample], settings: Select, seed: int) -> Sequence[Decision]:
    selector = SELECTORS[settings.method]()
    selector.settings = settings
    return selector.select(group, Random(derive_seed(seed, "pair", group[0].iteration, group[0].draw)))


def too_many_cut_off(answers: int, cut_off: int, settings: Select) -> str | None:
    """Why a whole table is no good to train on and what to change, or None if it is good."""
    if cut_off > settings.max_cut_off * answers and not settings.keep_cut_off:
        return f"{cut_off:,} of {answers:,} responses were cut off. {_ADVICE['cut_off']}."
    return None


def nothing_kept(dropped: Mapping[str, int]) -> str:
    """The counts, and advice on the commonest reason for which there is any."""
    commonest = max((reason for reason in dropped if reason in _ADVICE), key=dropped.__getitem__, default=None)
    return f"No response was kept ({progress.tally(dropped)}).{f' {_ADVICE[commonest]}.' if commonest else ''}"
