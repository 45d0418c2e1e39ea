"""Keeps an environment's outage out of the journal, where no resume could play those episodes again."""

from collections.abc import Iterable, Iterator

from ratchet.history.sums import rows, total
from ratchet.loop.writer import RunWriter
from ratchet.records import Outcome, Sample
from ratchet.score.stage import Failures
from ratchet.store.entries import Table

_Shard = tuple[range, Outcome[Sample]]


def unless_broken(run: RunWriter, iteration: int, table: Table, shards: Iterable[_Shard]) -> Iterator[_Shard]:
    """Those with too many broken episodes come last, and only if the table as a whole has few enough."""
    limit, doubtful = run.recipe.score.max_unscored, []
    for shard in shards:
        if Failures().add(shard[1].kept).exceed(limit):
            doubtful.append(shard)
        else:
            yield shard
    if doubtful:
        committed = run.state.shards(iteration, table)
        whole = Failures(rows(committed))
        whole.reasons.update(["broken"] * int(total(committed, "endings/broken")))
        for _, outcome in doubtful:
            whole.add(outcome.kept)
        whole.require_at_most(limit)
    yield from doubtful
