"""`ratchet generate`, and the sampling that it shares with `evaluate` and the drop-in commands."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from itertools import count
from pathlib import Path

from ratchet import progress
from ratchet.blend.mix import draw
from ratchet.blend.pool import is_duplicate
from ratchet.files import cells, columns, examples, run_rows
from ratchet.files.spool import Spool
from ratchet.files.write import Output
from ratchet.loop.images import previewed
from ratchet.offline.result import Result, prompt_columns
from ratchet.offline.rows import stage_rows
from ratchet.offline.shard_cache import cache_beside, job_key
from ratchet.preflight.inputs import locate_models
from ratchet.recipe import Recipe
from ratchet.recipe.generate import Sampling
from ratchet.records import Draw, Outcome, Prompt, Row, Sample, batched
from ratchet.runtime.pool import Weights, WorkerPool, start_workers
from ratchet.select.conditional import asking_for_target

log = logging.getLogger(__name__)

_SHARDS_AT_ONCE = 512
_WRITTEN = [field.name for field in fields(Sample)[len(fields(Draw)) :]]


def generate_file(recipe: Recipe, path: Path) -> Result:
    output = Output(path, recipe.data.sources)
    left_out = Counter[str]()
    draws = Spool(draw(_prompts(recipe, left_out), 0, count()))

    def row(sample: Sample) -> Row:
        names = ["response", "finish_reason", *(["prompt_token_ids", "token_ids", "logprobs"] * output.is_parquet)]
        written = {name: getattr(sample, name) for name in names} | {"num_tokens": len(sample.token_ids or ())}
        if output.is_parquet:
            sampled_with = sample.logprobs and not recipe.generate.reshaped_by
            written[examples.TEMPERATURE] = (recipe.generate.temperature or None) if sampled_with else None
        stale = dict.fromkeys(cells.spellings(sample.row, ("prompt_token_ids", *examples.ABOUT_A_RESPONSE)))
        return output.merge(sample.row, stale | run_rows.resampled(sample.row) | prompt_columns(sample) | written)

    with sampled(recipe, draws, path) as (samples, dropped):
        return Result(output.write(map(row, samples)), left_out + dropped)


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

    def samples() -> Iterator[Sample]:
        for each, entry in zip(draws, cache, strict=True):
            dropped.update(entry["dropped"])
            for written in entry["samples"]:
                if written["prompt_truncated"]:
                    truncated.add(each.draw)
                yield Sample(**vars(each), **written)

    with cache_beside(output, job_key(recipe, models, draws, _WRITTEN), len(draws)) as cache:
        if spans := list(cache.missing(recipe.generate.draws_in_a_shard(sampling))):
            with start_workers(recipe, models, ["sampler"]) as crew:
                for warning in crew.sampler.preview(previewed(draws), sampling).warnings:
                    log.warning("%s", warning)
                crew.load_sampler(Weights())
                with progress.track("generate", len(draws) * sampling.n, cache.done * sampling.n):
                    shards = ([draws[index] for index in span] for span in spans)
                    outcomes = sample_shards(crew, recipe, shards, sampling, recipe.seed)
                    for span, outcome in zip(spans, outcomes, strict=True):
                        cache.put(span, _entries([draws[index].draw for index in span], outcome))
        yield samples(), dropped
    if truncated:
        log.warning("%s of %s prompts were too long, and were truncated.", f"{len(truncated):,}", f"{len(draws):,}")


def sample_shards(
    crew: WorkerPool, recipe: Recipe, shards: Iterable[Sequence[Draw]], sampling: Sampling, seed: int
) -> Iterator[Outcome[Sample]]:
    for several in batched(shards, _SHARDS_AT_ONCE):
        prompts = {each.draw: each.prompt for shard in several for each in shard}
        asked = [[asking_for_target(each, recipe.select) for each in shard] for shard in several]
        for outcome in crew.sample(asked, sampling, seed, Weights()):
            yield replace(outcome, kept=[replace(sample, prompt=prompts[sample.draw]) for sample in outcome.kept])


def _entries(numbers: Sequence[int], outcome: Outcome[Sample]) -> list[Row]:
    """What sampling added to each of these draws."""
    entries: dict[int, Row] = {number: {"samples": [], "dropped": []} for number in numbers}
    for sample in outcome.kept:
        entries[sample.draw]["samples"].append({name: getattr(sample, name) for name in _WRITTEN})
    for drop in outcome.dropped:
        entries[drop.draw]["dropped"].append(drop.reason)
    return list(entries.values())
