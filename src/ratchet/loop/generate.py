"""The generate stage: from draws to committed shards of samples. Evaluation samples in the same way."""

from collections.abc import Callable, Iterator, Sequence

from ratchet.errors import InputError
from ratchet.history import lag, plan
from ratchet.history.sums import rows
from ratchet.loop.broken_episodes import unless_broken
from ratchet.loop.group_commit import sampled_shards
from ratchet.loop.replay import recover
from ratchet.loop.score import Scoring
from ratchet.loop.shards import Draft, JournalTable, numbers, read
from ratchet.loop.teacher import teachers_drafts
from ratchet.loop.writer import RunWriter
from ratchet.records import Draw, Sample, batched
from ratchet.runtime.sampler_client import SamplerClient, SamplingJob
from ratchet.runtime.scorer_client import ScorerClient
from ratchet.runtime.shards import missing, run_shards
from ratchet.runtime.workers import Workers
from ratchet.select.stage import SelectSamples
from ratchet.store.entries import Table
from ratchet.train.losses import needs_of


def generate(run: RunWriter, workers: Workers, iteration: int) -> None:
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
    if not todo:
        return
    draws, scorer, select = read(run, prompts), workers.scorer, workers.pool.select
    shards = [[draws[number] for number in shard] for shard in todo]
    if recipe.generate.by == "teacher":
        ks, inputs = range(first_k, first_k + sampling.n), [run.weights_entry(0), *numbers(prompts)]
        with teachers_drafts(run, workers, iteration, shards, ks, inputs) as drafts:
            scoring = Scoring(run, scorer, iteration, "samples", select)
            _commit(run, scoring, iteration, "samples", drafts, shards, sampling.n, len(wanted))
        return
    if not recipe.generate.lag:  # else the trainer is at work, and `share_weights` has seen to them
        recover(run, workers.weights)
    weights = lag.weights_for(state, recipe, iteration)
    spans, conditioning = [range(shard[0], shard[-1] + 1) for shard in todo], recipe.select if weights else None
    job = SamplingJob(shards, sampling, recipe.seed, run.weights(weights), first_k, conditioning)
    sample(run, workers.sampler, scorer, iteration, "samples", job, spans, len(wanted), numbers(prompts), select)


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
    """`draws` counts those of earlier attempts too."""
    shards, inputs = list(job.shards), [run.weights_entry(job.weights.iteration or 0), *inputs]
    is_training = name == "samples"
    needs_logprobs = needs_of(run.recipe.train).needs_sampler_logprobs if is_training else run.state.measure == "loss"

    def drafts() -> Iterator[Draft]:
        for span, outcome in unless_broken(run, iteration, name, sampled):
            if needs_logprobs:
                _require_logprobs(outcome.kept)
            yield Draft(span, outcome, inputs, first_k=job.first_k)

    sampler.load(job.weights)
    scoring = Scoring(run, scorer, iteration, name, select)
    with sampled_shards(sampler, job, spans, run.recipe.generate, scoring.ahead) as (sampled, has_more_ready):
        _commit(run, scoring, iteration, name, drafts(), shards, job.sampling.n, draws, has_more_ready)


def _commit(
    run: RunWriter,
    scoring: Scoring,
    iteration: int,
    name: Table,
    drafts: Iterator[Draft],
    shards: Sequence[Sequence[Draw]],
    n: int,
    draws: int,
    has_more_ready: Callable[[], bool] = lambda: False,
) -> None:
    """Each shard is scored while the next is written. One that is ready is committed first."""
    wanted = sum(map(len, shards)) * n

    def scored_meanwhile() -> Iterator[Draft]:
        scoring.keep_up(*scoring.pending())  # what an earlier attempt has sampled
        left, unscored = wanted, []
        for draft in drafts:
            left -= len(draft.outcome.kept) + len(draft.outcome.dropped)
            yield draft
            unscored.append(run.state.newest_shard(iteration, name))
            if left and not has_more_ready():
                scoring.keep_up(*unscored)
                unscored = []

    table = JournalTable(run, iteration, name)
    run_shards(table, scored_meanwhile(), table.label, draws * n, wanted)
    scoring.warn_of_failures()


def _require_logprobs(samples: Sequence[Sample]) -> None:
    if any(sample.logprobs is None for sample in samples):
        raise InputError(
            "The loss needs log-probs after temperature, and the vLLM server gives those before it. Restart the "
            "server with --logprobs-mode processed_logprobs, or remove generate.vllm.url to let Ratchet start its own."
        )
