"""A candidate against the best model, prompt by prompt."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean

from ratchet.records import Sample


def paired_gains(candidate: Sequence[Sample], best: Sequence[Sample]) -> list[float]:
    """For each prompt, the candidate's mean reward minus the best's.

    Doubt goes against the candidate: an answer of its that is unscored gets the lowest reward that either model got
    anywhere, and one of the best's gets the best's mean. Where neither has a score, neither gains.
    """
    known = [sample.reward for sample in best if sample.reward is not None] or [0.0]
    typical = fmean(known)
    lowest = min([*known, *(sample.reward for sample in candidate if sample.reward is not None)])

    def gain(ours: float | None, theirs: float | None) -> float:
        if ours is None and theirs is None:
            return 0.0
        return (lowest if ours is None else ours) - (typical if theirs is None else theirs)

    return _by_prompt(candidate, best, gain)


def paired_unscored(candidate: Sequence[Sample], best: Sequence[Sample]) -> list[float]:
    """For each prompt, the candidate's share of unscored answers minus the best's."""
    return _by_prompt(candidate, best, lambda ours, theirs: (ours is None) - (theirs is None))


def _by_prompt(
    candidate: Sequence[Sample], best: Sequence[Sample], difference: Callable[[float | None, float | None], float]
) -> list[float]:
    rewards = {(sample.draw, sample.k): sample.reward for sample in candidate}
    differences: dict[int, list[float]] = defaultdict(list)
    for sample in best:
        differences[sample.draw].append(difference(rewards.get((sample.draw, sample.k)), sample.reward))
    return [fmean(values) for values in differences.values()]
