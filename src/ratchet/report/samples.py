"""A run's answers, each with what became of it, one shard at a time."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ratchet.files.run_rows import CONDITIONED
from ratchet.history.state import State
from ratchet.records import Row
from ratchet.report.drop_counts import DropCounts, Usage
from ratchet.report.query import Query
from ratchet.store.entries import File, Shard
from ratchet.store.objects import Store
from ratchet.store.tables import SPLITS, TABLE_SPECS

_NOT_SHOWN = ("prompt_token_ids", "token_ids", "logprobs", "calls", "origin", "beats", "row_digest")
_STORED = {name: kind for name, kind in TABLE_SPECS["eval_scores"].columns.items() if name not in _NOT_SHOWN}
_ADDED = {
    "turns": pa.int32(),
    "outcome": pa.string(),
    "reason": pa.string(),
    "trained_in": pa.int32(),
    "advantage": pa.float64(),
    "beats": pa.list_(pa.int32()),
    "beaten_by": pa.list_(pa.int32()),
    CONDITIONED: pa.string(),
}
SCHEMA = pa.schema(_STORED | _ADDED)


def read_columns(folder: Store, file: File, columns: Collection[str]) -> pa.Table:
    """Those of the columns that the file has. Decoding the others, token ids above all, would take most of the time."""
    parquet = pq.ParquetFile(pa.BufferReader(folder.read_checked(file)))
    return parquet.read([name for name in parquet.schema_arrow.names if name in columns], use_threads=False)


def _turns(stored: pa.Table) -> list[int]:
    """The model's replies in each. The runs of earlier formats have no transcripts."""
    texts = stored["transcript"].to_pylist() if "transcript" in stored.column_names else [None] * len(stored)
    return [1 if text is None else sum(each["role"] == "assistant" for each in json.loads(text)) for text in texts]


class Samples:
    def __init__(
        self, state: State, folder: Store, on_damage: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> None:
        """Each shard is read within `on_damage`, which may pass a damaged one over."""
        self._on_damage = on_damage
        self._state = state
        self._folder = folder
        self.drop_counts = DropCounts(state)

    def find(self, query: Query) -> Iterator[pa.Table]:
        """A query that makes no sense is refused now, and shards are read as they are asked for."""
        query.check(self._state, self.drop_counts)
        iterations = range(self._state.started + 1) if query.iteration is None else [query.iteration]
        return (query.apply(table) for iteration in iterations for table in self.read(query.split, iteration))

    def read(
        self, split: str, iteration: int, columns: Collection[str] = SCHEMA.names, only: Container[int] | None = None
    ) -> Iterator[pa.Table]:
        """A table for each shard, as far as it has got, or `only` for the shards of these entry numbers.

        An answer that was never sampled has a row with no response.
        """
        schema = pa.schema(field for field in SCHEMA if field.name in {*columns, "draw", "k"})
        sampled, scored = SPLITS[split]
        scores = {(shard.first_k, shard.start): shard for shard in self._state.shards(iteration, scored)}
        examples = {shard.start: shard for shard in self._state.shards(iteration, "examples")}
        prompts = cache(partial(self._prompts, iteration, schema.names))
        firsts = (each for each in self._state.shards(iteration, sampled) if not each.first_k)
        for shard in (each for each in firsts if only is None or each.number in only):
            with self._on_damage():
                rounds = [
                    scores.get((each.first_k, each.start), each) for each in (shard, *self._state.later_rounds(shard))
                ]
                stored = self._whole_groups(rounds, schema.names)
                keys = list(zip(stored["draw"].to_pylist(), stored["k"].to_pylist(), strict=True))
                selected = {"train": examples.get(shard.start), "fixed": shard}.get(split)
                added = self._decisions(selected, keys, stored, schema.names) if selected else {}
                if split == "train" and not selected:
                    added = {"outcome": ["pending"] * len(keys)}
                added |= {"turns": _turns(stored)} if "turns" in schema.names else {}
                present = dict(zip(stored.column_names, stored.columns, strict=True)) | added
                arrays = [present.get(field.name, pa.nulls(len(keys), field.type)) for field in schema]
                table = pa.table(arrays, schema=schema)
                if shard.dropped_file:
                    skipped = self._never_sampled(shard, prompts() if split == "train" else None)
                    table = pa.concat_tables([table, pa.Table.from_pylist(skipped, schema)])
                    table = table.sort_by([("draw", "ascending"), ("k", "ascending")])
                yield table

    def image(self, sha256: str) -> bytes:
        return self._folder.read_checked(self._state.images[sha256])

    def _whole_groups(self, rounds: list[Shard], columns: list[str]) -> pa.Table:
        first, *later = (read_columns(self._folder, each.file, columns) for each in rounds)
        if not later:
            return first
        mine = (pc.field("draw") >= rounds[0].start) & (pc.field("draw") < rounds[0].stop)
        table = pa.concat_tables([first, *(each.filter(mine) for each in later)], promote_options="default")
        return table.sort_by([("draw", "ascending"), ("k", "ascending")])

    def _decisions(
        self, shard: Shard, keys: list[tuple[int, int]], stored: pa.Table, columns: list[str]
    ) -> dict[str, list[Any]]:
        dropped = {(row["draw"], row["k"]): row["reason"] for row in self._drops(shard)}
        usages = [Usage(dropped=dropped[key]) if key in dropped else self.drop_counts.of(shard, *key) for key in keys]
        decisions: dict[str, list[Any]] = {
            "outcome": ["dropped" if usage.dropped else "kept" for usage in usages],
            "reason": [usage.dropped for usage in usages],
            "trained_in": [usage.trained_in for usage in usages],
        }
        if "advantage" not in columns:
            return decisions
        table = read_columns(self._folder, shard.file, ["draw", "k", "advantage", "beats", "prompt"])
        absent: Row = {"advantage": None, "beats": []}  # a table of format 1 need not have these
        kept = {(row["draw"], row["k"]): absent | row | {"beaten_by": []} for row in table.to_pylist()}
        for (draw, k), row in kept.items():
            for other in row["beats"]:
                kept[draw, other]["beaten_by"].append(k)
        for name in ("advantage", "beats", "beaten_by"):
            decisions[name] = [kept[key][name] if key in kept else None for key in keys]
        if CONDITIONED in columns:
            prompts = zip((kept.get(key, {}).get("prompt") for key in keys), stored["prompt"].to_pylist(), strict=True)
            decisions[CONDITIONED] = [None if trained == asked else trained for trained, asked in prompts]
        return decisions

    def _never_sampled(self, shard: Shard, prompts: pa.Table | None) -> list[Row]:
        """Held-out prompts are stored only with their answers, so of those only the id is known."""
        drops, known = self._drops(shard), defaultdict[int, Row](dict)
        if prompts:
            wanted = pc.is_in(prompts["draw"], pa.array([row["draw"] for row in drops]))
            known |= {row["draw"]: row for row in prompts.filter(wanted).to_pylist()}
        common = {"iteration": shard.iteration, "outcome": "dropped"}
        return [common | {"source": row["prompt_id"].rpartition(":")[0]} | known[row["draw"]] | row for row in drops]

    def _prompts(self, iteration: int, columns: list[str]) -> pa.Table:
        shards = self._state.shards(iteration, "prompts")
        return pa.concat_tables(read_columns(self._folder, shard.file, columns) for shard in shards)

    def _drops(self, shard: Shard) -> list[Row]:
        columns = ["prompt_id", "draw", "k", "reason"]
        return read_columns(self._folder, shard.dropped_file, columns).to_pylist() if shard.dropped_file else []
