"""One stage over plain files, with no store: the same stage functions and workers as in the loop."""

import hashlib
import json
import logging
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from ratchet.files import columns, examples
from ratchet.files.read import read_rows
from ratchet.files.spool import Spool
from ratchet.files.write import Output, batched, new_folder, require_free_folder
from ratchet.recipe import Recipe
from ratchet.recipe.sections import Sampling
from ratchet.records import Draw, Evaluation, Prompt, Row, Sample
from ratchet.run.check import PROMPTS_PREVIEWED, check_rewards
from ratchet.run.crew import Crew, Weights, hire
from ratchet.run.inputs import locate_models
from ratchet.run.training import spans_to_measure
from ratchet.score.stage import Failures
from ratchet.seeds import derive_seed
from ratchet.select.conditional import asking_for_target
from ratchet.select.normalize import Normalizer
from ratchet.select.stage import nothing_kept, select, too_many_cut_off

log = logging.getLogger(__name__)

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
        if output.is_parquet:
            sampled_with = sample.logprobs and not recipe.generate.reshaped_by
            written[examples.TEMPERATURE] = (recipe.generate.temperature or None) if sampled_with else None
        stale = dict.fromkeys(columns.spellings(sample.row, ("prompt_token_ids", *examples.ABOUT_A_RESPONSE)))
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

    def scored(crew: Crew) -> Iterator[Sample]:
        nonlocal total, scored_rows
        for batch in batched(samples, _ROWS_AT_ONCE):
            results = crew.score(batch, rewards)
            failures.add(results)
            total += sum(sample.reward or 0.0 for sample in results)
            scored_rows += sum(sample.reward is not None for sample in results)
            yield from results
        failures.require_at_most(recipe.score.max_unscored)

    def row(sample: Sample) -> Row:
        written = {"reward": sample.reward, "rewards": sample.rewards, "unscored": sample.unscored}
        return output.merge(sample.row, written | ({"reasoning": sample.reasoning} if sample.reasoning else {}))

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
        table: Iterable[Sample] = scored(crew)
        if recipe.score.normalize:
            table = Spool(table)
            table = map(Normalizer(table), table)
        written = output.write(map(row, table))
    if failures.reasons:
        log.warning("%s", failures)
    raw = " before normalizing" if recipe.score.normalize else ""
    return Result(written, Counter(), f"Mean reward {total / scored_rows:.4f}{raw}." if scored_rows else "")


def select_file(recipe: Recipe, path: Path) -> Result:
    output = Output(path, recipe.data.sources)
    [source] = recipe.data.sources
    samples, keys, cut_off = Spool[Sample](), bytearray(), 0
    for index, line in enumerate(read_rows(source)):
        sample = columns.to_sample(line, source, index)
        samples.append(replace(sample, reward=columns.number(line, "reward", "Run `ratchet score` on the file first.")))
        key = sample.prompt if columns.cell(line, "prompt_id") is None else {"id": sample.prompt_id}
        keys += hashlib.blake2b(json.dumps(key, sort_keys=True).encode(), digest_size=16).digest()
        cut_off += not sample.finished
    normalize = Normalizer(samples) if recipe.score.normalize else lambda sample: sample

    def rows(kept: Mapping[int, Sample], sample: Sample) -> list[Row]:
        if recipe.select.method == "pairs":
            return [examples.pair_row(sample, kept[k]) for k in sample.beats]
        written: Row = dict.fromkeys(columns.spellings(sample.row, ["advantage"]))
        written |= {"reward": sample.reward} if recipe.score.normalize else {}
        written |= {} if sample.advantage is None else {"advantage": sample.advantage}
        if recipe.select.method == "conditional":
            written |= dict.fromkeys(columns.spellings(sample.row, ["prompt_token_ids"]))
            written |= {"prompt": sample.prompt, "response": sample.response}
        return [output.merge(sample.row, written)]

    # Groups come in no useful order, so their rows wait on disk under the number of the row that they came from.
    selected, places, dropped = Spool[list[Row]](), array("q", [-1]) * len(samples), Counter[str]()
    with progress.track("select", len(samples)):
        for group in _groups(keys):
            members = [replace(normalize(samples[index]), draw=group[0], k=index) for index in group]
            if recipe.select.method in ("pairs", "groups") and any(
                each.prompt != members[0].prompt for each in members
            ):
                raise InputError(
                    f"In {source.path}, different prompts have the prompt_id '{members[0].prompt_id}', and their "
                    "answers cannot be compared. Correct that column, or remove it to group by the prompt."
                )
            outcome = select(members, recipe.select, recipe.seed)
            dropped += outcome.drop_counts
            kept = {sample.k: sample for sample in outcome.kept}
            for index, sample in kept.items():
                places[index] = len(selected)
                selected.append(rows(kept, sample))
    reason = too_many_cut_off(len(samples), cut_off, recipe.select)
    if not selected:
        raise RatchetError(reason or nothing_kept(dropped))
    if reason:
        log.warning("%s", reason)
    written = output.write(row for place in places if place >= 0 for row in selected[place])
    remark = f"Each is a pair, and they hold {len(selected):,} answers." if recipe.select.method == "pairs" else ""
    return Result(written, dropped, remark)


