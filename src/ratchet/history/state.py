"""All that is known about a run: a pure fold over its journal."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime

from ratchet.measures import Measure
from ratchet.records import Part
from ratchet.store.entries import (
    Batched,
    Closed,
    Entry,
    Evaluated,
    File,
    Fingerprint,
    Group,
    Images,
    Joined,
    Measured,
    Opened,
    Phase,
    Pruned,
    Released,
    Repaired,
    Shard,
    Skipped,
    Snapshot,
    Split,
    StateStored,
    Table,
    Trained,
    Update,
    Updated,
)


@dataclass
class State:
    entries: int = 0
    opened: Opened | None = None
    """By the latest writer."""
    closed: Closed | None = None
    """None until that writer has left."""
    phase: Phase | None = None
    clock: datetime | None = None
    """What chat templates take for the present: the start of the run, or of the first that it was branched from."""
    cursors: dict[Table, dict[str, int]] = field(default_factory=dict)
    images: dict[str, File] = field(default_factory=dict)
    """By hash."""
    joined: dict[str, list[Joined]] = field(default_factory=dict)
    """By the name of the growing source."""
    best: int = 0
    """The iteration that the gate last promoted; 0 is the starting model."""
    leader: int = 0
    """The iteration with the highest held-out reward. Under `gate: proven` it need not be best."""
    head: int = 0
    """The checkpoint that training goes on from."""
    unsaved: list[int] = field(default_factory=list)
    """The iterations that have trained on top of head, with no checkpoint."""
    rejected: set[int] = field(default_factory=set)
    """The iterations whose weights the gate turned down, with those that led up to them."""
    started: int = 0
    """The last iteration with any committed work."""
    finished: int = -1
    """The last iteration with none left."""
    updates: dict[int, Update] = field(default_factory=dict)
    trained: dict[int, Trained] = field(default_factory=dict)
    """The updates that are checkpoints."""
    pruned: set[int] = field(default_factory=set)
    """The checkpoints whose models are deleted."""
    skipped: dict[int, str] = field(default_factory=dict)
    """Why an iteration had nothing to train on."""
    evaluated: dict[tuple[Split, int], Evaluated] = field(default_factory=dict)
    stale: list[int] = field(default_factory=list)
    """The outdated checkpoints that must be evaluated again before the next verdict."""
    outdated: set[int] = field(default_factory=set)
    """The iterations whose held-out figures were measured in an earlier way than the run measures now."""
    earlier_data: list[Fingerprint] = field(default_factory=list)
    batches: dict[int, Batched] = field(default_factory=dict)
    buffer: list[Group] = field(default_factory=list)
    measured: dict[int, dict[int, Measured]] = field(default_factory=dict)
    """By iteration and start."""
    resumable: dict[int, Trained | Snapshot] = field(default_factory=dict)
    """The entries whose resume state is still kept, by number."""
    awaited: dict[int, tuple[int, list[int]]] = field(default_factory=dict)
    """The checkpoints whose resume state is not stored yet. For each, what would rebuild it: the checkpoint that
    training went on from, and the iterations that trained on top of that."""
    released: list[Trained | Snapshot] = field(default_factory=list)
    numbered: dict[int, Entry] = field(default_factory=dict)
    """Every entry, by the number that `inputs` name it by."""
    set_aside: set[int] = field(default_factory=set)
    """The numbers of those that no longer count."""
    _shards: dict[tuple[int, Table], list[Shard]] = field(default_factory=dict)

    def apply(self, entries: Iterable[Entry]) -> "State":
        for entry in entries:
            self.entries += 1
            self._apply(entry)
        return self

    @property
    def latest(self) -> int:
        """The iteration whose weights are sampled from."""
        return self.unsaved[-1] if self.unsaved else self.head

    @property
    def measure(self) -> Measure:
        return self.opened.measure if self.opened else "reward"

    @property
    def distils(self) -> bool:
        """Whether its loss reads a teacher's log-probs. The stored recipe cannot say that of a user's loss."""
        opened = self.opened
        return bool(opened and "teacher" in opened.fingerprints and opened.recipe["generate"]["by"] == "model")

    @property
    def first_own(self) -> int:
        """The first iteration that the run did not wholly inherit."""
        return self.opened.parent.iteration if self.opened and self.opened.parent else 1

    @property
    def own_phase(self) -> Phase | None:
        """None for a rerun of one phase, which keeps what it has from the job, but is no part of it."""
        name, phase = self.opened and self.opened.recipe["name"], self.phase
        return phase if phase and name == f"{phase.job}.{phase.name}" + ".start" * phase.only_evaluates else None

    @property
    def counting(self) -> list[Entry]:
        """Every entry that is not set aside, in order."""
        return [entry for number, entry in self.numbered.items() if number not in self.set_aside]

    def shards(self, iteration: int, table: Table) -> list[Shard]:
        """In the order of their rounds, and then of their draws."""
        return sorted(self._shards.get((iteration, table), ()), key=lambda shard: (shard.first_k, shard.start))

    def unmatched(self, iteration: int, source: Table, target: Table) -> list[Shard]:
        """The shards of `source` that have no shard of `target` yet."""
        done = {(shard.first_k, shard.start) for shard in self.shards(iteration, target)}
        return [shard for shard in self.shards(iteration, source) if (shard.first_k, shard.start) not in done]

    def newest_shard(self, iteration: int, table: Table) -> Shard:
        return self._shards[iteration, table][-1]

    def later_rounds(self, first: Shard) -> list[Shard]:
        """The shards that may hold more answers to the draws of one of the first round."""
        return [each for each in self._shards[first.iteration, first.table] if each.first_k and each.overlaps(first)]

    def covered(self, iteration: int, table: Table) -> int:
        """For how many draws a table is committed."""
        return sum(len(shard.draws) for shard in self._shards.get((iteration, table), ()) if not shard.first_k)

    def parts(self, source: str) -> list[Part]:
        return [part for entry in self.joined.get(source, ()) for part in entry.files]

    def snapshots(self, iteration: int, for_sampler: bool = False) -> list[Snapshot]:
        """Those still kept, the newest first."""
        kept = (each for each in reversed(self.resumable.values()) if isinstance(each, Snapshot))
        return [each for each in kept if (each.iteration, each.for_sampler) == (iteration, for_sampler)]

    def _apply(self, entry: Entry) -> None:
        self.numbered[entry.number] = entry
        self.started = max(self.started, getattr(entry, "iteration", 0))
        match entry:
            case Opened():
                self.opened, self.closed, self.phase = entry, None, self.phase or entry.phase
                self.clock = self.clock or entry.clock or entry.time.astimezone()
                for inherited in entry.inherited:
                    self._apply(inherited)
                self.earlier_data += entry.earlier_data
                self.stale = sorted({*self.stale, *entry.remeasure})
                if 0 in entry.remeasure:
                    self._outdate()
                self.pruned.update(entry.pruned)
                self._set_aside(entry.set_aside)
            case Shard():
                self._shards.setdefault((entry.iteration, entry.table), []).append(entry)
                self.cursors |= {entry.table: entry.cursor} if entry.cursor else {}
            case Images():
                self.images |= {file.sha256: file for file in entry.files}
            case Joined():
                self.joined.setdefault(entry.source, []).append(entry)
            case Batched():
                self.batches[entry.iteration], self.buffer = entry, entry.waiting
            case Measured():
                self.measured.setdefault(entry.iteration, {})[entry.start] = entry
            case Snapshot():
                self.resumable[entry.number] = entry
            case Updated() | Trained():
                self._apply_update(entry)
            case Skipped():
                self.skipped[entry.iteration] = entry.reason
                self.finished = entry.iteration
            case Evaluated():
                self._apply_evaluation(entry)
            case StateStored():
                self._apply_resume_state(entry)
            case Released():
                self.released.append(self.resumable.pop(entry.entry))
            case Pruned():
                self.pruned.update(entry.pruned)
            case Repaired():
                self.pruned.update(entry.pruned)
                self._set_aside(entry.set_aside)
                for number in entry.released:
                    del self.resumable[number]
            case Closed():
                self.closed = entry

    def _set_aside(self, numbers: Iterable[int]) -> None:
        for entry in (self.numbered[number] for number in numbers if number not in self.set_aside):
            self.set_aside.add(entry.number)
            match entry:
                case Shard():
                    self._shards[entry.iteration, entry.table].remove(entry)
                case Measured():
                    del self.measured[entry.iteration][entry.start]
                case Evaluated():
                    del self.evaluated[entry.split, entry.iteration]

    def _outdate(self) -> None:
        self.outdated = {iteration for split, iteration in self.evaluated if split == "eval"}

    def _apply_update(self, entry: Updated | Trained) -> None:
        self.updates[entry.iteration] = entry
        if isinstance(entry, Updated):
            self.unsaved.append(entry.iteration)
            self.finished = entry.iteration
            return
        self.trained[entry.iteration] = entry
        if entry.resume_state:
            self.resumable[entry.number] = entry
        if entry.state_follows:
            self.awaited[entry.iteration] = self.head, [*self.unsaved, *([] if entry.skipped else [entry.iteration])]
        if entry.skipped:
            self.skipped[entry.iteration] = entry.skipped

    def _apply_resume_state(self, entry: StateStored) -> None:
        checkpoint = self.numbered[entry.entry]
        assert isinstance(checkpoint, Trained)
        if not checkpoint.state_follows:  # a run that was stopping sent it again, not knowing that it had arrived
            return
        whole = checkpoint.model_copy(update={"resume_state": entry.resume_state, "state_follows": None})
        self.numbered[whole.number] = self.updates[whole.iteration] = self.trained[whole.iteration] = whole
        if entry.resume_state:
            self.resumable[whole.number] = whole
        del self.awaited[whole.iteration]

    def _apply_evaluation(self, entry: Evaluated) -> None:
        self.evaluated[entry.split, entry.iteration] = entry
        if entry.again:
            if entry.iteration == 0:  # an ancestor's `remeasure` is not inherited, but this is
                self._outdate()
            self.outdated.discard(entry.iteration)
            self.stale = [each for each in self.stale if each != entry.iteration]
            self.leader = entry.iteration if entry.verdict and entry.verdict.leads else 0
            self.best = self.best if entry.verdict is None or entry.verdict.best else 0
            return
        if entry.split == "eval":
            self.finished = entry.iteration
        if entry.verdict is None:
            return
        if entry.verdict.accepted:
            self.head = entry.iteration
        else:
            self.rejected |= {*self.unsaved, entry.iteration}
        if entry.verdict.best:
            self.best = entry.iteration
        if entry.verdict.leads or (entry.verdict.best and self.leader == entry.verdict.against):
            self.leader = entry.iteration
        self.unsaved = []
