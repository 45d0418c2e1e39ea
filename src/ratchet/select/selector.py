"""What a selector is given, and what it declares."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from random import Random

from pydantic import BaseModel, StrictBool

from ratchet.recipe.select import Select
from ratchet.recipe.train import TrainsOn
from ratchet.records import Sample

Decision = Sample | str
"""The sample as it is to be trained on, or the reason to drop it."""

AFTER_SELECTION = (
    "too_old",
    "rejected_weights",
    "mostly_cut_off",
    "recipe_changed",
    "too_long",
    "empty",
    "tool_calls_unrenderable",
    "images_rewritten",
    "lost_its_pair",
    "past_total_steps",
)
"""The reasons for which later stages drop what a selector kept."""


class Traits(BaseModel, from_attributes=True, frozen=True):
    """The declarations of a `Selector`, which explains them, as data that can leave the process that imported it."""

    gives: TrainsOn
    compares: StrictBool
    drops_groups: StrictBool
    reads: tuple[str, ...]


class Selector(ABC):
    """The base class of a selector. It must keep no state, since a resumed run shows it only the remaining groups."""

    gives: str = "responses"
    """What the loss is to train on: `responses`, `pairs` (it sets `beats`) or `advantages` (it sets `advantage`)."""
    reads: tuple[str, ...] = ()
    """The recipe's keys that it uses, of those that only some selectors do."""
    settings: Select
    """The recipe's `select` section, which is set after `__init__`."""

    @cached_property
    def compares(self) -> bool:
        """Whether it needs several different responses to a prompt."""
        return self.gives == "pairs"

    @cached_property
    def drops_groups(self) -> bool:
        """Whether poor rewards can make it drop a whole group. `generate.adaptive` samples more for those."""
        return True

    @abstractmethod
    def select(self, group: Sequence[Sample], rng: Random) -> Sequence[Decision]:
        """Return a decision for each scored sample of one prompt, in order. `rng` is seeded for this group."""


def reward(sample: Sample) -> float:
    assert sample.reward is not None
    return sample.reward


def is_tied(group: Sequence[Sample]) -> bool:
    return are_equal([reward(sample) for sample in group])


def are_equal(rewards: Sequence[float]) -> bool:
    """Sums of the same scores in another order may differ in their last bit."""
    return math.isclose(min(rewards), max(rewards), rel_tol=1e-12, abs_tol=1e-12)
