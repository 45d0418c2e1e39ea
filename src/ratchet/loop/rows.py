"""The stages' work under `generate.by: data`, where the rows hold the responses and nothing is sampled."""

from collections.abc import Iterator, Sequence

from ratchet import progress
from ratchet.blend.pool import Pool
from ratchet.blend.responses import responses_of
from ratchet.evaluate.assessed import with_figures
from ratchet.history.sums import rows
from ratchet.loop.shards import Draft, JournalTable, numbers, read
from ratchet.loop.writer import RunWriter
from ratchet.records import Draw, Outcome
from ratchet.runtime.shards import missing, run_shards
from ratchet.runtime.weights import WeightSync
from ratchet.store.entries import Split, Table
from ratchet.store.tables import SPLITS

ROWS_IN_A_SHARD = 1024
"""Unless rewards score them, which may be slow or cost money."""


def take_responses(run: RunWriter, pools: Sequence[Pool], iteration: int) -> None:
    """In place of the generate stage."""
    prompts, recipe = run.state.shards(iteration, "prompts"), run.recipe
    size = recipe.generate.shard_size if recipe.score.rewards else ROWS_IN_A_SHARD
    if run.state.covered(iteration, "samples") < rows(prompts):
        _commit_responses(run, pools, iteration, "samples", read(run, prompts), size, numbers(prompts))


def assess(
    run: RunWriter, weights: WeightSync, pools: Sequence[Pool], iteration: int, split: Split, draws: Sequence[Draw]
) -> None:
    """Have the trainer measure an iteration's weights on these held-out rows, as far as that is not done."""
    given, measured = SPLITS[split]
    _commit_responses(run, pools, iteration, given, draws, ROWS_IN_A_SHARD)
    todo = run.state.unmatched(iteration, given, measured)

    def drafts() -> Iterator[Draft]:
        for shard in todo:
            trainer = weights.load_trainer(run.weights(iteration))
            samples = read(run, [shard])
            samples = with_figures(samples, trainer.assess(samples, at_start=iteration == 0))
            yield Draft(shard.draws, Outcome(samples), [shard.number, run.weights_entry(iteration)])

    table = JournalTable(run, iteration, measured)
    run_shards(table, drafts(), table.label, rows(run.state.shards(iteration, given)), rows(todo))


def _commit_responses(
    run: RunWriter,
    pools: Sequence[Pool],
    iteration: int,
    name: Table,
    draws: Sequence[Draw],
    size: int,
    inputs: Sequence[int] = (),
) -> None:
    """They rest on no weights, so their first input is the journal's first entry."""
    table = JournalTable(run, iteration, name)
    for span in missing(table, range(len(draws)), size):
        table.commit(Draft(span, Outcome(responses_of(draws[span.start : span.stop], pools)), [1, *inputs]))
        progress.pulse()
