"""Weights & Biases. Its own step is a point's place in the list, so a resumed run tells us what the server has."""

import os
from collections.abc import Sequence

import wandb

from ratchet.store.entries import Ending
from ratchet.track.tracker import Point, TrackedRun


class WeightsAndBiases:
    def __init__(self, run: TrackedRun) -> None:
        # Nothing about this machine is sent. The system monitor would also ask a cloud's metadata address.
        settings = wandb.Settings(
            console="off",
            silent=True,
            disable_code=True,
            disable_git=True,
            x_disable_machine_info=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        project = os.environ.get("WANDB_PROJECT") or "ratchet"
        self._run = wandb.init(
            project=project, id=run.id, name=run.name, config=run.recipe, resume="allow", settings=settings
        )
        self._defined: set[str] = set()

    def received(self) -> int:
        return self._run.step

    def send(self, first: int, points: Sequence[Point]) -> None:
        for place, point in enumerate(points, first):
            for name in point.values.keys() - self._defined:
                self._run.define_metric(name, step_metric=point.axis)
                self._defined.add(name)
            self._run.log(point.values | {point.axis: point.x}, step=place, commit=True)

    def close(self, ending: Ending) -> None:
        self._run.finish(exit_code=int(ending in ("failed", "stalled")))
        wandb.teardown()
