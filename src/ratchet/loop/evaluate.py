"""The evaluate stage: a checkpoint's answers to held-out prompts, its metrics, and the gate's verdict."""

from collections.abc import Sequence
from concurrent.futures import Future
from itertools import chain, count
from typing import Any

from ratchet.blend.mix import draw
from ratchet.blend.pool import Pool
from ratchet.evaluate.metrics import evaluate as metrics
from ratchet.history import gate, plan
from ratchet.loop.generate import sample
from ratchet.loop.images import stored
from ratchet.loop.score import Scoring
from ratchet.loop.shards import JournalTable, numbers, read
from ratchet.loop.writer import RunWriter
from ratchet.runtime.sampler_client import SamplerClient, SamplingJob
from ratchet.runtime.scorer_client import ScorerClient
from ratchet.runtime.shards import missing
from ratchet.runtime.weights import Weights
from ratchet.seeds import derive_seed
from ratchet.store.entries import Evaluated, Split
from ratchet.store.tables import SPLITS


def evaluate(
    run: RunWriter, pools: Sequence[Pool], sampler: SamplerClient, scorer: ScorerClient, iteration: int, split: Split
) -> None:
    """Measure an iteration's checkpoint. On the `eval` split, the gate then decides what becomes of it."""
    state, recipe = run.state, run.recipe
    is_stale = split == "eval" and iteration in state.stale
    if plan.is_evaluated(state, split, iteration):
        return
    sampled, scored = SPLITS[split]
    if (job := _job(run, pools, iteration, split, run.weights(iteration))).shards:
        sample(run, sampler, scorer, iteration, sampled, job, sum(len(pool.prompts) for pool in pools))
    is_candidate = split == "eval" and iteration > 0
    best = 0 if is_stale else state.best
    control = state.shards(best, scored) if is_candidate else []
    Scoring(run, scorer, iteration, sampled).finish(control)
    if plan.has_figures(run.state, split, iteration):
        return

    shards = run.state.shards(iteration, scored)
    samples = read(run, shards)
    entry = Evaluated(
        iteration=iteration, split=split, evaluation=metrics(samples, recipe.evaluate), inputs=numbers(shards)
    )
    entry.again = is_stale
    if is_candidate:
        entry.verdict = gate.judge(samples, read(run, control), best, recipe.evaluate)
        entry.verdict.accepted |= is_stale  # training has built on it
        entry.inputs.append(state.evaluated[split, best].number)
    run.commit(entry)
    run.release_unneeded()


def start_evaluating(run: RunWriter, pools: Sequence[Pool], sampler: SamplerClient, iteration: int) -> Future[Any]:
    """Sets the sampler to work on a checkpoint that is yet to be committed. `evaluate` takes the answers."""
    return sampler.start_early(_job(run, pools, iteration, "eval", Weights(iteration)))


def _job(run: RunWriter, pools: Sequence[Pool], iteration: int, split: Split, weights: Weights) -> SamplingJob:
    recipe, sampling = run.recipe, run.recipe.evaluation_sampling
    draws = stored(run, iteration, list(draw(chain.from_iterable(pool.prompts for pool in pools), iteration, count())))
    table = JournalTable(run, iteration, SPLITS[split][0])
    spans = missing(table, range(len(draws)), recipe.generate.draws_in_a_shard(sampling))
    shards, seed = [draws[span.start : span.stop] for span in spans], derive_seed(recipe.seed, split)
    return SamplingJob(shards, sampling, seed, weights, conditioning=recipe.select if iteration else None)
