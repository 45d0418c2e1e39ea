"""The stages before training, each applied to whatever the journal still lacks. A second call does nothing twice."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from ratchet import progress
from ratchet.blend.mix import Growth, Mix, draw
from ratchet.blend.pool import Pool
from ratchet.history import plan
from ratchet.history.sums import rows
from ratchet.loop import train as training
from ratchet.loop.driver import Driver
from ratchet.loop.images import stored
from ratchet.loop.rounds import whole_groups
from ratchet.loop.sampling import Job, sample, unsampled
from ratchet.loop.score import Scoring
from ratchet.loop.shards import Draft, StoredRun, commit_each, label, numbers, read
from ratchet.records import Outcome, batched
from ratchet.select.normalize import Normalizer
from ratchet.select.stage import select as select_samples
from ratchet.store.entries import Group, Joined, Shard

log = logging.getLogger(__name__)


def blend(driver: Driver, iteration: int, wave: range) -> None:
    if not driver.state.covered(iteration, "prompts"):
        _join_new_files(driver, iteration)

    def drafts() -> Iterator[Draft]:
        mix = prompt_mix(driver, driver.inputs.training, driver.state.cursors.get("prompts"))
        for span in plan.missing(driver.state, iteration, "prompts", wave, size=len(wave)):
            draws = stored(driver, iteration, list(draw(mix, iteration, span)))
            yield Draft(span, Outcome(draws), cursor=dict(mix.cursor))

    commit_each(driver, iteration, "prompts", drafts())


def generate(driver: Driver, iteration: int) -> None:
    """Under `generate.adaptive`, one round."""
    state, recipe, prompts = driver.state, driver.recipe, driver.state.shards(iteration, "prompts")
    if adaptive := recipe.generate.adaptive:
        sampling = recipe.generate.model_copy(update={"n": adaptive.step})
        rounds = filter(None, (plan.next_round(state, recipe, iteration, wave.draws) for wave in prompts))
        first_k, wanted = next(rounds, plan.Round(0, []))
        todo: list[Sequence[int]] = list(batched(wanted, recipe.generate.draws_in_a_shard(sampling)))
    else:
        sampling, first_k = recipe.generate, 0
        todo = unsampled(driver, iteration, "samples", rows(prompts), sampling)
    if todo:
        training.recover(driver)
        draws, done = read(driver, prompts), 0 if adaptive else rows(prompts) - sum(map(len, todo))
        shards = [[draws[number] for number in shard] for shard in todo]
        job = Job(iteration, "samples", shards, done, sampling, recipe.seed, state.latest, numbers(prompts), first_k)
        sample(driver, job)


def score(driver: Driver, iteration: int) -> None:
    Scoring(driver, iteration, "samples").finish()


def select(driver: Driver, iteration: int) -> None:
    state, recipe = driver.state, driver.recipe
    todo, waves = state.unmatched(iteration, "scores", "examples"), state.shards(iteration, "prompts")
    if recipe.generate.adaptive and any(plan.next_round(state, recipe, iteration, wave.draws) for wave in waves):
        return
    with progress.track(label(iteration, "examples"), rows(todo)):
        commit_each(
            driver, iteration, "examples", selected(driver, iteration, [each for each in todo if not each.first_k])
        )


def selected(run: StoredRun, iteration: int, scores: Sequence[Shard]) -> Iterator[Draft]:
    """The examples from each of these shards of the first round."""
    recipe, waves = run.recipe, [shard.draws for shard in run.state.shards(iteration, "prompts")]

    @cache
    def normalizer(wave: range) -> Normalizer:
        table = (shard for shard in run.state.shards(iteration, "scores") if shard.start in wave)
        return Normalizer(sample for shard in table for sample in read(run, [shard]))

    for shard in scores:
        samples, sources = whole_groups(run, shard)
        if recipe.score.normalize:
            samples = list(map(normalizer(next(wave for wave in waves if shard.start in wave)), samples))
        outcome = select_samples(samples, recipe.select, recipe.seed)
        sizes = Counter(sample.draw for sample in outcome.kept) if recipe.select.refill else {}
        weights = run.state.latest
        groups = [Group(iteration=iteration, draw=each, rows=sizes[each], weights_from=weights) for each in sizes]
        yield Draft(shard.draws, outcome, numbers(sources), groups=groups)


def prompt_mix(run: StoredRun, pools: Sequence[Pool], cursor: Mapping[str, int] | None) -> Mix:
    growth = {pool.source.name: _growth(run, pool) for pool in pools if pool.source.growing}
    return Mix(pools, run.recipe.seed, cursor, growth)


def _join_new_files(driver: Driver, iteration: int) -> None:
    for pool in (pool for pool in driver.inputs.training if pool.source.growing):
        pool.grow()
        name = pool.source.name
        if files := pool.parts[len(driver.state.parts(name)) :]:
            position = driver.state.cursors.get("prompts", {}).get(name, 0)
            driver.commit(Joined(iteration=iteration, source=name, files=files, position=position))
            log.info("'%s' grows by %d prompts, in %d new files.", name, sum(each.rows for each in files), len(files))


def _growth(run: StoredRun, pool: Pool) -> Growth:
    rows = {part.file: part.rows for part in pool.parts}  # a rerun may hold out other prompts than its parent did
    joined = run.state.joined[pool.source.name]
    return [(entry.position, sum(rows[part.file] for part in entry.files)) for entry in joined]
