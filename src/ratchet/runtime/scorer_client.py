"""Has the rewards' workers score samples, and the teacher's give its log-probs of them."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from ratchet.errors import InputError
from ratchet.recipe.rewards import AnyReward, RuleReward
from ratchet.recipe.teacher import Teacher
from ratchet.records import Example, Sample
from ratchet.runtime.gpus import GpuAssignment
from ratchet.runtime.pool import WorkerPool
from ratchet.runtime.turns import GpuTurns
from ratchet.score.stage import score


class ScorerClient:
    def __init__(self, pool: WorkerPool, turns: GpuTurns, gpus: GpuAssignment) -> None:
        self._pool = pool
        self._turns = turns
        self._in_use = threading.Lock()  # under `generate.ahead`, two iterations may have responses to score
        self._teacher_has_own_gpus = bool(gpus.gpus["teacher"]) and not gpus.overlap("teacher", "sampler")
        self._has_own_gpus = bool(gpus.gpus["scorer"]) and not (
            gpus.overlap("scorer", "sampler") or gpus.overlap("scorer", "teacher")
        )

    def prepare(self, rewards: Sequence[AnyReward], weights: bool) -> None:
        self._turns.take_for_scorers(scorers := self._pool.scorers(rewards))
        for scorer in scorers:
            scorer.prepare(weights)

    def score(self, samples: Sequence[Sample], rewards: Sequence[AnyReward]) -> list[Sample]:
        with self._in_use:
            if any(reward.local_model for reward in rewards):
                self._turns.take_for_scorers(self._pool.scorers(rewards))
            return score(samples, self._pool.scorers(rewards))

    def score_ahead(self, samples: Sequence[Sample], rewards: Sequence[AnyReward]) -> None:
        """Only by rules. Other rewards may cost money, need a GPU, or expect whole groups."""
        rules = [each for each in rewards if isinstance(each, RuleReward) and not each.only_if]
        if self._in_use.acquire(blocking=False):  # to wait for another iteration would hold up this one's commits
            try:
                for scorer in self._pool.scorers(rules):
                    scorer.score_ahead([each for each in samples if scorer.settings.applies_to(each.source)])
            finally:
                self._in_use.release()

    def with_teacher_logprobs(self, samples: Sequence[Sample], as_loss: bool = False) -> list[Sample]:
        """`as_loss`, for held-out responses, also gives each its estimate of the student's divergence per token."""
        for sample in (sample for sample in samples if sample.images):
            raise InputError(f"{sample.prompt_id} has images, which distillation cannot show the teacher.")
        written = [each for each in samples if each.token_ids]
        examples = [Example(each.prompt_token_ids or [], each.token_ids or [], calls=each.calls) for each in written]
        with self._in_use:
            self._turns.take("teacher", teacher := self._pool.teacher_scorer)
            found = dict(zip((each.place for each in written), teacher.remote.logprobs(examples), strict=True))
        taught = [replace(each, teacher_logprobs=found.get(each.place)) for each in samples]
        return list(map(_with_divergence, taught)) if as_loss else taught

    def teacher_works_beside_sampler(self, teacher: Teacher) -> bool:
        return teacher.is_remote or self._teacher_has_own_gpus

    def works_beside_sampler(self, rewards: Sequence[AnyReward]) -> bool:
        """Whether these rewards can work while the sampler does, without taking its device."""
        return self._has_own_gpus or not any(reward.local_model for reward in rewards)


def _with_divergence(sample: Sample) -> Sample:
    if sample.unscored:  # a broken episode
        return sample
    if not (sample.logprobs and sample.teacher_logprobs):
        return replace(sample, unscored="teacher_too_long: it is beyond the teacher's context")
    return replace(sample, loss=fmean(sample.logprobs) - fmean(sample.teacher_logprobs))