def train_file(recipe: Recipe, folder: Path) -> Result:
    [source], settings, dropped = recipe.data.sources, recipe.train, Counter[str]()
    require_free_folder(folder)
    if "loss" not in settings.model_fields_set and (loss := examples.loss_for(source)) != settings.loss:
        log.info("The file's columns are those of the %s loss, so that is used.", loss)
        settings.loss = loss  # type: ignore[assignment]
    if settings.loss == "grpo":
        recipe.generate.temperature = examples.sampling_temperature(source) or recipe.generate.temperature
    samples = []
    for sample in examples.read_examples(source, settings.loss, dropped):
        if sample.finished or settings.loss != "sft" or recipe.select.keep_cut_off:
            samples.append(columns.with_system(sample, recipe.data.system))
        else:
            dropped["cut_off"] += 1
    if not samples:
        advice = " To train on cut-off answers all the same, set select.keep_cut_off." if dropped["cut_off"] else ""
        raise InputError(f"No row of {source.path} can be trained on: {progress.tally(dropped)}.{advice}")
    with new_folder(folder) as draft, hire(recipe, locate_models(recipe.model, [], {}), ["trainer"]) as crew:
        trainer = crew.load_trainer(Weights())
        work = trainer.begin(samples, derive_seed(recipe.seed, "train", 0), steps_before=0)
        with progress.track("log-probs", work.to_measure):
            for span in spans_to_measure(work):
                trainer.recall(span.start, trainer.measure(span))
        with progress.track("train", work.examples * settings.epochs):
            steps = [trainer.step(index) for index in range(work.steps)]
        trainer.save_model(draft)
    remark = f"Steps: {len(steps):,}, with a mean loss of {fmean(step.loss for step in steps):.4f}."
    return Result(work.examples, dropped + work.dropped, remark)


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
    size = max(recipe.generate.shard_size // sampling.n, 1)
    for several in batched(draws, size * _SHARDS_AT_ONCE):
        prompts = {each.draw: each.prompt for each in several}
        shards = list(batched((asking_for_target(each, recipe.select) for each in several), size))
        for outcome in crew.sample(shards, sampling, seed, Weights()):
            dropped += outcome.drop_counts
            yield from (replace(sample, prompt=prompts[sample.draw]) for sample in outcome.kept)


def _groups(keys: bytearray) -> Iterator[Sequence[int]]:
    """The indices that share each 16-byte key, in their order."""
    table = np.frombuffer(keys, dtype="S16")
    order = np.argsort(table, kind="stable")
    for _, group in groupby(order, key=table.__getitem__):
        yield [int(index) for index in group]
