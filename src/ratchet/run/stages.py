"""Each stage of an iteration, applied to whatever the journal still lacks. Calling one twice does nothing twice."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain, count

from ratchet import progress
from ratchet.blend.mix import Mix, draw
from ratchet.evaluate.figures import evaluate as figures
from ratchet.recipe.rewards import AnyReward
from ratchet.recipe.sections import Sampling
from ratchet.records import Draw, Outcome
from ratchet.run import gate, plan
from ratchet.run.driver import Driver
from ratchet.run.shards import Piece, commit_each, drops, fresh_key, numbers, pending, read, rows
from ratchet.score.reward import DECLINED
from ratchet.score.stage import Failures
from ratchet.score.stage import score as score_samples
from ratchet.seeds import derive_seed
from ratchet.select.stage import select as select_samples
from ratchet.select.stage import why_not_train
from ratchet.store.entries import Evaluated, Skipped, Split, Table, Trained
from ratchet.store.tables import LAYOUTS, to_parquet

log = logging.getLogger(__name__)

HELD_OUT_TABLES: dict[Split, tuple[Table, Table]] = {
    "eval": ("eval_samples", "eval_scores"),
    "test": ("test_samples", "test_scores"),
}


def blend(driver: Driver, iteration: int, wave: range) -> None:
    def pieces() -> Iterator[Piece]:
        mix = Mix(driver.inputs.training, driver.recipe.seed, driver.state.cursor)
        for span in plan.missing(driver.state, iteration, "prompts", wave, size=len(wave)):
            yield Piece(span, Outcome(list(draw(mix, iteration, span))), cursor=dict(mix.cursor))

    commit_each(driver, iteration, "prompts", pieces())


def generate(driver: Driver, iteration: int) -> None:
    prompts = driver.state.shards(iteration, "prompts")
    sampling, seed, head = driver.recipe.generate, driver.recipe.seed, driver.state.head
    _sample(driver, iteration, "samples", read(driver, prompts), sampling, seed, head, numbers(prompts))


def score(driver: Driver, iteration: int) -> None:
    _score(driver, iteration, "samples", "scores", driver.recipe.score.rewards, Failures())


def select(driver: Driver, iteration: int) -> None:
    todo = pending(driver, iteration, "scores", "examples")
    pieces = (
        Piece(each.draws, select_samples(read(driver, [each]), driver.recipe.select), [each.number]) for each in todo
    )
    with progress.track(_label(iteration, "examples"), rows(todo)):
        commit_each(driver, iteration, "examples", pieces)


def train(driver: Driver, iteration: int) -> None:
    state, recipe = driver.state, driver.recipe
    if iteration in state.trained or iteration in state.skipped:
        return
    examples = state.shards(iteration, "examples")
    dropped = drops([*state.shards(iteration, "samples"), *examples])
    if reason := why_not_train(rows(examples), dropped, recipe.select):
        driver.commit(Skipped(iteration=iteration, reason=reason, inputs=numbers(examples)))
        return

    driver.load(state.head)
    driver.crew.loaded = None  # until they are committed, the weights are no iteration's
    started = time.monotonic()
    steps_before = state.trained[state.head].steps if state.head else 0
    with progress.track(f"iteration {iteration} train", rows(examples) * recipe.train.epochs):
        seed = derive_seed(recipe.seed, "train", iteration)
        steps, _ = driver.crew.policy.train(read(driver, examples), seed, steps_before)
        prefix = fresh_key(iteration, "train", "checkpoint")
        weights, model, resume_state = driver.crew.policy.save_checkpoint(driver.folder, prefix)
    checkpoint = Trained(
        iteration=iteration,
        weights=weights,
        model=model,
        resume_state=resume_state,
        steps_file=driver.folder.write(f"{prefix}/steps.parquet", to_parquet([vars(step) for step in steps])),
        rows=rows(examples),
        steps=steps[-1].step,
        loss=sum(step.loss for step in steps) / len(steps),
        inputs=[_weights_entry(driver, state.head), *numbers(examples)],
        seconds=round(time.monotonic() - started, 3),
    )
    driver.commit(checkpoint)
    driver.crew.loaded = iteration


def evaluate(driver: Driver, iteration: int, split: Split = "eval") -> None:
    """Measure an iteration's checkpoint. On the `eval` split, the gate then decides what becomes of it."""
    state, recipe = driver.state, driver.recipe
    if (split, iteration) in state.evaluated or iteration in state.skipped:
        return
    sampled, scored = HELD_OUT_TABLES[split]
    draws = list(draw(chain.from_iterable(pool.prompts for pool in driver.inputs.held_out[split]), iteration, count()))
    _sample(driver, iteration, sampled, draws, recipe.evaluation_sampling, derive_seed(recipe.seed, split), iteration)
    is_candidate = split == "eval" and iteration > 0
    # Answers that a reward declines to score may be the candidate's fault, which is for the gate to weigh.
    failures = Failures(forgiven=(DECLINED,)) if is_candidate else Failures()
    _score(driver, iteration, sampled, scored, recipe.evaluation_rewards, failures)

    shards = driver.state.shards(iteration, scored)
    samples = read(driver, shards)
    entry = Evaluated(
        iteration=iteration, split=split, evaluation=figures(samples, recipe.evaluate), inputs=numbers(shards)
    )
    if is_candidate:
        entry.verdict = gate.judge(samples, read(driver, state.shards(state.best, scored)), state.best, recipe.evaluate)
        entry.inputs.append(state.evaluated[split, state.best].number)
    driver.commit(entry)
    driver.release_resume_states()


