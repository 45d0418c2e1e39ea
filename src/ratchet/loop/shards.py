"""A run's tables: reading their shards, and committing new ones."""

import time
import uuid
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import PurePosixPath
from typing import Any, Protocol

from ratchet.history.state import State
from ratchet.loop.writer import RunWriter
from ratchet.recipe import Recipe
from ratchet.records import Outcome, Sample, scores_by_name
from ratchet.store import tables
from ratchet.store.entries import File, Group, Shard, Table
from ratchet.store.objects import Store
from ratchet.store.tables import image_reader


class StoredRun(Protocol):
    """All that it takes to read a run's tables. A `RunWriter` is one."""

    @property
    def folder(self) -> Store: ...

    @property
    def state(self) -> State: ...

    @property
    def recipe(self) -> Recipe: ...


@dataclass(frozen=True)
class Draft:
    """A shard that is made but not yet committed."""

    draws: range
    outcome: Outcome[Any]
    inputs: Sequence[int] = ()
    cursor: dict[str, int] | None = None
    groups: Sequence[Group] = ()
    first_k: int = 0
    wanting: Sequence[int] = ()
    counts: dict[str, int] = field(default_factory=dict)
    """Beside those that its rows give."""


def fresh_key(iteration: int, *steps: str) -> str:
    """A key that no other attempt can use, so that nothing committed is ever overwritten."""
    return f"iterations/{iteration:04d}/{'/'.join(steps)}-{uuid.uuid4().hex[:12]}"


def another_key(key: str) -> str:
    """A fresh key beside this one."""
    path = PurePosixPath(key)
    return str(path.with_stem(f"{path.stem.partition('-')[0]}-{uuid.uuid4().hex[:12]}"))


class JournalTable:
    """One table of an iteration, as the shard runner sees it."""

    def __init__(self, run: RunWriter, iteration: int, table: Table) -> None:
        self.label = f"iteration {iteration} {tables.TABLE_SPECS[table].stage}"
        self._run, self._iteration, self._table = run, iteration, table
        self._started = time.monotonic()

    @property
    def finished(self) -> list[range]:
        return [shard.draws for shard in self._run.state.shards(self._iteration, self._table)]

    def commit(self, draft: Draft) -> None:
        """Its seconds count from the commit before, or from when this object was made."""
        self.commit_all([draft])

    def commit_all(self, drafts: Sequence[Draft]) -> None:
        """Their files are uploaded at once, which leaves only their entries to wait for each other."""
        contents = [self._contents(draft) for draft in drafts]
        written = iter(self._run.folder.write_all([each for own in contents for each in own]))
        for draft, own in zip(drafts, contents, strict=True):
            self._enter(draft, *islice(written, len(own)))

    def _contents(self, draft: Draft) -> list[tuple[str, bytes]]:
        table, outcome = self._table, draft.outcome
        found: dict[str, bytes] = {table: tables.encode(table, outcome.kept)}
        if outcome.dropped:
            found[f"{table}_dropped"] = tables.encode_drops(outcome.dropped)
        stage, name = tables.TABLE_SPECS[table].stage, f"{draft.draws.start:06d}"
        return [(f"{fresh_key(self._iteration, stage, folder, name)}.parquet", each) for folder, each in found.items()]

    def _enter(self, draft: Draft, file: File, dropped_file: File | None = None) -> None:
        run, iteration, table, kept = self._run, self._iteration, self._table, draft.outcome.kept
        shard = Shard(
            iteration=iteration,
            table=table,
            start=draft.draws.start,
            stop=draft.draws.stop,
            file=file,
            rows=len(kept),
            dropped=draft.outcome.drop_counts,
            dropped_file=dropped_file,
            counts=sums_of(kept) | draft.counts,
            first_k=draft.first_k,
            wanting=list(draft.wanting),
            groups=list(draft.groups),
            cursor=draft.cursor,
            inputs=list(draft.inputs),
            seconds=round(time.monotonic() - self._started, 3),
        )
        self._started = time.monotonic()
        run.commit(shard)


def read(run: StoredRun, shards: Iterable[Shard]) -> list[Any]:
    images = partial(image_reader, run.folder, run.state.images)
    contents = run.folder.read_all_checked(shard.file for shard in shards)
    return [record for content in contents for record in tables.decode(content, images)]


def numbers(shards: Iterable[Shard]) -> list[int]:
    return [shard.number for shard in shards]


def sums_of(records: Sequence[Any]) -> dict[str, float]:
    samples = [record for record in records if isinstance(record, Sample)]
    counts = {
        "tokens": sum(len(sample.token_ids or ()) for sample in samples),
        "finished": sum(sample.finished for sample in samples),
        "prompt_truncated": sum(sample.prompt_truncated for sample in samples),
        "unscored": sum(sample.unscored is not None for sample in samples),
        "reward": sum(sample.reward or 0.0 for sample in samples),
        "reward_squared": sum((sample.reward or 0.0) ** 2 for sample in samples),
        "pairs": sum(len(sample.beats) for sample in samples),
    }
    if episodes := [sample for sample in samples if sample.transcript is not None]:
        counts |= {
            name: sum(getattr(each, name) for each in episodes) for name in ("turns", "tool_calls", "tool_errors")
        }
        counts |= {"episodes": len(episodes)} | Counter(f"endings/{each.finish_reason}" for each in episodes)
    for name, values in scores_by_name(sample.rewards for sample in samples).items():
        counts |= {f"scored/{name}": len(values), f"rewards/{name}": sum(values)}
    return {name: count for name, count in counts.items() if count}
