"""Reading, committing and resuming a stage's shards, for every stage alike."""

import time
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePosixPath
from typing import Any, Protocol

from ratchet.history.state import State
from ratchet.loop.driver import Driver
from ratchet.loop.images import image_reader
from ratchet.recipe import Recipe
from ratchet.records import Outcome, Sample, scores_by_name
from ratchet.store import tables
from ratchet.store.entries import Group, Shard, Table
from ratchet.store.objects import Store


class StoredRun(Protocol):
    """All that it takes to read a run's tables. A driver is one."""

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


def commit_each(driver: Driver, iteration: int, table: Table, drafts: Iterable[Draft]) -> None:
    """Upload and commit drafts one by one, as they are made."""
    started = time.monotonic()
    for draft in drafts:
        kept, dropped = draft.outcome.kept, draft.outcome.dropped
        stage, name = tables.TABLE_SPECS[table].stage, f"{draft.draws.start:06d}"
        file = driver.folder.write(f"{fresh_key(iteration, stage, table, name)}.parquet", tables.encode(table, kept))
        dropped_key = f"{fresh_key(iteration, stage, f'{table}_dropped', name)}.parquet"
        dropped_file = driver.folder.write(dropped_key, tables.encode_drops(dropped)) if dropped else None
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
            seconds=round(time.monotonic() - started, 3),
        )
        started = time.monotonic()
        driver.commit(shard)


def read(driver: StoredRun, shards: Iterable[Shard]) -> list[Any]:
    images = partial(image_reader, driver.folder, driver.state.images)
    return [record for shard in shards for record in tables.decode(driver.folder.read_checked(shard.file), images)]


def label(iteration: int, table: Table) -> str:
    return f"iteration {iteration} {tables.TABLE_SPECS[table].stage}"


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
    for name, values in scores_by_name(sample.rewards for sample in samples).items():
        counts |= {f"scored/{name}": len(values), f"rewards/{name}": sum(values)}
    return {name: count for name, count in counts.items() if count}
