"""Rewards as standard scores over a whole table."""

import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean

from ratchet.records import Sample
from ratchet.select.selector import are_equal


class Normalizer:
    def __init__(self, table: Iterable[Sample]) -> None:
        rewards = array("d", (sample.reward for sample in table if sample.reward is not None))
        self._mean, self._deviation = mean_and_deviation(rewards or [0.0])

    def __call__(self, sample: Sample) -> Sample:
        if sample.reward is None:
            return sample
        return replace(sample, reward=(sample.reward - self._mean) / self._deviation if self._deviation else 0.0)


def mean_and_deviation(values: Sequence[float]) -> tuple[float, float]:
    """The deviation is the sample's, over n - 1. Equal values have none, however their mean rounds."""
    if are_equal(values):
        return values[0], 0.0
    mean = fmean(values)
    return mean, math.sqrt(math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1))
