"""The resume state: each trained parameter's float32 value and AdamW's moments, as whole tensors in safetensors.

The ranks share the tensors out among them. So each writes and reads only its own part, and yet the state does not
depend on the backend or the number of ranks that wrote it.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import get_args

import torch
from safetensors import safe_open

from ratchet import host_memory
from ratchet.train.backend import Backend, StateKind
from ratchet.train.loop import idle_step
from ratchet.train.sizes import PART_BYTES


def parts(
    backend: Backend, saved: Mapping[str, torch.Tensor] | None = None
) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
    """On every rank at once: the name and tensors of its next file, if any, in host memory. On a CPU they may be views.

    The weights are made to round to the `saved` ones, if those are given.
    """
    ranks, number = backend.ranks, 0
    mine: dict[str, torch.Tensor] = {}
    loads = [0] * ranks.size

    def part() -> tuple[str, dict[str, torch.Tensor]]:
        # Only now, so that all ranks copy at once. One that copied between two gathers would hold up the others.
        is_on_cpu = backend.placement.device.type == "cpu"
        on_host = {key: each.to("cpu", copy=not is_on_cpu).contiguous() for key, each in mine.items()}
        mine.clear()
        return f"part-{number * ranks.size + ranks.rank:05d}.safetensors", on_host

    for name, parameter in backend.parameters.items():
        for kind in get_args(StateKind):
            whole = backend.read(parameter, kind)
            if saved and kind == "weight":
                wanted = saved[name].detach().to(whole.device)
                whole = torch.where(whole.to(wanted.dtype) == wanted, whole, wanted)
            if min(loads) and min(loads) + whole.nbytes > PART_BYTES:
                yield part()
                loads, number = [0] * ranks.size, number + 1
            owner = loads.index(min(loads))
            loads[owner] += whole.nbytes
            if owner == ranks.rank:
                mine[f"{kind}/{name}"] = whole
    yield part()


def room_in_memory(backend: Backend) -> int:
    """For one rank's parts that await their upload: half of what is free once the trainer has left its GPUs too."""
    values = sum(getattr(each, "ds_numel", each.numel()) for each in backend.parameters.values())
    share = 4 * len(get_args(StateKind)) * values // backend.ranks.size
    free = host_memory.available_bytes() // int(os.environ.get("LOCAL_WORLD_SIZE", backend.ranks.size))
    return max(free - share, 0) // 2


def load(backend: Backend, folder: Path, steps: int) -> None:
    """`folder` holds this rank's share of the files, which may be none."""
    ranks, device = backend.ranks, backend.placement.device
    files = [safe_open(path, "pt") for path in folder.glob("*.safetensors")]
    mine = {key: file for file in files for key in file.keys()}  # noqa: SIM118
    shapes = ranks.gather({key: file.get_slice(key).get_shape() for key, file in mine.items()})

    def fetch(name: str, kind: StateKind) -> torch.Tensor:
        key = f"{kind}/{name}"
        owner = next(rank for rank, held in enumerate(shapes) if key in held)
        whole = mine[key].get_tensor(key).to(device) if key in mine else torch.empty(shapes[owner][key], device=device)
        ranks.broadcast(whole, owner)
        return whole

    _write(backend, fetch, steps)


def reset(backend: Backend, weights: Mapping[str, torch.Tensor]) -> None:
    """Take these weights, and forget all steps."""

    def fetch(name: str, kind: StateKind) -> torch.Tensor:
        whole = weights[name].detach().to(backend.placement.device, torch.float32)
        return whole if kind == "weight" else torch.zeros_like(whole)

    backend.ranks.wait_for_all()  # another node may still be fetching them
    _write(backend, fetch, steps=0)


def _write(backend: Backend, fetch: Callable[[str, StateKind], torch.Tensor], steps: int) -> None:
    for name, parameter in backend.parameters.items():
        backend.write(parameter, "weight", fetch(name, "weight"))
    # Every backend makes its moments at its first step, and copies master weights to the model at each.
    idle_step(backend)
    for name, parameter in backend.parameters.items():
        for kind in ("exp_avg", "exp_avg_sq"):
            backend.write(parameter, kind, fetch(name, kind))
    for state in backend.optimizer.state.values():
        state["step"].fill_(steps)
