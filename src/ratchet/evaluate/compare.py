"""A candidate against the best model, prompt by prompt."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from ratchet.records import Sample


def paired_gains(candidate: Sequence[Sample], best: Sequence[Sample]) -> list[float]:
    """For each prompt, the candidate's mean reward minus the best's.

    Only answers that the best has a score for count. Where the candidate has none, it gets the lowest reward that
    either model got anywhere, so it cannot gain by leaving hard prompts unscored.
    """
    rewards = {(sample.draw, sample.k): sample.reward for sample in candidate if sample.reward is not None}
    lowest = min((sample.reward for sample in (*candidate, *best) if sample.reward is not None), default=0.0)
    gains: dict[int, list[float]] = defaultdict(list)
    for sample in best:
        if sample.reward is not None:
            gains[sample.draw].append(rewards.get((sample.draw, sample.k), lowest) - sample.reward)
    return [fmean(values) for values in gains.values()]
