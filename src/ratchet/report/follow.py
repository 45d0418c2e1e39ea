"""A run's responses as they come, each once."""

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa

from ratchet.history.state import State
from ratchet.report.live import LiveRun
from ratchet.report.query import Query
from ratchet.report.samples import Samples
from ratchet.store.entries import Shard
from ratchet.store.tables import SPLITS


def follow(run: LiveRun, query: Query, first: int = 0) -> Iterator[pa.Table]:
    """From the iteration `first`, until the run ends. What is then still unscored or unselected comes as it is."""
    given: set[int] = set()
    for number, is_live in enumerate(run.changes()):
        state, wanted = run.state, query.iteration
        samples = Samples(state, run.journal.folder)
        if not number:
            is_to_come = is_live and wanted is not None and wanted >= state.started
            (replace(query, iteration=None) if is_to_come else query).check(state, samples.drop_counts)
        is_last = not is_live or (wanted is not None and wanted <= state.finished and query.split != "test")
        for iteration in range(first, state.started + 1) if wanted is None else [wanted]:
            new = [each for each in state.shards(iteration, SPLITS[query.split][0]) if each.number not in given]
            if ready := {each.number for each in new if is_last or _is_ready(state, query, each)}:
                given |= ready
                yield from map(query.apply, samples.read(query.split, iteration, only=ready))
        if is_last:
            return


def _is_ready(state: State, query: Query, shard: Shard) -> bool:
    """Once it is scored. A filter on outcomes waits for the selector, and so do groups that may still grow."""
    assert state.opened
    waits = query.kept is not None or query.reason or state.opened.recipe["generate"].get("adaptive")
    table = "examples" if query.split == "train" and waits else SPLITS[query.split][1]
    return any(each.start == shard.start for each in state.shards(shard.iteration, table))
