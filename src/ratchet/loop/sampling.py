"""From draws to committed shards of samples, for training and for evaluation alike."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ratchet import progress
from ratchet.errors import InputError
from ratchet.history import plan
from ratchet.loop.driver import Driver
from ratchet.loop.score import Scoring
from ratchet.loop.shards import Draft, commit_each, label
from ratchet.recipe.generate import Sampling
from ratchet.records import Draw, Outcome, Sample
from ratchet.select.conditional import asking_for_target
from ratchet.store.entries import Table


class Job(NamedTuple):
    """Shards that are sampled together."""

    iteration: int
    table: Table
    shards: Sequence[Sequence[Draw]]
    done: int
    """How many draws earlier attempts have sampled."""
    sampling: Sampling
    seed: int
    weights_from: int
    inputs: Sequence[int] = ()
    first_k: int = 0


def unsampled(driver: Driver, iteration: int, table: Table, draws: int, sampling: Sampling) -> list[Sequence[int]]:
    size = driver.recipe.generate.draws_in_a_shard(sampling)
    return list(plan.missing(driver.state, iteration, table, range(draws), size))


def sample(driver: Driver, job: Job) -> None:
    """Each shard is scored while the next is sampled."""
    inputs, weights = [driver.weights_entry(job.weights_from), *job.inputs], driver.weights(job.weights_from)

    def draft(shard: Sequence[Draw], outcome: Outcome[Sample]) -> Draft:
        if job.table == "samples" and driver.recipe.train.uses_sampler_logprobs:
            _require_logprobs(outcome.kept)
        prompts = {each.draw: each.prompt for each in shard}  # rewards read the prompt as its source has it
        outcome = replace(outcome, kept=[replace(each, prompt=prompts[each.draw]) for each in outcome.kept])
        return Draft(range(shard[0].draw, shard[-1].draw + 1), outcome, inputs, first_k=job.first_k)

    def drafts() -> Iterator[Draft]:
        outcomes = driver.crew.sample(asked(driver, job), job.sampling, job.seed, weights, job.first_k)
        scoring.keep_up(*scoring.pending())  # what an earlier attempt has sampled
        for shard, outcome in zip(job.shards, outcomes, strict=True):
            yield draft(shard, outcome)
            if shard is not job.shards[-1]:
                scoring.keep_up(driver.state.newest_shard(job.iteration, job.table))

    driver.crew.load_sampler(weights)
    scoring = Scoring(driver, job.iteration, job.table)
    total = job.done + sum(map(len, job.shards))
    with progress.track(label(job.iteration, job.table), total * job.sampling.n, job.done * job.sampling.n):
        commit_each(driver, job.iteration, job.table, drafts())
    scoring.warn_of_failures()


def asked(driver: Driver, job: Job) -> Sequence[Sequence[Draw]]:
    """The shards as the model is shown them."""
    select = driver.recipe.select
    if not job.weights_from:
        return job.shards
    return [[asking_for_target(each, select) for each in shard] for shard in job.shards]


def _require_logprobs(samples: Sequence[Sample]) -> None:
    if any(sample.logprobs is None for sample in samples):
        raise InputError(
            "The grpo loss needs log-probs after temperature, and the vLLM server gives those before it. Restart the "
            "server with --logprobs-mode processed_logprobs, or remove generate.vllm.url to let Ratchet start its own."
        )
