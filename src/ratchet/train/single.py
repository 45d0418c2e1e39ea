"""The `single` backend: one process, one device."""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig

from ratchet.models.device import Placement
from ratchet.recipe.sections import Train
from ratchet.train.backend import adamw

_STATE = "state.safetensors"


class SingleBackend:
    def __init__(self, model: Any, placement: Placement, settings: Train) -> None:
        self.model = model.to(placement.device)
        self.placement = placement
        self._max_grad_norm = settings.max_grad_norm or math.inf
        self._optimizer = adamw(self.model, settings)

    def backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    def step(self, learning_rate: float) -> float:
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self._max_grad_norm)
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        return norm.item()

    def save_model(self, folder: Path) -> None:
        rounded = {id(each): each.detach().to("cpu", self.placement.dtype) for each in self.model.parameters()}
        tensors = self.model.state_dict(keep_vars=True)  # tied weights are one object, and so stay tied
        # transformers refuses to save some generation configs that it loads. The chat format writes the real one.
        self.model.generation_config = GenerationConfig()
        self.model.save_pretrained(folder, state_dict={name: rounded.get(id(t), t) for name, t in tensors.items()})
        config = type(self.model.config).from_pretrained(folder)
        config.dtype = self.placement.dtype
        config.save_pretrained(folder)

    def save_state(self, folder: Path) -> None:
        tensors: dict[str, torch.Tensor] = {}
        for name, parameter in self.model.named_parameters():
            tensors |= {f"{kind}/{name}": value for kind, value in self._optimizer.state.get(parameter, {}).items()}
            if self.placement.dtype != torch.float32:  # otherwise the saved model holds these very weights
                tensors[f"weight/{name}"] = parameter.detach()
        save_file(tensors, folder / _STATE)

    def load_state(self, folder: Path) -> None:
        parameters = dict(self.model.named_parameters())
        for key, value in load_file(folder / _STATE).items():
            kind, _, name = key.partition("/")
            if kind == "weight":
                parameters[name].data.copy_(value)
            else:
                self._optimizer.state[parameters[name]][kind] = value.to(self.placement.device, copy=True)
