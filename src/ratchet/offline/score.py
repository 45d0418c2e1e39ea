"""`ratchet score`, and the scoring that it shares with the drop-in commands."""

import logging
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import fmean

from ratchet.errors import InputError
from ratchet.files import columns, run_rows
from ratchet.files.spool import Spool
from ratchet.files.write import Output
from ratchet.offline.result import Result
from ratchet.offline.rows import stage_rows
from ratchet.offline.shard_cache import cache_beside, job_key
from ratchet.preflight.answers import check_references
from ratchet.preflight.inputs import locate_models
from ratchet.preflight.tests import check_tests
from ratchet.recipe import Recipe
from ratchet.recipe.rewards import AnyReward, NeuralReward, rows_at_once
from ratchet.records import Row, Sample, scores_by_name
from ratchet.runtime.scorer_client import ScorerClient
from ratchet.runtime.shards import missing, run_shards
from ratchet.runtime.workers import start_workers
from ratchet.score.card import NO_REWARD_APPLIES
from ratchet.score.stage import Failures
from ratchet.select.normalize import Normalizer
from ratchet.terminal import printable

log = logging.getLogger(__name__)

_WRITTEN = ["reward", "rewards", "unscored", "final_answer", "reasoning", "prompt_truncated"]


def score_file(recipe: Recipe, path: Path) -> Result:
    output = Output(path, recipe.data.sources)
    [source], dropped = recipe.data.sources, Counter[str]()
    read = (columns.to_sample(line, source, index) for index, line in stage_rows(source, dropped))
    samples = Spool(columns.with_system(sample, recipe.data.system) for sample in read)
    rewards = array("d")

    def row(sample: Sample, normalize: Normalizer | None) -> Row:
        if sample.reward is not None:
            rewards.append(sample.reward)
        return output.merge(sample.row, reward_columns(normalize(sample) if normalize else sample))

    with scored(recipe, samples, path) as table:
        normalize = Normalizer(table) if recipe.score.normalize else None
        written = output.write(row(sample, normalize) for sample in table)
        named = scores_by_name(sample.rewards for sample in table)
    raw = " before normalizing" if recipe.score.normalize else ""
    means = ", ".join(f"{name} {fmean(values):.4f}" for name, values in named.items())
    by_name = f" By name: {printable(means)}." if len(named) > 1 else ""
    return Result(written, dropped, f"Mean reward {fmean(rewards):.4f}{raw}.{by_name}" if rewards else "")


def reward_columns(sample: Sample) -> Row:
    written = {"reward": sample.reward, "rewards": sample.rewards, "unscored": sample.unscored}
    return written | ({"reasoning": sample.reasoning} if sample.reasoning else {})


@contextmanager
def scored(recipe: Recipe, samples: Spool[Sample], output: Path) -> Iterator[Spool[Sample]]:
    """The samples with their rewards.

    Write the output within the block: until that ends well, another attempt can take up the finished shards.
    """
    rewards = recipe.score.rewards
    _require_references(samples, rewards)
    models = locate_models("", rewards, {})
    # A shard ends with its slowest request, so it holds several rounds of them.
    rounds = (4 * reward.concurrency for reward in rewards if isinstance(reward, NeuralReward))
    shard_size = max([recipe.generate.shard_size, rows_at_once(rewards), *rounds])

    def entries(scorer: ScorerClient, span: range) -> list[Row]:
        results = scorer.score([_for_rewards(samples[index]) for index in span], rewards)
        return [{name: getattr(sample, name) for name in _WRITTEN} for sample in results]

    with cache_beside(output, job_key(recipe, models, samples, _WRITTEN), len(samples)) as cache:
        if sum(map(_is_failure, cache)) > recipe.score.max_unscored * len(samples):
            cache.discard(_is_failure)  # with them it could only fail again
        if spans := missing(cache, range(len(samples)), shard_size):
            with start_workers(recipe, models, ["scorer"]) as workers:
                shards = ((span, entries(workers.scorer, span)) for span in spans)
                run_shards(cache, shards, "score", len(samples), sum(map(len, spans)))
        table, failures, truncated = Spool[Sample](), Failures(), 0
        for sample, entry in zip(samples, cache, strict=True):
            table.append(result := replace(sample, **entry))
            failures.add([result])
            truncated += result.prompt_truncated
        failures.require_at_most(recipe.score.max_unscored)
        if failures.reasons:
            log.warning("%s", failures)
        if truncated:
            log.warning("%s of %s texts were too long, and were truncated.", f"{truncated:,}", f"{len(samples):,}")
        yield table


def _for_rewards(sample: Sample) -> Sample:
    return replace(sample, row=run_rows.for_rewards(sample.row))


def _is_failure(entry: Row) -> bool:
    return entry["unscored"] not in (None, NO_REWARD_APPLIES)


def _require_references(samples: Iterable[Sample], rewards: Sequence[AnyReward]) -> None:
    for reward in rewards:
        check_tests(reward, (sample for sample in samples if reward.applies_to(sample.source)), "the file")
        check_references(reward, (sample for sample in samples if reward.applies_to(sample.source)), "the file")
        applying = (sample for sample in samples if reward.applies_to(sample.source))
        if (first := next(applying, None)) is None:
            log.warning("The reward '%s' applies to none of the rows' sources.", reward.name)
        elif reward.needs_answer and all(sample.answer is None for sample in chain([first], applying)):
            raise InputError(
                f"The reward '{reward.name}' needs reference answers, and the rows have none. Their columns: "
                f"{', '.join(first.row)}. Name the right one in the source's columns.answer."
            )
