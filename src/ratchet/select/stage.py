"""Applies the recipe's selector to each group."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import groupby
from random import Random

from ratchet import progress
from ratchet.functions import Frozen
from ratchet.recipe import Recipe
from ratchet.recipe.base import is_code
from ratchet.recipe.rewards import reward_range
from ratchet.recipe.select import Select
from ratchet.records import Drop, Outcome, Sample
from ratchet.seeds import derive_seed
from ratchet.select.best_of_n import BestOfN
from ratchet.select.conditional import Conditional
from ratchet.select.groups import Groups
from ratchet.select.pairs import Pairs
from ratchet.select.rloo import Rloo
from ratchet.select.selector import Selector, Traits
from ratchet.select.user import UserSelector

SELECTORS: dict[str, type[Selector]] = {
    "best_of_n": BestOfN,
    "conditional": Conditional,
    "pairs": Pairs,
    "groups": Groups,
    "rloo": Rloo,
}

SelectSamples = Callable[[Sequence[Sample]], Outcome[Sample]]

_ADVICE = {
    "cut_off": "Raise generate.max_new_tokens (or max_turns, for episodes), or give a base model generate.stop",
    "below_min_reward": "Lower select.min_reward, raise generate.n, or use easier prompts",
    "tied": "Raise generate.n or generate.temperature, or use prompts that the model gets right only sometimes",
    "no_pair": "Lower select.min_margin or select.min_reward, or raise generate.n",
    "unscored": "Fix the reward that fails",
    "teacher_too_long": "Use a teacher with a longer context, or shorter prompts and responses",
    "teacher_empty": "Raise teacher.max_new_tokens, which counts its reasoning too",
    "prompt_too_long": "Raise generate.max_prompt_tokens, or lower generate.max_new_tokens",
    "prompt_unrenderable": "Use conversations that the model's chat template accepts",
    "unknown_token": "Give the model its own tokenizer, or resize its embeddings",
    "image_unreadable": "Fix the images, or check image_processor",
}


class Selection:
    """With a user's selector it imports that, so it is then built in a worker."""

    def __init__(self, settings: Select, seed: int = 0) -> None:
        self._selector = UserSelector(settings) if is_code(settings.method) else _built_in(settings)
        self._seed = seed

    def select(self, samples: Sequence[Sample]) -> Outcome[Sample]:
        """`samples` holds whole groups, each in one stretch."""
        outcome = Outcome[Sample]()
        for draw, members in groupby(samples, key=lambda sample: sample.draw):
            group = list(members)
            scored = [sample for sample in group if sample.reward is not None]
            rng = Random(derive_seed(self._seed, "pair", group[0].iteration, draw))  # stored runs rest on this label
            decisions = iter(self._selector.select(scored, rng) if scored else ())
            for sample in group:
                decision = "unscored" if sample.reward is None else next(decisions)
                if isinstance(decision, Sample):
                    outcome.kept.append(decision)
                else:
                    outcome.dropped.append(Drop(sample.prompt_id, sample.draw, sample.k, decision))
            progress.pulse()
        return outcome


def select(samples: Sequence[Sample], settings: Select, seed: int = 0) -> Outcome[Sample]:
    return Selection(settings, seed).select(samples)


def traits_of(settings: Select) -> Traits:
    """It imports no user's file. Such a class has been asked already, by `with_user_code`."""
    method = settings.method
    return method.declared if isinstance(method, Frozen) else Traits.model_validate(_built_in(settings))


def _built_in(settings: Select) -> Selector:
    selector = SELECTORS[settings.method]()
    selector.settings = settings
    return selector


def too_many_cut_off(answers: int, cut_off: int, settings: Select) -> str | None:
    """Why a whole table is no good to train on and what to change, or None if it is good."""
    if cut_off > settings.max_cut_off * answers and not settings.keep_cut_off:
        return f"{cut_off:,} of {answers:,} responses were cut off. {_ADVICE['cut_off']}."
    return None


def out_of_reach(recipe: Recipe, rewards: Collection[float], rounding: float = 0) -> str | None:
    """Advice, if `select.min_reward` is above all of these rewards and more sampling is not what would help."""
    least, bounds = recipe.select.min_reward, reward_range(recipe.score.rewards)
    if least is None or not rewards or max(rewards) + rounding >= least:
        return None
    if bounds and recipe.score.rewards and bounds[1] < least:
        return f"Lower select.min_reward: it is {least:g}, and the rewards cannot add up to more than {bounds[1]:g}."
    if max(rewards) > min(0, *rewards):  # else every response is simply wrong
        return f"Lower select.min_reward: it is {least:g}, and no response scored above {max(rewards):g}."
    return None


def nothing_kept(dropped: Mapping[str, int], advice: str | None = None) -> str:
    """The counts, and unless there is better `advice`, that on the commonest reason for which there is any."""
    commonest = max((reason for reason in dropped if reason in _ADVICE), key=dropped.__getitem__, default=None)
    advice = advice or (f"{_ADVICE[commonest]}." if commonest else "")
    return f"No response was kept ({progress.tally(dropped)}). {advice}".rstrip()
