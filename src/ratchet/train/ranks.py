"""The processes that train together, and the few things that they tell each other."""

import os
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

from ratchet.models.device import LOOPBACK, Placement
from ratchet.recipe.train import Train

Value = TypeVar("Value")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        if self.size > 1:
            dist.broadcast(tensor, source)


def join_ranks(settings: Train, placement: Placement, scratch: Path) -> Ranks:
    """Meet the other ranks through a file, and talk to them on loopback."""
    if settings.backend == "single":
        return Ranks()
    for name, alone in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
        os.environ.setdefault(name, alone)
    os.environ.update(LOOPBACK)
    ranks = Ranks(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    torch.set_num_threads(max(torch.get_num_threads() // ranks.size, 1))
    if on_gpu := placement.device.type == "cuda":
        torch.cuda.set_device(ranks.rank)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if on_gpu else "gloo",
        init_method=f"file://{scratch / 'ranks'}",
        rank=ranks.rank,
        world_size=ranks.size,
        # Ranks wait for each other's uploads. A dead one is noticed by the flow, not by this limit.
        timeout=timedelta(hours=2),
    )
    return ranks
