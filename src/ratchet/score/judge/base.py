"""What every judge does, wherever its model runs: it asks for votes, and takes their mean."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from ratchet.engines.chat.replies import Reply
from ratchet.recipe.rewards import JudgeReward
from ratchet.records import Sample
from ratchet.score.judge.prompt import judge_prompt, shown_texts
from ratchet.score.judge.verdict import read_verdict
from ratchet.score.reward import Reward, Score
from ratchet.seeds import derive_seed


class Question(NamedTuple):
    text: str
    seeds: list[int]
    """One for each vote."""


class Judge(Reward, ABC):
    def __init__(self, settings: JudgeReward, seed: int) -> None:
        self._settings = settings
        self._seed = seed

    @abstractmethod
    def _replies(self, questions: Sequence[Question]) -> Iterator[list[Reply]]:
        """For each question in order, its replies in the order of its seeds."""

    def score(self, samples: Sequence[Sample]) -> Iterator[Score]:
        replies = self._replies([self._question(sample) for sample in samples if self._can_judge(sample)])
        for sample in samples:
            yield self._count(sample, next(replies)) if self._can_judge(sample) else Score(None, "no_reference")

    def _can_judge(self, sample: Sample) -> bool:
        return sample.answer is not None or not self._settings.needs_answer

    def _question(self, sample: Sample) -> Question:
        place = self._settings.name, sample.iteration, sample.draw, sample.k
        seeds = [derive_seed(self._seed, "judge", *place, vote) for vote in range(self._settings.votes)]
        return Question(judge_prompt(sample, self._settings), seeds)

    def _count(self, sample: Sample, replies: list[Reply]) -> Score:
        shown = shown_texts(sample).values()
        votes = [read_verdict(reply, self._settings, shown) for reply in replies]
        values = [vote.value for vote in votes if vote.value is not None]
        wrote = not all(reply.failure for reply in replies)
        score = Score(fmean(values)) if values else votes[0]
        return replace(score, reasoning=[reply.text for reply in replies] if wrote else ())
