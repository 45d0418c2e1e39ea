"""The `judge` reward: a language model reads an answer, and writes its reasoning and a score."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from ratchet.recipe.rewards import JudgeReward
from ratchet.records import Sample
from ratchet.score.conversation import Ask, Reply, Respondent
from ratchet.score.judge_prompt import judge_prompt, shown_texts
from ratchet.score.reward import Reward, Score
from ratchet.score.verdict import read_verdict
from ratchet.seeds import derive_seed


class Judge(Reward):
    def __init__(self, settings: JudgeReward, respondent: Respondent, seed: int) -> None:
        self._settings = settings
        self._respondent = respondent
        self._seed = seed

    def prepare(self, weights: bool) -> None:
        self._respondent.prepare(weights)

    def park(self) -> None:
        self._respondent.park()

    def score(self, samples: Sequence[Sample]) -> Iterator[Score]:
        replies = self._respondent.reply([self._ask(sample) for sample in samples if self._can_judge(sample)])
        for sample in samples:
            yield self._count(sample, next(replies)) if self._can_judge(sample) else Score(None, "no_reference")

    def _can_judge(self, sample: Sample) -> bool:
        return sample.answer is not None or not self._settings.needs_answer

    def _ask(self, sample: Sample) -> Ask:
        place = self._settings.name, sample.iteration, sample.draw, sample.k
        seeds = [derive_seed(self._seed, "judge", *place, vote) for vote in range(self._settings.votes)]
        return Ask(judge_prompt(sample, self._settings), seeds)

    def _count(self, sample: Sample, replies: list[Reply]) -> Score:
        shown = shown_texts(sample).values()
        votes = [read_verdict(reply, self._settings, shown) for reply in replies]
        values = [vote.value for vote in votes if vote.value is not None]
        wrote = not all(reply.failure for reply in replies)
        score = Score(fmean(values)) if values else votes[0]
        return replace(score, reasoning=[reply.text for reply in replies] if wrote else ())
