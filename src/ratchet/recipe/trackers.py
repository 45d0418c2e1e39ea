"""The experiment trackers that a recipe can name, and what each needs."""

import os
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Literal

from ratchet.errors import InputError

# Each is also the name of its module and of Ratchet's extra.
TrackerName = Literal["tensorboard", "mlflow", "wandb"]


def require_trackers(names: Iterable[TrackerName]) -> None:
    """Only what is wrong on this machine is an error. A tracker that is down is not."""
    for name in names:
        spec = find_spec(name)
        if spec is None or spec.origin is None:  # a folder of logs named wandb passes for a namespace package
            raise InputError(f"The {name} tracker is not installed. In Ratchet's folder: pip install '.[{name}]'")
        if name == "mlflow" and not os.environ.get("MLFLOW_TRACKING_URI"):
            raise InputError("The mlflow tracker has no address. Set MLFLOW_TRACKING_URI, such as http://host:5000.")
