"""The protocol of a selector."""

import math
from collections.abc import Callable, Sequence

from ratchet.recipe.select import Select
from ratchet.records import Sample

Decision = Sample | str
"""The sample as it is to be trained on, or the reason to drop it."""

Selector = Callable[[Sequence[Sample], Select, int], list[Decision]]
"""A decision for each of one group's scored samples, of which there is at least one. The last argument is the seed."""


def reward(sample: Sample) -> float:
    assert sample.reward is not None
    return sample.reward


def is_tied(group: Sequence[Sample]) -> bool:
    return are_equal([reward(sample) for sample in group])


def are_equal(rewards: Sequence[float]) -> bool:
    """Sums of the same scores in another order may differ in their last bit."""
    return math.isclose(min(rewards), max(rewards), rel_tol=1e-12, abs_tol=1e-12)
