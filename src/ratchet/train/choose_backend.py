"""From `train.backend` to its class. Only the chosen one is imported, since the others take seconds to."""

import os
from importlib.util import find_spec

from ratchet.errors import InputError
from ratchet.models.device import Placement
from ratchet.train.backend import Backend
from ratchet.train.single import SingleBackend


def backend_class(name: str, placement: Placement) -> type[Backend]:
    if name != "single" and placement.device.type == "mps":
        raise InputError(f"The {name} backend does not run on MPS. Set train.backend to single, or device to cpu.")
    # Read as DeepSpeed is imported, which transformers does on any backend when it saves a model.
    os.environ["DS_ACCELERATOR"] = placement.device.type
    if name == "fsdp":
        from ratchet.train.fsdp import FsdpBackend

        return FsdpBackend
    if name == "deepspeed":
        if find_spec("deepspeed") is None:
            raise InputError("The deepspeed backend is not installed. In Ratchet's folder: pip install '.[deepspeed]'")
        from ratchet.train.deepspeed import DeepSpeedBackend

        return DeepSpeedBackend
    return SingleBackend
