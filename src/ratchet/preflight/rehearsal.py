"""`ratchet check --try`: one small iteration that stores nothing, and the run's time as projected from it."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import chain, groupby

from ratchet import progress
from ratchet.blend.mix import Mix, draw
from ratchet.blend.responses import responses_of
from ratchet.errors import InputError
from ratchet.estimate.work import most_examples, most_prompts
from ratchet.files.read import quietly
from ratchet.generate.teacher import questions, to_samples
from ratchet.history.measure import roles_of, samples_held_out
from ratchet.history.passes import Passes
from ratchet.history.state import State
from ratchet.preflight.inputs import Inputs
from ratchet.preflight.references import fetched
from ratchet.recipe import Recipe
from ratchet.recipe.generate import Sampling
from ratchet.records import Draw, Outcome, Sample, batched
from ratchet.roles.teaching import distils
from ratchet.runtime.launcher import on_one_machine
from ratchet.runtime.sampler_client import SamplingJob
from ratchet.runtime.weights import Weights
from ratchet.runtime.workers import Workers, start_workers
from ratchet.store.location import open_store
from ratchet.store.reply_log import ReplyLog
from ratchet.workers.lifetime import scratch_folder

_STEPS_TIMED = 2
_FORWARD_PASS = 1 / 3
"""Its share of a training step's arithmetic."""


@dataclass(frozen=True)
class Rehearsal:
    samples: list[Sample]
    skipped: Counter[str]
    """Responses that could not be asked for, by reason."""
    kept: int
    """Of the samples, by the selector."""
    seconds: dict[str, float]
    """Projected for the whole run, by stage. A stage that could not be timed is absent."""

    @property
    def groups(self) -> list[list[Sample]]:
        return [list(group) for _, group in groupby(self.samples, key=lambda each: each.draw)]


def rehearse(recipe: Recipe, count: int, store: str | None) -> Rehearsal:
    """On the first prompts that the run would draw, with the starting model, and never on a cluster."""
    with fetched(recipe, store) as (recipe, _):
        with quietly():  # `check` has given the readers' warnings
            inputs = Inputs(recipe, State())
        with start_workers(on_one_machine(recipe), inputs.models, roles_of(recipe)) as workers:
            return _Rehearser(recipe, inputs, workers).rehearse(count)


