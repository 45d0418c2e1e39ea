"""A checkpoint against the starting model, prompt by prompt."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from statistics import fmean
from typing import Any, NamedTuple

import pyarrow as pa

from ratchet.evaluate.intervals import normal_interval, within_noise
from ratchet.history.state import State
from ratchet.measures import merit
from ratchet.records import Row
from ratchet.report.samples import read_columns
from ratchet.store.entries import Split
from ratchet.store.objects import Store
from ratchet.store.tables import SPLITS

COLUMNS = ["draw", "source", "reward", "loss", "accuracy", "finish_reason"]


class Result(NamedTuple):
    """Of one model on one prompt."""

    source: str
    reward: float
    cut_off: bool


def gain_over_start(state: State, folder: Store, split: Split, iteration: int) -> dict[str, Any] | None:
    """Over all prompts, and by source. None if no prompt has a score from both models."""
    before, after = (
        results(read_columns(folder, shard.file, COLUMNS) for shard in state.shards(each, SPLITS[split][1]))
        for each in (0, iteration)
    )
    by_source = defaultdict(list)
    for draw, gain in (found := gains(before, after)).items():
        by_source[before[draw].source].append(gain)
    sources = {name: _summary(values) for name, values in by_source.items()}
    return _summary(found.values()) | {"sources": sources} if found else None


def gains(before: dict[int, Result], after: dict[int, Result]) -> dict[int, float]:
    """By draw, in order, where both models have a score."""
    return {draw: after[draw].reward - before[draw].reward for draw in sorted(before) if draw in after}


def results(tables: Iterable[pa.Table]) -> dict[int, Result]:
    found = {}
    for table in tables:
        for draw, rows in scored_by_draw(table).items():
            cut_off = fmean(row["finish_reason"] != "stop" for row in rows) >= 0.5
            found[draw] = Result(rows[0]["source"], fmean(row["reward"] for row in rows), cut_off)
    return found


def scored_by_draw(table: pa.Table) -> dict[int, list[Row]]:
    """A loss or an accuracy stands in for the reward, signed so that higher is better."""
    groups = defaultdict(list)
    for row in table.to_pylist():
        if (found := merit(row["reward"], row.get("loss"), row.get("accuracy"))) is not None:
            groups[row["draw"]].append(row | {"reward": found})
    return groups


def _summary(gains: Collection[float]) -> dict[str, Any]:
    mean, interval = fmean(gains), normal_interval(list(gains))
    is_noise = within_noise(mean, interval, len(gains))
    return {"mean": mean, "interval": list(interval), "prompts": len(gains), "within_noise": is_noise}
