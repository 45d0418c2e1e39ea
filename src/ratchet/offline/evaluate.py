"""`ratchet evaluate`: `generate` and then `score` under the evaluation's settings, for one model or for two."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from itertools import chain, count
from pathlib import Path

from ratchet.blend.mix import draw
from ratchet.blend.pool import read_pools
from ratchet.errors import InputError
from ratchet.evaluate import betting
from ratchet.evaluate.compare import ROUNDING, Comparison, Scale, Scores, compare
from ratchet.evaluate.metrics import evaluate
from ratchet.files.columns import identity
from ratchet.files.spool import Spool
from ratchet.files.write import Output
from ratchet.offline.generate import response_columns, sampled
from ratchet.offline.score import reward_columns, scored
from ratchet.preflight.check import check_rewards
from ratchet.preflight.inputs import locate_models
from ratchet.progress import tally
from ratchet.recipe import Recipe
from ratchet.recipe.evaluate import Evaluate
from ratchet.recipe.score import Score
from ratchet.records import Draw, Row, Sample
from ratchet.runtime.workers import start_workers
from ratchet.seeds import derive_seed
from ratchet.workers.lifetime import scratch_folder

log = logging.getLogger(__name__)


def evaluate_files(recipe: Recipe, path: Path | None = None, against: str | None = None) -> Row:
    """The model's figures. With `against`, also that model's and the comparison. With `path`, it saves and resumes."""
    output = path and Output(path, recipe.data.sources)
    models = [recipe.model, against] if against else [recipe.model]
    draws = _draws(recipe)
    if against:
        _check_comparison(recipe, draws)
    _check_early(recipe, models)
    with ExitStack() as stack:
        beside = path or stack.enter_context(scratch_folder()) / "responses"
        tables = [
            stack.enter_context(_responses(recipe, model, draws, Path(f"{beside}.{role}")))
            for role, model in zip(("model", "against"), models, strict=False)
        ]
        evaluations = [evaluate(list(table), recipe.evaluate) for table in tables]
        if output:
            written = output.write(_rows(recipe, models, tables, output))
            log.info("Responses written to %s: %s.", path, f"{written:,}")
    figures = [asdict(each) for each in evaluations]
    if not against:
        return figures[0]
    ours, theirs = (Scores.of(table, len(draws), recipe.evaluate.answers) for table in tables)
    found = compare(ours, theirs, Scale.of(recipe.evaluation_rewards, evaluations[1]))
    assert found
    return figures[0] | {
        "model": recipe.model,
        "against": figures[1] | {"model": against},
        "comparison": _verdict(found, recipe.evaluate.risk),
    }


def _draws(recipe: Recipe) -> Spool[Draw]:
    pools = read_pools(recipe.data)
    for pool in pools:
        for warning in [*pool.doubts, *check_rewards(pool, recipe.evaluation_rewards)]:
            log.warning("%s", warning)
    if dropped := sum((pool.dropped for pool in pools), Counter[str]()):
        log.warning("Left out: %s.", tally(dropped))
    return Spool(draw(chain.from_iterable(pool.prompts for pool in pools), 0, count()))


def _check_comparison(recipe: Recipe, draws: Spool[Draw]) -> None:
    if recipe.generate.engine == "vllm" and (recipe.generate.vllm.url or recipe.generate.vllm.block):
        raise InputError(
            "--against needs two models, and an attached server would answer for both. Remove generate.vllm.url or "
            "generate.vllm.block, so that Ratchet starts a server for each."
        )
    if repeats := len(draws) - len(set(map(identity, draws))):
        log.warning(
            "%s of the prompts repeat an earlier one. The test counts each as new evidence, so evaluate.risk no longer "
            "holds. Set data.deduplicate, and evaluate.n for several responses to a prompt.",
            f"{repeats:,}",
        )


def _check_early(recipe: Recipe, models: Sequence[str]) -> None:
    """A wrong name or a broken reward should not wait for the first model's responses."""
    for model in models:
        locate_models(model, [], {})
    with start_workers(recipe, locate_models("", recipe.evaluation_rewards, {}), ["scorer"]) as workers:
        workers.prepare(recipe.evaluation_rewards, weights=False)


@contextmanager
def _responses(recipe: Recipe, model: str, draws: Spool[Draw], beside: Path) -> Iterator[Spool[Sample]]:
    """Each step's workers end before the next step's start. Its shards stay until the block ends well.

    A step gets only the settings that it reads, so that mending a reward does not undo the sampling.
    """
    plain = recipe.model_copy(update={"model": model, "generate": recipe.evaluation_sampling, "evaluate": Evaluate()})
    sampling = plain.model_copy(update={"seed": derive_seed(recipe.seed, "eval"), "score": Score()})
    scoring = plain.model_copy(update={"score": recipe.score.model_copy(update={"rewards": recipe.evaluation_rewards})})
    with sampled(sampling, draws, Path(f"{beside}-responses")) as (lazy, dropped):
        samples = Spool(lazy)
        if dropped:
            log.warning("Left out for %s: %s.", model, tally(dropped))
        if not samples:
            raise InputError("Every evaluation prompt was skipped. `ratchet check` says why.")
        with scored(scoring, samples, Path(f"{beside}-rewards")) as table:
            yield table


def _rows(recipe: Recipe, models: Sequence[str], tables: Sequence[Spool[Sample]], output: Output) -> Iterator[Row]:
    sampling = recipe.evaluation_sampling
    for model, table in zip(models, tables, strict=True):
        named = {"model": model} if len(models) > 1 else {}
        for sample in table:
            yield output.merge(sample.row, response_columns(sample, sampling, output) | reward_columns(sample) | named)


def _verdict(found: Comparison, risk: float) -> Row:
    """There is only this comparison, so it gets all of the risk."""
    verdict = "better" if found.is_proven(risk) else "worse" if found.is_shown_worse(risk) else "undecided"
    is_behind = verdict == "undecided" and found.gain < -ROUNDING
    return {
        "verdict": verdict,
        "gain": found.gain,
        "interval": found.interval,
        "prompts": len(found.gains),
        "risk": risk,
        "more_prompts": betting.more_prompts_needed(-found.scaled, risk) if is_behind else found.more_prompts(risk),
        "more_unscored": found.more_unscored,
        "clip": found.scale.size if found.scale.clips else None,
    }
