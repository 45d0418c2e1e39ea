"""Has the rewards' workers score samples."""

from collections.abc import Sequence

from ratchet.recipe.rewards import AnyReward
from ratchet.records import Sample
from ratchet.runtime.gpus import GpuAssignment
from ratchet.runtime.pool import WorkerPool
from ratchet.runtime.turns import GpuTurns
from ratchet.score.stage import score


class ScorerClient:
    def __init__(self, pool: WorkerPool, turns: GpuTurns, gpus: GpuAssignment) -> None:
        self._pool = pool
        self._turns = turns
        self._has_own_gpus = bool(gpus.gpus["scorer"]) and not gpus.overlap("scorer", "sampler")

    def prepare(self, rewards: Sequence[AnyReward], weights: bool) -> None:
        self._turns.take_for_scorers(scorers := self._pool.scorers(rewards))
        for scorer in scorers:
            scorer.prepare(weights)

    def score(self, samples: Sequence[Sample], rewards: Sequence[AnyReward]) -> list[Sample]:
        if any(reward.local_model for reward in rewards):
            self._turns.take_for_scorers(self._pool.scorers(rewards))
        return score(samples, self._pool.scorers(rewards))

    def works_beside_sampler(self, rewards: Sequence[AnyReward]) -> bool:
        """Whether these rewards can work while the sampler does, without taking its device."""
        return self._has_own_gpus or not any(reward.local_model for reward in rewards)
