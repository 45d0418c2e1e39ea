"""All that is known about a run: a pure fold over its journal."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ratchet.store.entries import (
    Closed,
    Entry,
    Evaluated,
    Opened,
    Released,
    Shard,
    Skipped,
    Snapshot,
    Split,
    Table,
    Trained,
)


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
    resumable: dict[int, Trained | Snapshot] = field(default_factory=dict)
    """The entries whose resume state is still kept, by number."""
    released: list[Trained | Snapshot] = field(default_factory=list)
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
                    self.trained[entry.iteration] = self.resumable[entry.number] = entry
                case Snapshot():
                    self.resumable[entry.number] = entry
                case Skipped():
                    self.skipped[entry.iteration] = entry
                    self.finished = entry.iteration
                case Evaluated():
                    self._apply_evaluation(entry)
                case Released():
                    self.released.append(self.resumable.pop(entry.entry))
                case Closed():
                    self.closed = entry
        return self

    def shards(self, iteration: int, table: Table) -> list[Shard]:
        """In the order of their draws."""
        return sorted(self._shards.get((iteration, table), ()), key=lambda shard: shard.start)

    def covered(self, iteration: int, table: Table) -> int:
        """For how many draws a table is committed."""
        return sum(len(shard.draws) for shard in self._shards.get((iteration, table), ()))

    def snapshots(self, iteration: int) -> list[Snapshot]:
        """Those still kept, the newest first."""
        kept = reversed(self.resumable.values())
        return [each for each in kept if isinstance(each, Snapshot) and each.iteration == iteration]

    @property
    def probes(self) -> dict[int, list[float]]:
        """By iteration, the starting model's included."""
        first = next(iter(self.trained.values()), None)
        start = {0: first.probe_before} if first and first.probe_before else {}
        return start | {iteration: each.probe for iteration, each in self.trained.items()}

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