def _sample(
    driver: Driver,
    iteration: int,
    table: Table,
    draws: Sequence[Draw],
    sampling: Sampling,
    seed: int,
    weights: int,
    inputs: Sequence[int] = (),
) -> None:
    size = max(driver.recipe.generate.shard_size // sampling.n, 1)
    spans = list(plan.missing(driver.state, iteration, table, range(len(draws)), size))
    if not spans:
        return
    driver.load(weights)
    inputs = [_weights_entry(driver, weights), *inputs]
    done = driver.state.covered(iteration, table) * sampling.n
    with (
        progress.track(_label(iteration, table), len(draws) * sampling.n, done),
        closing(driver.crew.sample([draws[span.start : span.stop] for span in spans], sampling, seed)) as outcomes,
    ):
        pieces = (Piece(span, outcome, inputs) for span, outcome in zip(spans, outcomes, strict=True))
        commit_each(driver, iteration, table, pieces)


def _score(
    driver: Driver, iteration: int, source: Table, table: Table, rewards: Sequence[AnyReward], failures: Failures
) -> None:
    todo, committed = pending(driver, iteration, source, table), driver.state.shards(iteration, table)
    limit = driver.recipe.score.max_unscored

    def pieces() -> Iterator[Piece]:
        # A shard that mostly failed is committed only if the stage as a whole passes. Otherwise a reward that was
        # down for a while would leave its failures in the journal, and no resume could score those rows again.
        doubtful = []
        for shard in todo:
            samples = score_samples(read(driver, [shard]), driver.crew.scorers(rewards))
            failures.add(samples)
            piece = Piece(shard.draws, Outcome(samples), [shard.number])
            if Failures(failures.forgiven).add(samples).exceed(limit):
                doubtful.append(piece)
            else:
                yield piece
        if doubtful:
            for shard in committed:
                failures.add(read(driver, [shard]))
            failures.require_at_most(limit)
        yield from doubtful

    with progress.track(_label(iteration, table), rows([*todo, *committed]), rows(committed)):
        commit_each(driver, iteration, table, pieces())
    if failures.reasons:
        log.warning("%s", failures)


def _weights_entry(driver: Driver, iteration: int) -> int:
    """The entry that names an iteration's weights. The journal's first names the starting model."""
    return driver.state.trained[iteration].number if iteration else 1


def _label(iteration: int, table: Table) -> str:
    return f"iteration {iteration} {LAYOUTS[table].stage}"
