"""One stage over plain files, with no store: the same stage functions and workers as in the loop."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count, groupby, islice
from pathlib import Path
from statistics import fmean

import numpy as np

from ratchet import progress
from ratchet.blend.mix import Mix, draw
from ratchet.blend.pool import Pool
from ratchet.errors import InputError, RatchetError
from ratchet.evaluate.figures import evaluate
from ratchet.files import columns
from ratchet.files.read import read_rows
from ratchet.files.spool import Spool
from ratchet.files.write import Output, batched, new_folder
from ratchet.recipe import Recipe
from ratchet.recipe.sections import Sampling
from ratchet.records import Draw, Evaluation, Prompt, Row, Sample
from ratchet.run.check import PROMPTS_PREVIEWED, check_rewards
from ratchet.run.crew import Crew, Weights, hire
from ratchet.run.inputs import locate_models
from ratchet.score.stage import Failures
from ratchet.seeds import derive_seed
from ratchet.select.stage import select, why_not_train

log = logging.getLogger(__name__)

_ABOUT_A_RESPONSE = ("prompt_token_ids", "token_ids", "logprobs", "reward", "rewards", "unscored")
_ROWS_AT_ONCE = 1024
_SHARDS_AT_ONCE = 512


@dataclass(frozen=True)
class Result:
    rows: int
    dropped: Counter[str]
    remark: str = ""


def blend_files(recipe: Recipe, path: Path) -> Result:
    """Every row once and in order, unless weights or a number of prompts ask for a mix."""
    output = Output(path, recipe.data.sources)
    pools = [Pool(source, recipe.data.system) for source in recipe.data.sources]
    prompts: Iterable[Prompt] = chain.from_iterable(pool.prompts for pool in pools)
    sized = "prompts_per_iteration" in recipe.data.model_fields_set
    if sized or any(source.weight for source in recipe.data.sources):
        size = recipe.data.prompts_per_iteration if sized else sum(len(pool.prompts) for pool in pools)
        prompts = islice(Mix(pools, recipe.seed), size)
    return Result(output.write(output.merge(prompt.row, _prompt_columns(prompt)) for prompt in prompts), Counter())


def generate_file(recipe: Recipe, path: Path) -> Result:
    output = Output(path, recipe.data.sources)
    [source] = recipe.data.sources
    labelled = (columns.to_labelled_prompt(line, source, index) for index, line in enumerate(read_rows(source)))
    prompts = Spool(columns.with_system(prompt, recipe.data.system) for prompt in labelled)
    dropped = Counter[str]()

    def row(sample: Sample) -> Row:
        names = ["response", "finish_reason", *(["prompt_token_ids", "token_ids", "logprobs"] * output.is_parquet)]
        written = {name: getattr(sample, name) for name in names} | {"num_tokens": len(sample.token_ids or ())}
        stale = dict.fromkeys(name for name in _ABOUT_A_RESPONSE if name in sample.row)
        return output.merge(sample.row, stale | _prompt_columns(sample) | written)

    with hire(recipe, locate_models(recipe.model, [], {}), ["sampler"]) as crew:
        crew.sampler.preview(list(islice(prompts, PROMPTS_PREVIEWED)), recipe.generate)
        crew.load_sampler(Weights())
        with progress.track("generate", len(prompts) * recipe.generate.n):
            samples = _sample(crew, recipe, draw(prompts, 0, count()), recipe.generate, recipe.seed, dropped)
            return Result(output.write(map(row, samples)), dropped)


def score_file(recipe: Recipe, path: Path) -> Result:
    output = Output(path, recipe.data.sources)
    rewards, failures = recipe.score.rewards, Failures()
    total, scored_rows = 0.0, 0

    def rows(crew: Crew) -> Iterator[Row]:
        nonlocal total, scored_rows
        for batch in batched(samples, _ROWS_AT_ONCE):
            scored = crew.score(batch, rewards)
            failures.add(scored)
            for sample in scored:
                total += sample.reward or 0.0
                scored_rows += sample.reward is not None
                written = {"reward": sample.reward, "rewards": sample.rewards, "unscored": sample.unscored}
                if sample.reasoning:
                    written["reasoning"] = sample.reasoning
                yield output.merge(sample.row, written)
        failures.require_at_most(recipe.score.max_unscored)

    samples = Spool(_read_samples(recipe))
    for reward in rewards:
        applying = (sample for sample in samples if reward.applies_to(sample.source))
        if (first := next(applying, None)) is None:
            log.warning("The reward '%s' applies to none of the rows' sources.", reward.name)
        elif reward.needs_answer and all(sample.answer is None for sample in chain([first], applying)):
            raise InputError(
                f"The reward '{reward.name}' needs reference answers, and the rows have none. Their columns: "
                f"{', '.join(first.row)}. Name the right one in the source's columns.answer."
            )
    with hire(recipe, locate_models("", rewards, {}), ["scorer"]) as crew, progress.track("score", len(samples)):
        written = output.write(rows(crew))
    if failures.reasons:
        log.warning("%s", failures)
    return Result(written, Counter(), f"Mean reward {total / scored_rows:.4f}." if scored_rows else "")


def select_file(recipe: Recipe, path: Path) -> Result:
    output = Output(path, recipe.data.sources)
    [source] = recipe.data.sources
    samples = Spool[Sample]()
    keys = bytearray()
    for index, line in enumerate(read_rows(source)):
        sample = replace(columns.to_sample(line, source, index), reward=columns.stated_reward(line))
        samples.append(sample)
        key = {"id": sample.prompt_id} if columns.has_prompt_id(line) else sample.prompt
        keys += hashlib.blake2b(json.dumps(key, sort_keys=True).encode(), digest_size=16).digest()

    keep, dropped = bytearray(len(samples)), Counter[str]()
    with progress.track("select", len(samples)):
        for group in _groups(keys):
            outcome = select([replace(samples[index], draw=0, k=index) for index in group], recipe.select)
            dropped += outcome.drop_counts
            for sample in outcome.kept:
                keep[sample.k] = True
    if reason := why_not_train(keep.count(True), dropped, recipe.select):
        if not any(keep):
            raise RatchetError(reason)
        log.warning("%s", reason)
    return Result(output.write(samples[index].row for index in range(len(samples)) if keep[index]), dropped)


def train_file(recipe: Recipe, folder: Path) -> Result:
    samples = [replace(sample, row={}) for sample in _read_samples(recipe)]
    usable = [sample for sample in samples if sample.finished or recipe.select.keep_cut_off]
    if not usable:
        raise InputError("Every answer is cut off. To train on them all the same, set select.keep_cut_off.")
    with new_folder(folder) as draft, hire(recipe, locate_models(recipe.model, [], {}), ["trainer"]) as crew:
        trainer = crew.load_trainer(Weights())
        total, dropped = trainer.begin(usable, derive_seed(recipe.seed, "train", 0), steps_before=0)
        with progress.track("train", len(usable) * recipe.train.epochs):
            steps = [trainer.step(index) for index in range(total)]
        trainer.save_model(draft)
    dropped += Counter(cut_off=len(samples) - len(usable))
    remark = f"Steps: {len(steps):,}, with a mean loss of {fmean(step.loss for step in steps):.4f}."
    return Result(len(samples) - dropped.total(), dropped, remark)


def evaluate_files(recipe: Recipe) -> Evaluation:
    pools = [Pool(source, recipe.data.system) for source in recipe.data.sources]
    rewards, sampling, dropped = recipe.evaluation_rewards, recipe.evaluation_sampling, Counter[str]()
    for pool in pools:
        for warning in check_rewards(pool, rewards):
            log.warning("%s", warning)
    draws = list(draw(chain.from_iterable(pool.prompts for pool in pools), 0, count()))
    with hire(recipe, locate_models(recipe.model, rewards, {}), ["sampler", "scorer"]) as crew:
        crew.prepare(rewards, weights=True)
        crew.sampler.preview(draws[:PROMPTS_PREVIEWED], sampling)
        crew.load_sampler(Weights())
        with progress.track("generate", len(draws) * sampling.n):
            samples = list(_sample(crew, recipe, draws, sampling, derive_seed(recipe.seed, "eval"), dropped))
        samples = crew.score(samples, rewards)
    Failures().add(samples).require_at_most(recipe.score.max_unscored)
    if dropped:
        log.warning("Left out: %s.", progress.tally(dropped))
    return evaluate(samples, recipe.evaluate)


def _prompt_columns(prompt: Prompt) -> Row:
    return {"prompt_id": prompt.prompt_id, "prompt": prompt.prompt, "answer": prompt.answer, "source": prompt.source}


def _read_samples(recipe: Recipe) -> Iterator[Sample]:
    [source] = recipe.data.sources
    for index, line in enumerate(read_rows(source)):
        yield columns.with_system(columns.to_sample(line, source, index), recipe.data.system)


def _sample(
    crew: Crew, recipe: Recipe, draws: Iterable[Draw], sampling: Sampling, seed: int, dropped: Counter[str]
) -> Iterator[Sample]:
    shards = batched(draws, max(recipe.generate.shard_size // sampling.n, 1))
    for several in batched(shards, _SHARDS_AT_ONCE):
        for outcome in crew.sample(several, sampling, seed, Weights()):
            dropped += outcome.drop_counts
            yield from outcome.kept


def _groups(keys: bytearray) -> Iterator[Sequence[int]]:
    """The indices that share each 16-byte key, in their order."""
    table = np.frombuffer(keys, dtype="S16")
    order = np.argsort(table, kind="stable")
    for _, group in groupby(order, key=table.__getitem__):
        yield [int(index) for index in group]
