"""What an iteration trains on: its own examples or the buffer's, earlier iterations', and fixed ones."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ratchet.blend.mix import Mix, draw
from ratchet.blend.pool import Pool
from ratchet.files.examples import fixed_examples
from ratchet.history import lag, plan
from ratchet.history.sums import drops, rows, total
from ratchet.loop.images import stored
from ratchet.loop.shards import Draft, JournalTable, numbers, read
from ratchet.loop.writer import RunWriter
from ratchet.progress import tally
from ratchet.recipe import Recipe
from ratchet.recipe.select import Refill
from ratchet.records import Outcome, Sample
from ratchet.runtime.pool import WorkerPool
from ratchet.seeds import derive_seed
from ratchet.select.conditional import with_target_reward
from ratchet.select.stage import nothing_kept, out_of_reach, too_many_cut_off
from ratchet.store.entries import Batched, Group, Shard
from ratchet.train.losses import needs_of

log = logging.getLogger(__name__)


def settle(run: RunWriter, fixed: Sequence[Pool], workers: WorkerPool, iteration: int) -> str | None:
    """Commit whatever the batch still lacks. Returns why it has no sampled answer of its own, if it has none."""
    settings, state = run.recipe.select, run.state
    samples, examples = state.shards(iteration, "samples"), state.shards(iteration, "examples")
    reason = _mostly_cut_off(run, iteration)
    if settings.refill and iteration not in state.batches:
        fill(run, workers, iteration)
    elif reason and settings.fixed and iteration not in state.batches:  # it trains, but on none of its examples
        unused = {"mostly_cut_off": rows(examples)}
        run.commit(Batched(iteration=iteration, groups=[], waiting=[], dropped=unused, inputs=numbers(examples)))
    if settings.fixed and not state.shards(iteration, "fixed"):
        draft = fixed_draft(run.recipe, fixed, iteration, state.cursors.get("fixed"))
        draft.outcome.kept = stored(run, iteration, draft.outcome.kept)
        JournalTable(run, iteration, "fixed").commit(draft)
    if lag.is_discarded(run.state, iteration):
        return "The gate has rejected the weights that sampled it."
    if reason or (run.state.batches[iteration].groups if settings.refill else rows(examples)):
        return reason
    if run.recipe.generate.by == "data":
        return f"No row was kept ({tally(drops(examples))}). Lower select.min_reward or select.min_margin."
    dropped = drops([*samples, *examples])
    scores = state.shards(iteration, "scores") if dropped.keys() & {"below_min_reward", "no_pair"} else []
    rewards = {each.reward for shard in scores for each in read(run, [shard]) if each.reward is not None}
    return nothing_kept(dropped, out_of_reach(run.recipe, rewards))


def fill(run: RunWriter, workers: WorkerPool, iteration: int) -> None:
    """Under `select.refill`, commit which groups the iteration trains on, and which wait."""
    refill = run.recipe.select.refill
    assert refill
    run.commit(_from_buffer_and_waves(run, workers, iteration, refill, trains=not _mostly_cut_off(run, iteration)))


def _mostly_cut_off(run: RunWriter, iteration: int) -> str | None:
    samples = run.state.shards(iteration, "samples")
    cut_off = rows(samples) - int(total(samples, "finished") + total(samples, "endings/max_turns"))
    return None if run.state.distils else too_many_cut_off(rows(samples), cut_off, run.recipe.select)


def gather(run: RunWriter, iteration: int) -> tuple[list[Sample], list[int]]:
    """A settled batch's samples, and the entries that they come from."""
    state = run.state
    earlier = [each for each in state.updates if each < iteration and each not in state.skipped]
    iterations = [*(earlier if run.recipe.select.accumulate else []), iteration]
    batches = [state.batches[each] for each in iterations if each in state.batches]
    buffered, shards = _read_groups(run, [group for batch in batches for group in batch.groups])
    whole = [shard for each in iterations if each not in state.batches for shard in state.shards(each, "examples")]
    samples = read(run, whole) + buffered
    fixed = state.shards(iteration, "fixed")
    samples = [sample for sample in samples if sample.weights_from not in state.rejected] + read(run, fixed)
    inputs = [*(batch.number for batch in batches), *numbers([*whole, *shards, *fixed])]
    return [replace(sample, row={}, reasoning={}) for sample in samples], inputs


def _from_buffer_and_waves(
    run: RunWriter, workers: WorkerPool, iteration: int, refill: Refill, trains: bool
) -> Batched:
    state, dropped = run.state, Counter[str]()

    def usable(groups: Sequence[Group], at: int) -> Iterator[Group]:
        for group in groups:
            if reason := plan.why_unusable(state, refill, group, at):
                dropped[reason] += group.rows
            else:
                yield group

    fresh, inputs = plan.fresh_groups(state, iteration), numbers(state.shards(iteration, "examples"))
    if not trains:
        dropped += Counter(mostly_cut_off=sum(group.rows for group in fresh))
        waiting = list(usable(state.buffer, iteration + 1))
        return Batched(iteration=iteration, groups=[], waiting=waiting, dropped=dropped, inputs=inputs)
    queue = [*usable(state.buffer, iteration), *fresh]
    if refill.order:
        priorities = workers.order.remote.priorities(_read_groups(run, queue)[0], iteration)
        queue.sort(key=lambda group: (group.iteration == iteration, -priorities[group.iteration, group.draw]))
    if 0 < len(queue) < refill.groups:
        log.warning(
            "Iteration %d has %d useful groups of the %d wanted. To fill it, raise select.refill.max_prompts.",
            *(iteration, len(queue), refill.groups),
        )
    waiting = list(usable(queue[refill.groups :], iteration + 1))
    return Batched(iteration=iteration, groups=queue[: refill.groups], waiting=waiting, dropped=dropped, inputs=inputs)


def _read_groups(run: RunWriter, groups: Sequence[Group]) -> tuple[list[Sample], list[Shard]]:
    wanted = {(group.iteration, group.draw) for group in groups}
    shards = [
        shard
        for iteration in sorted({group.iteration for group in groups})
        for shard in run.state.shards(iteration, "examples")
        if any((iteration, group.draw) in wanted for group in shard.groups)
    ]
    return [sample for sample in read(run, shards) if (sample.iteration, sample.draw) in wanted], shards


def fixed_draft(recipe: Recipe, pools: Sequence[Pool], iteration: int, cursor: Mapping[str, int] | None) -> Draft:
    mix = Mix(pools, derive_seed(recipe.seed, "fixed"), cursor)
    span = range(recipe.select.fixed_per_iteration or recipe.data.prompts_per_iteration)
    draws = (with_target_reward(each, recipe.select) for each in draw(mix, iteration, span))
    sources = {pool.source.name: pool.source for pool in pools}
    trains_on = needs_of(recipe.train).trains_on
    examples = (fixed_examples(each, sources[each.source], trains_on, turns=recipe.turns) for each in draws)
    samples = [replace(sample, origin="fixed") for each in examples for sample in each if isinstance(sample, Sample)]
    return Draft(span, Outcome(samples), cursor=dict(mix.cursor))
