"""Checks that a saved model is one that others can load, and names its weights."""

import hashlib
from pathlib import Path

import torch
from safetensors import safe_open

from ratchet.errors import RatchetError


def seal(folder: Path) -> str:
    """A SHA-256 of the tensors' names, types, shapes and values, however they are split over files."""
    for name in ("config.json", "tokenizer_config.json"):
        if not (folder / name).is_file():
            raise RatchetError(f"The saved model has no {name}.")
    digests = {}
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                digests[name] = _digest(name, file.get_tensor(name))
    if not digests:
        raise RatchetError("The saved model has no weights.")
    return hashlib.sha256("".join(digests[name] for name in sorted(digests)).encode()).hexdigest()


def _digest(name: str, tensor: torch.Tensor) -> str:
    if "lora_" in name:
        raise RatchetError(f"The saved model holds an adapter that was not merged: {name}.")
    if not tensor.numel():
        raise RatchetError(f"The saved model's tensor {name} is empty.")
    if not tensor.isfinite().all():
        raise RatchetError(f"Training left values in {name} that are not finite. Lower train.learning_rate.")
    values = hashlib.sha256(tensor.reshape(-1).view(torch.uint8).numpy().data).hexdigest()
    return f"{name} {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)} {values}\n"
