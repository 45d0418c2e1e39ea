"""One answer's scores: which rewards get to see it, and what they add up to."""

import math
from dataclasses import dataclass, field, replace

from ratchet.recipe.rewards import AnyReward
from ratchet.records import Sample
from ratchet.score.reward import NOT_APPLICABLE, Score

NO_REWARD_APPLIES = "no_reward_applies"


@dataclass
class Scorecard:
    """In a cascade a reward adds at least its floor, and just that to an answer that was held back.

    Leaving it out of the sum would count as 0, and put wrong answers above right ones that a model scores below 0.
    """

    sample: Sample
    _scores: dict[str, Score] = field(default_factory=dict)
    _terms: dict[str, float] = field(default_factory=dict)

    def admit(self, reward: AnyReward) -> bool:
        """Whether the reward is to score this answer. If it is held back instead, that is entered."""
        if self.sample.fault or not reward.applies_to(self.sample.source):
            return False
        if reward.only_if not in self._terms:  # no condition, or one that does not apply to this answer
            return True
        earlier = self._scores.get(reward.only_if)
        if earlier and earlier.value is not None and earlier.value >= reward.at_least:
            return True
        self._terms[reward.name] = reward.lowest
        return False

    def enter(self, reward: AnyReward, score: Score) -> None:
        self._scores[reward.name] = score
        if score.unscored != NOT_APPLICABLE:
            term = math.nan if score.value is None else reward.weight * score.value
            self._terms[reward.name] = max(term, reward.lowest) if reward.only_if else term

    def total(self) -> Sample:
        scores = self._scores.values()
        counted = [score for score in scores if score.unscored != NOT_APPLICABLE]
        failures = (score.unscored or "declined" for score in counted if score.value is None)
        unscored = next(failures, None) if counted else "declined" if scores else NO_REWARD_APPLIES
        unscored = self.sample.fault or unscored
        values = {name: score.value for name, score in self._scores.items()}
        parts = {f"{name}/{key}": part for name, score in self._scores.items() for key, part in score.parts.items()}
        return replace(
            self.sample,
            reward=None if unscored else sum(self._terms.values()),
            rewards=values | {name: part for name, part in parts.items() if name not in values},
            unscored=unscored,
            prompt_truncated=self.sample.prompt_truncated or any(score.truncated for score in scores),
            final_answer=next((score.final_answer for score in scores if score.final_answer is not None), None),
            reasoning={name: list(score.reasoning) for name, score in self._scores.items() if score.reasoning},
        )
