"""From a backend's weights to a folder that others can load."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import GenerationConfig

from ratchet.errors import RatchetError
from ratchet.models.chat import ChatFormat
from ratchet.models.load import FILE_BYTES
from ratchet.train.backend import Backend

_HASHES_AT_ONCE = 8


class Skeleton:
    """The starting model less the weights that training changes, so that saving never has to load it again.

    Frozen weights are not copied: they stay where they were loaded, which in bfloat16 is their mapped file.
    """

    def __init__(self, model: Any) -> None:
        """Before `model` gets an adapter or a backend."""
        self._model = _sharing_weights(model)
        self._twins = list(zip(self._model.parameters(), model.parameters(), strict=True))

    def drop_trained(self) -> None:
        """Once it is settled which of the model's weights are frozen."""
        for own, theirs in self._twins:
            if theirs.requires_grad:
                own.data = own.new_empty(0)
        self._twins = []

    def copy(self) -> Any:
        """It may be given other weights, but those that it has must not be changed in place."""
        return _sharing_weights(self._model)


def _sharing_weights(model: Any) -> Any:
    return deepcopy(model, {id(each): torch.nn.Parameter(each.data, each.requires_grad) for each in model.parameters()})


def gather(backend: Backend, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """The trained weights, in the first rank's host memory. A device holds one whole tensor at a time."""
    weights = {}
    for name, parameter in backend.parameters.items():
        whole = backend.read(parameter, "weight")
        if backend.ranks.rank == 0:
            weights[name] = whole.to(dtype).cpu()
    return weights


def replace_weights(model: torch.nn.Module, weights: Mapping[str, torch.Tensor]) -> None:
    for name, parameter in model.named_parameters():
        if name in weights:
            parameter.data = weights[name]


def save(model: Any, chat: ChatFormat, folder: Path) -> None:
    # transformers refuses to save some generation configs that it loads. The chat format writes the real one.
    model.generation_config = GenerationConfig()
    model.save_pretrained(folder, max_shard_size=FILE_BYTES)
    chat.save(folder)
    chat.model.require_unchanged()  # frozen weights came from there


def seal(folder: Path) -> str:
    """Check a saved model, and hash its tensors' names, types, shapes and values, however they are split in files."""
    for name in ("config.json", "tokenizer_config.json"):
        if not (folder / name).is_file():
            raise RatchetError(f"The saved model has no {name}.")
    digests: dict[str, str] = {}
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file, ThreadPoolExecutor(_HASHES_AT_ONCE) as threads:
            names = file.keys()
            digests |= dict(zip(names, threads.map(_digest, names, map(file.get_tensor, names)), strict=True))
    if not digests:
        raise RatchetError("The saved model has no weights.")
    return hashlib.sha256("".join(digests[name] for name in sorted(digests)).encode()).hexdigest()


def _digest(name: str, tensor: torch.Tensor) -> str:
    if "lora_" in name:
        raise RatchetError(f"The saved model holds an adapter that was not merged: {name}.")
    if not tensor.numel():
        raise RatchetError(f"The saved model's tensor {name} is empty.")
    if tensor.is_floating_point() and not torch.stack(tensor.aminmax()).isfinite().all():
        raise RatchetError(f"Training left values in {name} that are not finite. Lower train.learning_rate.")
    values = hashlib.sha256(tensor.reshape(-1).view(torch.uint8).numpy().data).hexdigest()
    return f"{name} {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)} {values}\n"
