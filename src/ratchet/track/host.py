"""Holds a tracker in a worker, where its library can hang, crash or import what it likes."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ratchet.errors import TransientError, first_line
from ratchet.track.tracker import TrackedRun, Tracker

ENVIRONMENT = {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # we retry, and can say that we do
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",
}


class Host:
    def __init__(self, name: str, run: TrackedRun) -> None:
        logging.disable()  # the libraries log addresses, which may hold passwords
        self._name, self._run = name, run
        self._tracker: Tracker | None = None

    def ask(self, method: str, *arguments: Any) -> Iterator[Any]:
        """A stream of one item, since that is what a worker puts a time limit on."""
        with _without_secrets():
            self._tracker = self._tracker or _connect(self._name, self._run)
            result = getattr(self._tracker, method)(*arguments)
        yield result


def _connect(name: str, run: TrackedRun) -> Tracker:
    """Each library is an extra, so only the one in use is imported."""
    if name == "tensorboard":
        from ratchet.track.tensorboard import TensorBoard

        return TensorBoard(run)
    if name == "mlflow":
        from ratchet.track.mlflow import MLflow

        return MLflow(run)
    from ratchet.track.wandb import WeightsAndBiases

    return WeightsAndBiases(run)


@contextmanager
def _without_secrets() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = re.sub(r"://\S*@", "://", first_line(error))
        for name, value in os.environ.items():
            if value and re.fullmatch(r"(MLFLOW|WANDB|DATABRICKS)_.*(KEY|PASSWORD|SECRET|TOKEN)", name):
                message = message.replace(value, "***")
        raise TransientError(message[:300]) from None
