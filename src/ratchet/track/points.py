"""A journal as a list of points.

The list only ever grows at its end, and every reader of a journal makes the same one. So the number of points that a
tracker has says exactly what it lacks. Adding a metric keeps that true; adding a kind of point does not.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from ratchet.errors import DamagedError
from ratchet.history.state import State
from ratchet.report.status import gate_status, iteration_status
from ratchet.store.entries import Entry, Evaluated, Skipped, Snapshot, Update
from ratchet.store.objects import Store
from ratchet.store.tables import from_parquet
from ratchet.track.tracker import Point

_NO_METRICS = ("sampled_by", "ahead")


class History:
    def __init__(self, folder: Store) -> None:
        self.points: list[Point] = []
        self._folder = folder
        self._state = State()
        self._steps = Counter[int]()
        """By iteration."""

    def catch_up(self, entries: Sequence[Entry]) -> None:
        for entry in entries[self._state.entries :]:
            if isinstance(entry, Snapshot | Update):
                self._add_steps(entry)  # first, so that a store that fails leaves the entry for the next call
            self._state.apply([entry])
            if isinstance(entry, Update | Skipped):
                stages = iteration_status(self._state, entry.iteration)["stages"]
                del stages["evaluate"]  # it comes later, as a point of its own
                stages["generate"] = {key: each for key, each in stages["generate"].items() if key not in _NO_METRICS}
                self._add(entry, stages)
            elif isinstance(entry, Evaluated):
                self._add(entry, self._evaluation(entry))

    def _add_steps(self, entry: Snapshot | Update) -> None:
        """The trainer's own numbers go back after a rejection, which trackers would draw as a loop or discard."""
        try:
            rows = from_parquet(self._folder.read_checked(entry.steps_file)).to_pylist()
        except DamagedError:  # a tracker counts the points that it has, so lost ones keep their places
            rows = [{"step": None} for _ in range(getattr(entry, "own_steps", None) or 0)]
        rows = rows[self._steps[entry.iteration] :]
        for step, row in enumerate(rows, self._steps.total() + 1):
            del row["step"]
            values = dict(_numbers({"steps": row | {"iteration": entry.iteration}}))
            self.points.append(Point("step", step, entry.time.timestamp(), values))
        self._steps[entry.iteration] += len(rows)

    def _evaluation(self, entry: Evaluated) -> dict[str, Any]:
        figures = asdict(entry.evaluation)
        if entry.split == "test":  # best is tested before the starting model, so one curve would go backwards
            return {"test": {"best" if entry.iteration else "baseline": figures}}
        if (verdict := gate_status(entry)) is None or entry.again:
            return {"eval": figures}
        gate = {key: verdict[key] for key in ("accepted", "proven", "prompts", "partial")}
        gate |= {"best": self._state.best, "leader": self._state.leader, "head": self._state.head}
        gate["drop"] = {each["source"]: each["drop"] for each in verdict["broken_guards"]}
        if verdict["partial"]:  # in curves of their own, since they compare with no others
            return {"partial": {"eval": figures, "gain": verdict["gain"]}, "gate": gate}
        return {"eval": figures, "gate": gate | {key: verdict[key] for key in ("gain", "interval", "within_noise")}}

    def _add(self, entry: Update | Skipped | Evaluated, figures: Mapping[str, Any]) -> None:
        self.points.append(Point("iteration", entry.iteration, entry.time.timestamp(), dict(_numbers(figures))))


def _numbers(figures: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in figures.items():
        name = prefix + re.sub(r"[^\w-]", "_", key)  # sources are named by users, and MLflow allows little else
        if isinstance(value, tuple | list):
            value = dict(zip(("low", "high"), value, strict=True))
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{name}/")
        elif isinstance(value, int | float) and math.isfinite(value):
            yield name, float(value)
