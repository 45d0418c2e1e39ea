"""`ratchet generate`, and the sampling that it shares with `evaluate` and the drop-in commands."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from itertools import count
from pathlib import Path

from ratchet.blend.mix import draw
from ratchet.blend.pool import is_duplicate
from ratchet.files import cells, columns, examples, run_rows
from ratchet.files.spool import Spool
from ratchet.files.write import Output
from ratchet.offline.result import Result, prompt_columns
from ratchet.offline.rows import stage_rows
from ratchet.offline.shard_cache import cache_beside, job_key
from ratchet.preflight.inputs import locate_models
from ratchet.preflight.preview import previewed
from ratchet.recipe import Recipe
from ratchet.recipe.generate import Sampling
from ratchet.records import Call, Draw, Outcome, Prompt, Row, Sample
from ratchet.runtime.sampler_client import SamplingJob
from ratchet.runtime.shards import missing, run_shards
from ratchet.runtime.weights import Weights
from ratchet.runtime.workers import Workers, start_workers
from ratchet.score.stage import Failures

log = logging.getLogger(__name__)

_WRITTEN = [field.name for field in fields(Sample)[len(fields(Draw)) :] if field.name != "origin"]
_OF_EPISODES = ("turns", "tool_calls", "tool_errors", "environment_reward", "fault")


def generate_file(recipe: Recipe, path: Path) -> Result:
    output = Output(path, recipe.data.sources)
    left_out = Counter[str]()
    draws = Spool(draw(_prompts(recipe, left_out), 0, count()))
    with sampled(recipe, draws, path) as (samples, dropped):
        rows = (output.merge(each.row, response_columns(each, recipe.generate, output)) for each in samples)
        return Result(output.write(rows), left_out + dropped)


def response_columns(sample: Sample, sampling: Sampling, output: Output) -> Row:
    names = ["response", "finish_reason", *(["prompt_token_ids", "token_ids", "logprobs"] * output.is_parquet)]
    written = {name: getattr(sample, name) for name in names} | {"num_tokens": len(sample.token_ids or ())}
    if sample.transcript is not None:
        written |= {name: getattr(sample, name) for name in _OF_EPISODES}
        # Tools' arguments have no common type, so Parquet holds them as JSON.
        written["transcript"] = json.dumps(sample.transcript) if output.is_parquet else sample.transcript
        written |= {"calls": [vars(call) for call in sample.calls]} if output.is_parquet else {}
    if output.is_parquet:
        sampled_with = sample.logprobs and not sampling.reshaped_by
        written[examples.TEMPERATURE] = (sampling.temperature or None) if sampled_with else None
    stale = dict.fromkeys(cells.spellings(sample.row, ("prompt_token_ids", *examples.ABOUT_A_RESPONSE)))
    return stale | run_rows.resampled(sample.row) | prompt_columns(sample) | written


def _prompts(recipe: Recipe, dropped: Counter[str]) -> Iterator[Prompt]:
    [source], seen = recipe.data.sources, set[bytes]()
    recognised: columns.Recognised = defaultdict(set)
    for index, line in stage_rows(source, dropped):
        prompt = columns.to_labelled_prompt(line, source, index, recognised)
        if recipe.data.deduplicate and is_duplicate(prompt, seen):
            dropped["duplicate"] += 1
        else:
            yield columns.with_system(prompt, recipe.data.system)
    for warning in columns.doubts(source, recognised, recipe.data.format):
        log.warning("%s", warning)


@contextmanager
def sampled(recipe: Recipe, draws: Spool[Draw], output: Path) -> Iterator[tuple[Iterator[Sample], Counter[str]]]:
    """The draws' samples in order, and the drops, which are counted as the samples are read.

    Write the output within the block: until that ends well, another attempt can take up the finished shards.
    """
    models, sampling = locate_models(recipe.model, [], {}), recipe.generate
    dropped, truncated = Counter[str](), set[int]()
    broken = Failures()

    def samples() -> Iterator[Sample]:
        for each, entry in zip(draws, cache, strict=True):
            dropped.update(entry["dropped"])
            for written in entry["samples"]:
                if written["prompt_truncated"]:
                    truncated.add(each.draw)
                calls = [Call(**call) for call in written["calls"]]
                broken.add([sample := Sample(**vars(each) | written | {"calls": calls}, origin="sampled")])
                yield sample

    with cache_beside(output, job_key(recipe, models, draws, _WRITTEN), len(draws)) as cache:
        if recipe.generate.plays_episodes:  # an outage may be over
            cache.discard(lambda entry: any(each["fault"] for each in entry["samples"]))
        if spans := missing(cache, range(len(draws)), recipe.generate.draws_in_a_shard(sampling)):
            with start_workers(recipe, models, ["sampler"]) as workers:
                load_sampler(workers, draws, sampling)
                shards = ([draws[index] for index in span] for span in spans)
                outcomes = workers.sampler.sample(
                    SamplingJob(shards, sampling, recipe.seed, conditioning=recipe.select)
                )
                entries = map(_entries, ([draws[index].draw for index in span] for span in spans), outcomes)
                left = sum(map(len, spans)) * sampling.n
                run_shards(cache, zip(spans, entries, strict=True), "generate", len(draws) * sampling.n, left)
        yield samples(), dropped
    if broken.reasons:
        log.warning("%s", broken)
    if truncated:
        log.warning("%s of %s prompts were too long, and were truncated.", f"{len(truncated):,}", f"{len(draws):,}")


def load_sampler(workers: Workers, draws: Iterable[Draw], sampling: Sampling) -> None:
    """Warns first of what the model would not be shown."""
    for warning in workers.pool.sampler.remote.preview(previewed(draws), sampling).warnings:
        log.warning("%s", warning)
    workers.sampler.load(Weights())


def _entries(numbers: Sequence[int], outcome: Outcome[Sample]) -> list[Row]:
    """What sampling added to each of these draws."""
    entries: dict[int, Row] = {number: {"samples": [], "dropped": []} for number in numbers}
    for sample in outcome.kept:
        names = _WRITTEN if sample.transcript is None else [*_WRITTEN, "prompt", "tools"]
        written = {name: getattr(sample, name) for name in names} | {"calls": [vars(call) for call in sample.calls]}
        entries[sample.draw]["samples"].append(written)
    for drop in outcome.dropped:
        entries[drop.draw]["dropped"].append(drop.reason)
    return list(entries.values())
