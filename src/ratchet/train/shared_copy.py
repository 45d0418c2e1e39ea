"""One bfloat16 copy of a model for all ranks of a machine."""

import fcntl
import os
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import safe_open

from ratchet.models.chat import ChatFormat
from ratchet.models.load import explained, load_weights
from ratchet.models.locate import ModelFolder
from ratchet.train import export


def shared_copy(model: ModelFolder, chat: ChatFormat, dtype: torch.dtype, scratch: Path, trusted: bool) -> ModelFolder:
    """Ranks share weights that they map from a file. Of another type, each would convert and hold them all."""
    if dtype != torch.bfloat16 or os.environ.get("WORLD_SIZE", "1") == "1" or _has_bfloat16(model):
        return model
    folder = scratch / "bfloat16"
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            draft = folder.with_suffix(".part")
            converted = load_weights(chat.auto_class, model, dtype, trusted)
            converted.should_save_on_this_rank = lambda _: True  # transformers lets only the first rank of all write
            export.save(converted, chat, draft)
            draft.rename(folder)
    return replace(model, path=folder)


def _has_bfloat16(model: ModelFolder) -> bool:
    with explained(model, "weights"):
        files = (safe_open(path, "pt") for path in model.path.glob("model*.safetensors"))
        return any(file.get_slice(name).get_dtype() == "BF16" for file in files for name in file.keys())  # noqa: SIM118
