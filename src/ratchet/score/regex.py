"""The `regex` reward."""

import re

from ratchet.recipe.rewards import RegexReward
from ratchet.records import Sample
from ratchet.score.reward import Reward, Score


class PatternMatcher(Reward):
    def __init__(self, settings: RegexReward) -> None:
        self._pattern = re.compile(settings.pattern)
        self._equals_answer = settings.equals_answer

    def score_one(self, sample: Sample) -> Score:
        if not self._equals_answer:
            return Score(float(sample.finished and self._pattern.search(sample.response) is not None))
        if sample.answer is None:
            return Score(None, "no_reference")
        matches = list(self._pattern.finditer(sample.response)) if sample.finished else []
        given = (matches[-1][1 if self._pattern.groups else 0] or "").strip() if matches else ""
        return Score(float(given == sample.answer.strip()), final_answer=given)
