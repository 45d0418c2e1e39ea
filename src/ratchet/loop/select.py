"""The select stage: from an iteration's scores to the examples that it may train on."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache

from ratchet import progress
from ratchet.history import plan
from ratchet.history.sums import rows
from ratchet.loop.group_commit import MOST_RESPONSES
from ratchet.loop.rounds import whole_groups
from ratchet.loop.shards import Draft, JournalTable, StoredRun, numbers, read
from ratchet.loop.writer import RunWriter
from ratchet.records import batched
from ratchet.select.distilled import select_to_distil
from ratchet.select.normalize import Normalizer
from ratchet.select.rows import select_rows
from ratchet.select.stage import SelectSamples
from ratchet.store.entries import Group, Shard


def select(run: RunWriter, select_samples: SelectSamples, iteration: int) -> None:
    state, recipe = run.state, run.recipe
    todo, waves = state.unmatched(iteration, "scores", "examples"), state.shards(iteration, "prompts")
    if recipe.generate.adaptive and any(plan.next_round(state, recipe, iteration, wave.draws) for wave in waves):
        return
    table = JournalTable(run, iteration, "examples")
    drafts = selected(run, select_samples, iteration, [each for each in todo if not each.first_k])
    # The trainer waits for these, and they are quick to make again. So a distant store gets many at once.
    together = MOST_RESPONSES // max([1, *(each.rows for each in todo)]) if run.folder.is_remote else 1
    with progress.track(table.label, rows(todo)):
        for some in batched(drafts, max(together, 1)):
            table.commit_all(some)


def selected(run: StoredRun, select_samples: SelectSamples, iteration: int, scores: Sequence[Shard]) -> Iterator[Draft]:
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
        if recipe.generate.by == "data":
            outcome = select_rows(samples, recipe.select)
        elif run.state.distils:
            outcome = select_to_distil(samples, recipe.select, select_samples)
        else:
            outcome = select_samples(samples)
        progress.advance(len(samples))
        sizes = Counter(sample.draw for sample in outcome.kept) if recipe.select.refill else {}
        weights = {sample.draw: sample.weights_from or 0 for sample in samples}  # no verdict rejects a teacher's
        groups = [Group(iteration=iteration, draw=each, rows=sizes[each], weights_from=weights[each]) for each in sizes]
        yield Draft(shard.draws, outcome, numbers(sources), groups=groups)
