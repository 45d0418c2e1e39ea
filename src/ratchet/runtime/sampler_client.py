"""Has the sampler answer shards of draws, with given weights."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

from ratchet.announcing import Listener
from ratchet.recipe.generate import Sampling
from ratchet.recipe.select import Select
from ratchet.records import Draw, Outcome, Sample, batched
from ratchet.runtime.pool import WorkerPool
from ratchet.runtime.read_ahead import ReadAhead
from ratchet.runtime.weights import Weights, WeightSync
from ratchet.select.conditional import with_target_reward

_SHARDS_AT_ONCE = 512


@dataclass(frozen=True)
class SamplingJob:
    shards: Iterable[Sequence[Draw]]
    sampling: Sampling
    seed: int
    weights: Weights = field(default_factory=Weights)
    first_k: int = 0
    conditioning: Select | None = None
    """Under `conditional`, these settings make the prompts ask for a high reward."""
    same_seeds: bool = False


def _is_conditional(job: SamplingJob) -> bool:
    return job.conditioning is not None and job.conditioning.method == "conditional"


class SamplerClient:
    def __init__(self, pool: WorkerPool, weights: WeightSync) -> None:
        self._pool = pool
        self._weights = weights
        self._started: tuple[tuple[Any, ...], Iterator[Outcome[Sample]]] | None = None

    def load(self, weights: Weights) -> None:
        self._weights.load_sampler(weights)

    def sample(self, job: SamplingJob) -> Iterator[Outcome[Sample]]:
        """An outcome for each shard, in order. Rewards read a sample's prompt, so it is without any conditioning."""
        for shards in batched(job.shards, _SHARDS_AT_ONCE):
            outcomes, self._started = self._start(job, shards), None
            for shard, outcome in zip(shards, outcomes, strict=True):
                prompts = {each.draw: each.prompt for each in shard} if _is_conditional(job) else {}
                kept = [
                    replace(each, prompt=prompts.get(each.draw, each.prompt), weights_from=job.weights.iteration)
                    for each in outcome.kept
                ]
                yield replace(outcome, kept=kept)

    def read_ahead(self, job: SamplingJob, most: int, meanwhile: Listener) -> ReadAhead[Outcome[Sample]]:
        """As `sample`, but the sampler goes on for up to so many shards whatever the caller does meanwhile."""
        if _is_conditional(job):  # what it announces has other prompts than the rewards will read
            return ReadAhead(self._pool.sampler, self.sample(job), most)
        return ReadAhead(self._pool.sampler, self.sample(job), most, meanwhile)

    def start_early(self, job: SamplingJob) -> Future[Any]:
        """Load the weights and begin, in the background. Once that is done, `sample` takes up the same job."""
        return self._pool.sampler.submit(lambda _: self._start(job, next(batched(job.shards, _SHARDS_AT_ONCE), [])))

    def _start(self, job: SamplingJob, shards: Sequence[Sequence[Draw]]) -> Iterator[Outcome[Sample]]:
        sampler = self._weights.load_sampler(job.weights)
        if select := job.conditioning:
            shards = [[with_target_reward(each, select) for each in shard] for shard in shards]
        arguments = shards, job.sampling, job.seed, job.first_k, job.same_seeds
        # Any later call to the sampler, such as a change of weights, has ended what was started early.
        if not (self._started and self._started[0] == (sampler, sampler.calls, arguments)):
            outcomes = sampler.remote.sample(*arguments)
            self._started = (sampler, sampler.calls, arguments), outcomes
        return self._started[1]
