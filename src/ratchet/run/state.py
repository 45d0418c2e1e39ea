"""All that is known about a run: a pure fold over its journal."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ratchet.store.entries import Closed, Entry, Evaluated, Opened, Released, Shard, Skipped, Split, Table, Trained


@dataclass
class State:
    entries: int = 0
    opened: Opened | None = None
    """By the latest writer."""
    closed: Closed | None = None
    """None until that writer has left."""
    cursor: dict[str, int] | None = None
    best: int = 0
    """The iteration with the highest held-out reward; 0 is the starting model."""
    head: int = 0
    """The iteration that training goes on from."""
    finished: int = -1
    """The last iteration that was evaluated or skipped."""
    trained: dict[int, Trained] = field(default_factory=dict)
    skipped: dict[int, Skipped] = field(default_factory=dict)
    evaluated: dict[tuple[Split, int], Evaluated] = field(default_factory=dict)
    released: set[int] = field(default_factory=set)
    _shards: dict[tuple[int, Table], list[Shard]] = field(default_factory=dict)

    def apply(self, entries: Iterable[Entry]) -> "State":
        for entry in entries:
            self.entries += 1
            match entry:
                case Opened():
                    self.opened, self.closed = entry, None
                case Shard():
                    self._shards.setdefault((entry.iteration, entry.table), []).append(entry)
                    self.cursor = entry.cursor or self.cursor
                case Trained():
                    self.trained[entry.iteration] = entry
                case Skipped():
                    self.skipped[entry.iteration] = entry
                    self.finished = entry.iteration
                case Evaluated():
                    self._apply_evaluation(entry)
                case Released():
                    self.released.add(entry.iteration)
                case Closed():
                    self.closed = entry
        return self

    def shards(self, iteration: int, table: Table) -> list[Shard]:
        """In the order of their draws."""
        return sorted(self._shards.get((iteration, table), ()), key=lambda shard: shard.start)

    def covered(self, iteration: int, table: Table) -> int:
        """For how many draws a table is committed."""
        return sum(len(shard.draws) for shard in self._shards.get((iteration, table), ()))

    @property
    def started(self) -> int:
        """The last iteration with any committed work."""
        return max((iteration for iteration, _ in self._shards), default=0)

    def _apply_evaluation(self, entry: Evaluated) -> None:
        self.evaluated[entry.split, entry.iteration] = entry
        if entry.split == "eval":
            self.finished = entry.iteration
        if entry.verdict and entry.verdict.accepted:
            self.head = entry.iteration
        if entry.verdict and entry.verdict.best:
            self.best = entry.iteration