class _Rehearser:
    def __init__(self, recipe: Recipe, inputs: Inputs, workers: Workers) -> None:
        self._recipe, self._inputs, self._workers = recipe, inputs, workers
        self._each: dict[str, float] = {}
        """Seconds for one response, or in training for one example."""

    def rehearse(self, count: int) -> Rehearsal:
        recipe, inputs = self._recipe, self._inputs
        count = min(count, inputs.rows)
        draws = list(draw(Mix(inputs.training, recipe.seed), 1, range(count)))
        if recipe.generate.by == "data":
            outcome = Outcome(responses_of(draws, inputs.training))
        elif recipe.generate.by == "teacher":
            outcome = self._ask_the_teacher(draws)
        else:
            outcome = self._sample(draws, recipe.generate, "generate")
        if not outcome.kept:
            raise InputError(f"None of the {count} prompts got a response: {progress.tally(outcome.drop_counts)}.")
        samples = self._score(outcome.kept)
        if recipe.generate.by == "model":
            self._each["evaluate"] = self._each["generate"]
        elif samples_held_out(recipe):
            held_out = chain.from_iterable(pool.prompts for pool in inputs.held_out["eval"])
            self._sample(list(draw(held_out, 0, range(count))), recipe.evaluation_sampling, "evaluate")
        kept = self._select(samples)
        examples = self._train(kept or self._select(_with_made_up_rewards(samples)))
        in_an_iteration = most_prompts(recipe) * examples / count if kept else most_examples(recipe)
        return Rehearsal(samples, outcome.drop_counts, len(kept), self._project(in_an_iteration))

    def _sample(self, draws: Sequence[Draw], sampling: Sampling, stage: str) -> Outcome[Sample]:
        self._workers.sampler.load(Weights())
        shards = list(batched(draws, self._recipe.generate.draws_in_a_shard(sampling)))
        job = SamplingJob(shards, sampling, self._recipe.seed, conditioning=self._recipe.select)
        with self._timed(stage, len(draws) * sampling.n):
            outcomes = list(self._workers.sampler.sample(job))
        return Outcome(
            [each for one in outcomes for each in one.kept], [each for one in outcomes for each in one.dropped]
        )

    def _ask_the_teacher(self, draws: Sequence[Draw]) -> Outcome[Sample]:
        recipe, workers = self._recipe, self._workers
        assert recipe.teacher
        asked = questions(draws, range(recipe.generate.n), recipe, recipe.teacher.model)
        with scratch_folder() as folder, self._timed("generate", len(asked)):
            with closing(workers.teacher.answer([asked], ReplyLog(open_store(folder), 1), lambda: None)) as answering:
                [replies] = answering
            workers.teacher.drain()
        written = to_samples(draws, asked, replies, recipe.teacher.keep_reasoning)
        tokenized = workers.pool.trainer.remote.tokenize(written.kept)
        return Outcome(tokenized.kept, [*written.dropped, *tokenized.dropped])

    def _score(self, samples: list[Sample]) -> list[Sample]:
        rewards, scorer = self._recipe.score.rewards, self._workers.scorer
        scorer.prepare(rewards, weights=True)
        if rewards or distils(self._recipe):
            with self._timed("score", len(samples)):
                samples = scorer.score(samples, rewards) if rewards else samples
                samples = scorer.with_teacher_logprobs(samples) if distils(self._recipe) else samples
        return samples

    def _select(self, samples: list[Sample]) -> list[Sample]:
        recipe = self._recipe
        if recipe.generate.by == "data":
            return samples
        if distils(recipe):
            return [replace(each, advantage=0.0) for each in samples if each.teacher_logprobs]
        return self._workers.pool.select(samples).kept

    def _train(self, samples: Sequence[Sample]) -> int:
        """Returns how many examples the samples make. The weights are thrown away."""
        if not samples:
            return 0
        trainer = self._workers.weights.load_trainer(Weights(), to_change=True)
        work = trainer.begin(samples, self._recipe.seed, steps_before=0)
        with self._timed("measure", work.examples):
            for span in work.spans_to_measure():
                trainer.recall(span.start, trainer.measure(span, at_start=True))
        paces = []
        for index in range(min(work.steps, _STEPS_TIMED)):  # the first also makes the optimizer's state
            started, examples = time.monotonic(), trainer.step(index).examples
            paces.append((time.monotonic() - started) / examples)
        self._each["train"] = min(paces)
        return work.examples

    def _project(self, in_an_iteration: float) -> dict[str, float]:
        recipe, inputs, each = self._recipe, self._inputs, self._each
        if recipe.generate.by == "data":
            sizes = list(Passes(recipe, inputs.rows).sizes())
            iterations, responses, examples = len(sizes), sum(sizes), float(sum(sizes))
        else:
            iterations = recipe.iterations
            responses = iterations * most_prompts(recipe) * recipe.generate.n
            examples = iterations * in_an_iteration * ((iterations + 1) / 2 if recipe.select.accumulate else 1)
        gate, test = (sum(len(pool.prompts) for pool in inputs.held_out[split]) for split in ("eval", "test"))
        evaluated = (-(-iterations // recipe.checkpoint_every) + 1) * gate + 2 * test
        seconds = {stage: responses * pace for stage, pace in each.items() if stage in ("generate", "score")}
        if "train" in each:
            seconds["train"] = examples * (each["train"] * recipe.epochs_in_an_iteration + each["measure"])
        if "evaluate" in each:
            seconds["evaluate"] = evaluated * recipe.evaluate.answers * (each["evaluate"] + each.get("score", 0))
        elif "train" in each:
            seconds["evaluate"] = evaluated * (each["train"] * _FORWARD_PASS + each["measure"])
        return seconds

    @contextmanager
    def _timed(self, stage: str, count: int) -> Iterator[None]:
        started = time.monotonic()
        with progress.track(stage, count):
            yield
        self._each[stage] = (time.monotonic() - started) / count


def _with_made_up_rewards(samples: Sequence[Sample]) -> list[Sample]:
    """So that training can be timed, although the selector would keep nothing."""
    return [replace(each, reward=float(each.k % 2 == 0), unscored=None, finish_reason="stop") for each in samples]
