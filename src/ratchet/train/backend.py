"""The protocol of a training backend."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Literal

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from ratchet.models.device import Placement
from ratchet.models.packing import can_pack
from ratchet.recipe.train import Train
from ratchet.train.output_layer import chunk_output_layer
from ratchet.train.ranks import Ranks

SHARD_MORE = "Shard the model with train.backend and train.processes, or set train.offload or train.lora"

StateKind = Literal["weight", "exp_avg", "exp_avg_sq"]
"""What there is for each trained parameter: its float32 value, and AdamW's two moments."""


class Backend(ABC):
    """Holds a model and its optimizer. Every rank calls the same methods in the same order."""

    optimizer: torch.optim.AdamW

    def __init__(self, model: Any, placement: Placement, settings: Train, ranks: Ranks) -> None:
        """`model` is on the CPU, in the placement's precision."""
        self.model = model
        self.placement = placement
        self.settings = settings
        self.ranks = ranks
        self.packs = can_pack(model)
        chunk_output_layer(model)
        self.wrap()

    @property
    def parameters(self) -> dict[str, Any]:
        """The trained ones, by name."""
        return {name: each for name, each in self.model.named_parameters() if each.requires_grad}

    @abstractmethod
    def wrap(self) -> None:
        """Put the model on the device, with float32 master weights, and make its optimizer."""

    @abstractmethod
    def forward(self, **inputs: Any) -> Any: ...

    @abstractmethod
    def backward(self, loss: torch.Tensor) -> None:
        """Add to the gradients, which are averaged over the ranks."""

    @abstractmethod
    def step(self, learning_rate: float) -> float:
        """Clip, update and clear the gradients. Returns their norm before clipping."""

    @abstractmethod
    def read(self, parameter: Any, kind: StateKind) -> torch.Tensor:
        """The whole tensor, on every rank."""

    @abstractmethod
    def write(self, parameter: Any, kind: StateKind, whole: torch.Tensor) -> None:
        """Take this rank's part of a whole tensor. The model may compute with new weights only after a `step`."""

    @abstractmethod
    def park(self) -> None:
        """Move to host memory, to leave the GPU to another role."""

    @abstractmethod
    def unpark(self) -> None: ...

    def make_optimizer(self) -> None:
        trained = self.parameters.values()
        groups = [
            {"params": [each for each in trained if each.ndim > 1], "weight_decay": self.settings.weight_decay},
            {"params": [each for each in trained if each.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW([group for group in groups if group["params"]], fused=True)

    def set_learning_rate(self, learning_rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate


def layers(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The repeated blocks of a transformers model."""
    return (module for module in model.modules() if isinstance(module, GradientCheckpointingLayer))
