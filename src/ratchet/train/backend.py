"""The protocol of a training backend."""

from pathlib import Path
from typing import Any, Protocol

import torch

from ratchet.models.device import Placement
from ratchet.recipe.sections import Train


class Backend(Protocol):
    """Holds a model with float32 weights, and its optimizer."""

    model: Any
    placement: Placement

    def backward(self, loss: torch.Tensor) -> None: ...

    def step(self, learning_rate: float) -> float:
        """Clip, update and clear the gradients. Returns their norm before clipping."""

    def save_model(self, folder: Path) -> None:
        """Write the config and the weights, in the placement's precision."""

    def save_state(self, folder: Path) -> None:
        """Write what a resume needs beyond the saved model."""

    def load_state(self, folder: Path) -> None: ...


def adamw(model: torch.nn.Module, settings: Train) -> torch.optim.AdamW:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=settings.learning_rate, fused=True)
