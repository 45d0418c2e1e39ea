"""The `single` backend: one process, one device."""

import math
from typing import Any

import torch

from ratchet.models.linear import suit_to_cpu
from ratchet.train.backend import Backend, StateKind


class SingleBackend(Backend):
    def wrap(self) -> None:
        self.model.to(self.placement.device)
        to_float32(self.model)
        if self.packs:
            suit_to_cpu(self.model)
        self.make_optimizer()

    def forward(self, **inputs: Any) -> Any:
        with self.placement.autocast():
            return self.model(**inputs)

    def backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    def step(self, learning_rate: float) -> float:
        # AdamW would skip a parameter that the batch did not reach, and keep another count of steps for it or no
        # moments at all. A resume could restore neither.
        for parameter in self.parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self.settings.max_grad_norm or math.inf)
        self.set_learning_rate(learning_rate)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm.item()

    def read(self, parameter: Any, kind: StateKind) -> torch.Tensor:
        if kind == "weight":
            return parameter.detach()
        state = self.optimizer.state.get(parameter)
        return state[kind] if state else torch.zeros_like(parameter)  # there is none before the first step

    def write(self, parameter: Any, kind: StateKind, whole: torch.Tensor) -> None:
        SingleBackend.read(self, parameter, kind).copy_(whole)

    def park(self) -> None:
        self._move(torch.device("cpu"))

    def unpark(self) -> None:
        self._move(self.placement.device)

    def _move(self, device: torch.device) -> None:
        self.model.to(device)
        for state in self.optimizer.state.values():
            state.update({kind: value.to(device) for kind, value in state.items()})


def to_float32(module: torch.nn.Module) -> None:
    """Trained weights must be float32, or small updates round away. Frozen ones stay small."""
    for parameter in module.parameters():
        if parameter.requires_grad and parameter.dtype != torch.float32:
            parameter.data = parameter.data.float()
