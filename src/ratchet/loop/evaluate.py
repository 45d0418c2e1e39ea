"""The evaluate stage: a checkpoint's answers to held-out prompts, its figures, and the gate's verdict."""

from collections.abc import Callable
from functools import partial
from itertools import chain, count

from ratchet.blend.mix import draw
from ratchet.evaluate.metrics import evaluate as figures
from ratchet.history import gate, plan
from ratchet.loop.driver import Driver
from ratchet.loop.images import stored
from ratchet.loop.sampling import Job, asked, sample, unsampled
from ratchet.loop.score import Scoring
from ratchet.loop.shards import numbers, read
from ratchet.runtime.pool import Weights
from ratchet.seeds import derive_seed
from ratchet.store.entries import Evaluated, Split
from ratchet.store.tables import SPLITS


def evaluate(driver: Driver, iteration: int, split: Split = "eval") -> None:
    """Measure an iteration's checkpoint. On the `eval` split, the gate then decides what becomes of it."""
    state, recipe = driver.state, driver.recipe
    is_stale = split == "eval" and iteration in state.stale
    if plan.is_evaluated(state, split, iteration):
        return
    sampled, scored = SPLITS[split]
    if (job := _job(driver, iteration, split)).shards:
        sample(driver, job)
    is_candidate = split == "eval" and iteration > 0
    best = 0 if is_stale else state.best
    control = state.shards(best, scored) if is_candidate else []
    Scoring(driver, iteration, sampled).finish(control)
    if plan.has_figures(driver.state, split, iteration):
        return

    shards = driver.state.shards(iteration, scored)
    samples = read(driver, shards)
    entry = Evaluated(
        iteration=iteration, split=split, evaluation=figures(samples, recipe.evaluate), inputs=numbers(shards)
    )
    entry.again = is_stale
    if is_candidate:
        entry.verdict = gate.judge(samples, read(driver, control), best, recipe.evaluate)
        entry.verdict.accepted |= is_stale  # training has built on it
        entry.inputs.append(state.evaluated[split, best].number)
    driver.commit(entry)
    driver.release_unneeded()


def head_start(driver: Driver, weights: Weights) -> Callable[[], None]:
    """A call that sets the sampler to work on a checkpoint that is yet to be committed. `evaluate` takes the answers.

    It touches only the crew, so it may run beside that commit.
    """
    assert weights.iteration
    job = _job(driver, weights.iteration, "eval")
    return partial(driver.crew.sample_ahead, asked(driver, job), job.sampling, job.seed, weights)


def _job(driver: Driver, iteration: int, split: Split) -> Job:
    table, sampling = SPLITS[split][0], driver.recipe.evaluation_sampling
    prompts = chain.from_iterable(pool.prompts for pool in driver.inputs.held_out[split])
    draws = stored(driver, iteration, list(draw(prompts, iteration, count())))
    shards = [[draws[number] for number in each] for each in unsampled(driver, iteration, table, len(draws), sampling)]
    done, seed = len(draws) - sum(map(len, shards)), derive_seed(driver.recipe.seed, split)
    return Job(iteration, table, shards, done, sampling, seed, weights_from=iteration)
