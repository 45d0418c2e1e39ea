"""MLflow. Tags on its run say which of ours it is, and how many points it has."""

import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from ratchet.store.entries import Ending
from ratchet.track.tracker import Point, TrackedRun

_ID, _POINTS = "ratchet.id", "ratchet.points"
_LONGEST_PARAMETER = 6000


class MLflow:
    def __init__(self, run: TrackedRun) -> None:
        self._client = client = MlflowClient()
        experiment = self._experiment()
        found = client.search_runs([experiment], f"tags.`{_ID}` = '{run.id}'", order_by=["start_time ASC"])
        tags = {_ID: run.id, "ratchet.folder": run.folder.url}
        self._run = found[0] if found else client.create_run(experiment, run_name=run.name, tags=tags)
        self._id = self._run.info.run_id
        client.update_run(self._id, status="RUNNING")
        if not self.received():
            client.log_batch(self._id, params=list(_parameters(run.recipe)), synchronous=True)

    def received(self) -> int:
        return int(self._run.data.tags.get(_POINTS, 0))

    def send(self, first: int, points: Sequence[Point]) -> None:
        metrics = [
            Metric(name, value, int(1000 * point.time), point.x)
            for point in points
            for name, value in point.values.items()
        ]
        self._client.log_batch(self._id, metrics, synchronous=True)
        # If this is lost the points are sent again, and MLflow's database drops exact copies.
        self._client.set_tag(self._id, _POINTS, first + len(points), synchronous=True)

    def close(self, ending: Ending) -> None:
        status = {"failed": "FAILED", "stalled": "FAILED", "interrupted": "KILLED"}.get(ending, "FINISHED")
        self._client.set_terminated(self._id, status)

    def _experiment(self) -> str:
        if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return given
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "ratchet"
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name)


def _parameters(settings: dict[str, Any], prefix: str = "") -> Iterator[Param]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _parameters(value, f"{prefix}{key}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield Param(prefix + key, text[:_LONGEST_PARAMETER])
