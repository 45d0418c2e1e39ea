"""The shard runner: does what a table still lacks, and commits each shard as it finishes.

A run keeps its shards in its journal, and a single-stage command beside its output. Both resume through this file.
"""

from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

from ratchet import progress

Result = TypeVar("Result", contravariant=True)


class ShardTable(Protocol[Result]):
    @property
    def finished(self) -> Sequence[range]:
        """The spans of the committed shards, in order."""

    def commit(self, result: Result) -> None: ...


def missing(table: ShardTable[Result], wanted: range, size: int) -> list[range]:
    """Spans of at most `size` that no shard covers, whatever size the committed shards have."""
    spans, start = [], wanted.start
    for covered in [*table.finished, range(wanted.stop, wanted.stop)]:
        stop = min(covered.start, wanted.stop)
        spans += [range(first, min(first + size, stop)) for first in range(start, stop, size)]
        start = max(start, covered.stop)
    return spans


def run_shards(table: ShardTable[Result], results: Iterable[Result], label: str, rows: int, rows_left: int) -> None:
    """`results` is lazy, so that a crash loses only the shard in progress."""
    with progress.track(label, rows, rows - rows_left):
        for result in results:
            table.commit(result)
