"""The resume state: each trained parameter's float32 value and AdamW's moments, as whole tensors in safetensors.

The ranks share the tensors out among them. So each writes and reads only its own part, and yet the state does not
depend on the backend or the number of ranks that wrote it.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import get_args

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from ratchet.train.backend import Backend, Kind
from ratchet.train.loop import idle_step


def save(backend: Backend, folder: Path) -> None:
    ranks, mine = backend.ranks, {}
    loads = [0] * ranks.size
    for name, parameter in backend.parameters.items():
        for kind in get_args(Kind):
            whole = backend.read(parameter, kind)
            owner = loads.index(min(loads))
            loads[owner] += whole.numel()
            if owner == ranks.rank:
                mine[f"{kind}/{name}"] = whole.to("cpu").contiguous()
    save_file(mine, folder / f"part-{ranks.rank:05d}.safetensors")


def load(backend: Backend, folder: Path, steps: int) -> None:
    """`folder` holds this rank's share of the files, which may be none."""
    ranks, device = backend.ranks, backend.placement.device
    files = [safe_open(path, "pt") for path in folder.glob("*.safetensors")]
    mine = {key: file for file in files for key in file.keys()}  # noqa: SIM118
    shapes = ranks.gather({key: file.get_slice(key).get_shape() for key, file in mine.items()})

    def fetch(name: str, kind: Kind) -> torch.Tensor:
        key = f"{kind}/{name}"
        owner = next(rank for rank, held in enumerate(shapes) if key in held)
        whole = mine[key].get_tensor(key).to(device) if key in mine else torch.empty(shapes[owner][key], device=device)
        ranks.broadcast(whole, owner)
        return whole

    _write(backend, fetch, steps)


def reset(backend: Backend, weights: Mapping[str, torch.Tensor]) -> None:
    """Take these weights, and forget all steps."""

    def fetch(name: str, kind: Kind) -> torch.Tensor:
        whole = weights[name].detach().to(backend.placement.device, torch.float32)
        return whole if kind == "weight" else torch.zeros_like(whole)

    _write(backend, fetch, steps=0)


def _write(backend: Backend, fetch: Callable[[str, Kind], torch.Tensor], steps: int) -> None:
    for name, parameter in backend.parameters.items():
        backend.write(parameter, "weight", fetch(name, "weight"))
    # Every backend makes its moments at its first step, and copies master weights to the model at each.
    idle_step(backend)
    for name, parameter in backend.parameters.items():
        for kind in ("exp_avg", "exp_avg_sq"):
            backend.write(parameter, kind, fetch(name, kind))
    for state in backend.optimizer.state.values():
        state["step"].fill_(steps)
