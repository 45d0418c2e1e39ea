"""The generate stage: from draws to committed shards of samples. Evaluation samples in the same way."""

from collections.abc import Iterator, Sequence

from ratchet.errors import InputError
from ratchet.history import plan
from ratchet.history.sums import rows
from ratchet.loop.broken_episodes import unless_broken
from ratchet.loop.replay import recover
from ratchet.loop.score import Scoring
from ratchet.loop.shards import Draft, JournalTable, numbers, read
from ratchet.loop.writer import RunWriter
from ratchet.records import Sample, batched
from ratchet.runtime.sampler_client import SamplerClient, SamplingJob
from ratchet.runtime.scorer_client import ScorerClient
from ratchet.runtime.shards import missing, run_shards
from ratchet.runtime.weights import WeightSync
from ratchet.select.stage import SelectSamples
from ratchet.store.entries import Table
from ratchet.train.losses import needs_of


def generate(
    run: RunWriter,
    weights: WeightSync,
    sampler: SamplerClient,
    scorer: ScorerClient,
    select: SelectSamples,
    iteration: int,
) -> None:
    """Under `generate.adaptive`, one round."""
    state, recipe, prompts = run.state, run.recipe, run.state.shards(iteration, "prompts")
    if adaptive := recipe.generate.adaptive:
        sampling = recipe.generate.model_copy(update={"n": adaptive.step})
        rounds = filter(None, (plan.next_round(state, recipe, iteration, wave.draws) for wave in prompts))
        first_k, wanted = next(rounds, plan.Round(0, []))
        todo: Sequence[Sequence[int]] = list(batched(wanted, recipe.generate.draws_in_a_shard(sampling)))
    else:
        sampling, first_k, wanted = recipe.generate, 0, list(range(rows(prompts)))
        table = JournalTable(run, iteration, "samples")
        todo = missing(table, range(len(wanted)), recipe.generate.draws_in_a_shard(sampling))
    if todo:
        recover(run, weights)
        draws, conditioning = read(run, prompts), recipe.select if state.latest else None
        shards = [[draws[number] for number in shard] for shard in todo]
        spans = [range(shard[0], shard[-1] + 1) for shard in todo]
        job = SamplingJob(shards, sampling, recipe.seed, run.weights(state.latest), first_k, conditioning)
        sample(run, sampler, scorer, iteration, "samples", job, spans, len(wanted), numbers(prompts), select)


def sample(
    run: RunWriter,
    sampler: SamplerClient,
    scorer: ScorerClient,
    iteration: int,
    name: Table,
    job: SamplingJob,
    spans: Sequence[range],
    draws: int,
    inputs: Sequence[int] = (),
    select: SelectSamples | None = None,
) -> None:
    """Each shard is scored while the next is sampled. `draws` counts those of earlier attempts too."""
    shards, inputs = list(job.shards), [run.weights_entry(job.weights.iteration or 0), *inputs]

    def drafts() -> Iterator[Draft]:
        scoring.keep_up(*scoring.pending())  # what an earlier attempt has sampled
        for span, outcome in unless_broken(run, iteration, name, zip(spans, sampler.sample(job), strict=True)):
            if name == "samples" and needs_of(run.recipe.train).needs_sampler_logprobs:
                _require_logprobs(outcome.kept)
            yield Draft(span, outcome, inputs, first_k=job.first_k)
            if span is not spans[-1]:
                scoring.keep_up(run.state.newest_shard(iteration, name))

    sampler.load(job.weights)
    table, scoring = JournalTable(run, iteration, name), Scoring(run, scorer, iteration, name, select)
    run_shards(table, drafts(), table.label, draws * job.sampling.n, sum(map(len, shards)) * job.sampling.n)
    scoring.warn_of_failures()


def _require_logprobs(samples: Sequence[Sample]) -> None:
    if any(sample.logprobs is None for sample in samples):
        raise InputError(
            "The loss needs log-probs after temperature, and the vLLM server gives those before it. Restart the "
            "server with --logprobs-mode processed_logprobs, or remove generate.vllm.url to let Ratchet start its own."
        )
