"""When each role worked and when it waited, from the spans in a run's journal."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from ratchet.history.state import State
from ratchet.store.entries import Entry, Opened, Skipped, Update

Interval = tuple[float, float]

MODEL_WORK = {
    "sample": "sampler",
    "step": "trainer",
    "measure": "trainer",
    "assess": "trainer",
    "score": "scorer",
    "answer": "teacher",
    "logprobs": "teacher",
}
"""The calls that a run is for, and whose work each is. On one device, the trainer's worker is the sampler too."""


@dataclass
class Lane:
    """One role's time. Each list is in order and without overlaps, and the role waited in all the rest."""

    model: list[Interval]
    calls: list[Interval]
    """All of its work, with the model's: it also loads, saves and moves weights."""

    @property
    def model_seconds(self) -> float:
        return _length(self.model)

    @property
    def other_seconds(self) -> float:
        return _length(self.calls) - _length(self.model)


@dataclass
class Timeline:
    """Seconds for which the run has been written. Each resume goes on where the last entry before it stands."""

    seconds: float = 0.0
    lanes: dict[str, Lane] = field(default_factory=dict)
    """By role, for those that did any model work."""
    resumes: list[float] = field(default_factory=list)
    iterations: dict[int, float] = field(default_factory=dict)
    """When each one's training ended."""


def timeline(state: State) -> Timeline:
    """Of the run's own work. A writer that recorded no span, as none did before format 3, is left out."""
    found, model, calls = Timeline(), defaultdict(list), defaultdict(list)
    for entries in _by_writer(state):
        if not (spans := [span for entry in entries for span in entry.spans]):
            continue
        opened = entries[0].time.timestamp()
        shift, end = found.seconds - opened, max(opened, *(span.end for span in spans))
        found.resumes += [found.seconds] if found.seconds else []
        for entry in entries:
            end = max(end, committed := entry.time.timestamp())
            if isinstance(entry, Update | Skipped):
                found.iterations[entry.iteration] = committed + shift
        for role, call, start, stop in (span for span in spans if span.end > opened):
            interval = max(start, opened) + shift, stop + shift
            calls[MODEL_WORK.get(call, role)].append(interval)
            if call in MODEL_WORK:
                model[MODEL_WORK[call]].append(interval)
        found.seconds = end + shift
    roles = [role for role in dict.fromkeys(MODEL_WORK.values()) if role in model]
    found.lanes = {role: Lane(_union(model[role]), _union(calls[role])) for role in roles}
    return found


def _by_writer(state: State) -> Iterable[list[Entry]]:
    """Without what was inherited, and without the entries of a prune or a repair."""
    writers: dict[str, list[Entry]] = {}
    for number, entry in state.numbered.items():
        if number > 0 and (isinstance(entry, Opened) or entry.writer_id in writers):
            writers.setdefault(entry.writer_id, []).append(entry)
    return writers.values()


def _union(intervals: Iterable[Interval]) -> list[Interval]:
    joined: list[Interval] = []
    for start, end in sorted(intervals):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(joined[-1][1], end)
        else:
            joined.append((start, end))
    return joined


def _length(intervals: Iterable[Interval]) -> float:
    return sum((end - start for start, end in intervals), 0.0)
