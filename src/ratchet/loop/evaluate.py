"""The evaluate stage: a checkpoint's answers to held-out prompts, its metrics, and the gate's verdict."""

from collections.abc import Sequence
from concurrent.futures import Future
from itertools import accumulate, chain, count
from typing import Any

from ratchet.blend.mix import draw
from ratchet.blend.pool import Pool
from ratchet.evaluate.compare import Scale, Scores
from ratchet.evaluate.metrics import evaluate as metrics
from ratchet.history import plan
from ratchet.history.gate import Gate, Standing
from ratchet.history.guards import job_start
from ratchet.history.measure import samples_held_out
from ratchet.history.state import State
from ratchet.loop.generate import sample
from ratchet.loop.images import stored
from ratchet.loop.rows import assess
from ratchet.loop.score import Scoring
from ratchet.loop.shards import JournalTable, numbers, read
from ratchet.loop.writer import RunWriter
from ratchet.measures import merit_of
from ratchet.recipe.evaluate import Evaluate
from ratchet.runtime.sampler_client import SamplerClient, SamplingJob
from ratchet.runtime.shards import missing
from ratchet.runtime.weights import Weights
from ratchet.runtime.workers import Workers
from ratchet.seeds import derive_seed
from ratchet.store.entries import Evaluated, Split
from ratchet.store.objects import Store
from ratchet.store.tables import SPLITS, decode


def evaluate(run: RunWriter, pools: Sequence[Pool], workers: Workers, iteration: int, split: Split) -> None:
    """Measure an iteration's checkpoint. On the `eval` split, the gate decides after each wave whether that is enough.

    A resume goes through the committed waves again without sampling, and so stops where the first attempt would have.
    """
    state, settings = run.state, run.recipe.evaluate
    if plan.is_evaluated(state, split, iteration):
        return
    sampled, scored = SPLITS[split]
    is_stale = split == "eval" and iteration in state.stale
    is_candidate = split == "eval" and iteration > 0
    best = 0 if is_stale else state.best
    held_out = _HeldOut(run, pools, iteration, split)
    control = state.shards(best, scored) if is_candidate else []
    is_judged = is_candidate and not plan.has_figures(state, split, iteration)
    standing, verdict = _standing(run, held_out, iteration, best) if is_judged else None, None
    for waves, end in enumerate(held_out.ends, 1):
        if samples_held_out(run.recipe):
            job, spans = held_out.job(end, run.weights(iteration))
            if spans:
                sample(run, workers.sampler, workers.scorer, iteration, sampled, job, spans, end)
            if standing or waves == len(held_out.ends):  # `max_unscored` is about the whole table, if there is one
                Scoring(run, workers.scorer, iteration, sampled).finish(control)
        else:
            assess(run, workers.weights, pools, iteration, split, held_out.draws[:end])
        if standing and (verdict := held_out.gate.judge(held_out.scores(iteration), standing, waves, not is_stale)):
            break
    if plan.has_figures(run.state, split, iteration):
        return

    shards = run.state.shards(iteration, scored)
    samples = sorted(read(run, shards), key=lambda sample: sample.draw)
    entry = Evaluated(iteration=iteration, split=split, evaluation=metrics(samples, settings), inputs=numbers(shards))
    entry.again, entry.verdict = is_stale, verdict
    if verdict:
        verdict.accepted |= is_stale  # training has built on it
        verdict.accepted |= run.recipe.generate.by == "data"  # to undo it would skip its rows, or repeat them for ever
        entry.inputs.append(state.evaluated[split, best].number)
    run.commit(entry)
    run.release_unneeded()


def start_evaluating(run: RunWriter, pools: Sequence[Pool], sampler: SamplerClient, iteration: int) -> Future[Any]:
    """Sets the sampler to work on a checkpoint that is yet to be committed. `evaluate` takes the responses."""
    held_out = _HeldOut(run, pools, iteration, "eval")
    return sampler.start_early(held_out.job(held_out.ends[0], Weights(iteration))[0])


class _HeldOut:
    """A split's prompts, in the order in which a checkpoint answers them."""

    def __init__(self, run: RunWriter, pools: Sequence[Pool], iteration: int, split: Split) -> None:
        self._run, self._iteration, self._split = run, iteration, split
        prompts = chain.from_iterable(pool.prompts for pool in pools)
        draws = stored(run, iteration, list(draw(prompts, iteration, count())))
        sources = [pool.source.name for pool in pools for _ in pool.prompts]
        self.gate = Gate(run.recipe.evaluate if split == "eval" else Evaluate(), sources, run.recipe.seed)
        self.ends = list(accumulate(map(len, self.gate.waves)))
        self.draws = [draws[number] for wave in self.gate.waves for number in wave]

    def job(self, end: int, weights: Weights) -> tuple[SamplingJob, list[range]]:
        """For those of the first so many prompts that have no response yet."""
        run, recipe, sampling = self._run, self._run.recipe, self._run.recipe.evaluation_sampling
        assert run.state.opened
        table = JournalTable(run, self._iteration, SPLITS[self._split][0])
        spans = missing(table, range(end), recipe.generate.draws_in_a_shard(sampling))
        shards, seed = [self.draws[span.start : span.stop] for span in spans], derive_seed(recipe.seed, self._split)
        conditioning = recipe.select if self._iteration else None
        return SamplingJob(shards, sampling, seed, weights, 0, conditioning, run.state.opened.same_seeds), spans

    def scores(self, iteration: int, of: tuple[Store, State] | None = None) -> Scores:
        """In this run, or in another that measures as it does."""
        folder, state = of or (self._run.folder, self._run.state)
        shards = state.shards(iteration, "eval_scores")
        samples = (sample for shard in shards for sample in decode(folder.read_checked(shard.file)))
        answers = 2 if self._run.state.measure == "accuracy" else self._run.recipe.evaluate.answers
        return Scores.of(samples, len(self.draws), answers)


def _standing(run: RunWriter, held_out: _HeldOut, iteration: int, best: int) -> Standing:
    state, recipe = run.state, run.recipe
    start, incumbent, leader = (state.evaluated["eval", each].evaluation for each in (0, best, state.leader))
    return Standing(
        best=held_out.scores(best),
        start=held_out.scores(0, job_start(state, run.folder.parent)) if recipe.evaluate.guards else None,
        scale=Scale.of(recipe.evaluation_rewards, start),
        against=best,
        number=sum(each <= iteration for each in state.trained),
        record=max((merit_of(leader) or 0.0) - (merit_of(incumbent) or 0.0), 0.0),
    )
