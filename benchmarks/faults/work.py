"""A run's committed work, in a form that two runs can be compared in."""

import hashlib
import json
from bisect import bisect
from itertools import pairwise
from typing import NamedTuple

from ratchet.store import tables
from ratchet.store.entries import Entry
from ratchet.store.objects import Store

STAGES = ["blend", "generate", "score", "select", "train", "checkpoint", "evaluate"]


class Piece(NamedTuple):
    stage: str
    name: str
    content: str
    seconds: float
    """Since the piece before it."""


def is_work(entry: Entry) -> bool:
    return hasattr(entry, "iteration")


def pieces(folder: Store, entries: list[Entry], exact: bool) -> list[Piece]:
    """Unless `exact`, log-probs are left out: vLLM rounds them differently in each batch."""
    work = [entry for entry in entries if is_work(entry)]
    return [
        Piece(stage(entry), _name(entry), _content(folder, entry, exact), (entry.time - before.time).total_seconds())
        for before, entry in zip([work[0], *work], work, strict=False)
    ]


def comparable(pieces: list[Piece]) -> list[tuple[str, str, str]]:
    """Sorted, since after a fault of a reward its shards come later. On vLLM, shards' bounds depend on timing."""
    found = []
    for stage, name, content, _ in pieces:
        if " shard " in name:
            found += [(stage, name.rpartition(" ")[0], each) for each in content.split()]
        else:
            found.append((stage, name, content))
    return sorted(found)


def scored_again(entries: list[Entry], calls: list[float]) -> list[int]:
    """For each shard of scores, how many more calls of the reward function went before it than it has rows."""
    shards = [entry for entry in entries if entry.kind == "shard" and entry.table.endswith("scores")]
    so_far = [0, *(bisect(calls, shard.time.timestamp()) for shard in shards)]
    return [after - before - shard.rows for shard, (before, after) in zip(shards, pairwise(so_far), strict=True)]


def stage(entry: Entry) -> str:
    if entry.kind == "shard":
        return tables.TABLE_SPECS[entry.table].stage
    return {"trained": "checkpoint", "evaluated": "evaluate"}.get(entry.kind, "train")


def _name(entry: Entry) -> str:
    return " ".join(
        str(getattr(entry, each)) for each in ("iteration", "kind", "table", "start", "steps") if hasattr(entry, each)
    )


def _content(folder: Store, entry: Entry, exact: bool) -> str:
    match entry.kind:
        case "shard" if not exact:
            rows = tables.from_parquet(folder.read_checked(entry.file)).to_pylist()
            hashes = (hashlib.sha256(json.dumps(row | {"logprobs": None}).encode()) for row in rows)
            return " ".join(each.hexdigest()[:16] for each in hashes)
        case "shard" | "measured":
            return entry.file.sha256
        case "trained":
            return entry.weights
        case "updated":
            return repr(entry.loss)
        case "evaluated" | "batched":
            return entry.model_dump_json(include={"evaluation", "verdict", "groups", "waiting"})
    return ""
