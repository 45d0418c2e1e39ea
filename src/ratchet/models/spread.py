"""Runs a model that is too large for one GPU, with a run of its layers on each of several."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only


class Spread:
    """All but the layers stays on the first device, where inputs and outputs are."""

    def __init__(self, model: nn.Module, devices: Sequence[torch.device]) -> None:
        self._homes = dict.fromkeys(model.modules(), devices[0])
        stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
        if len(devices) == 1 or not stacks:
            return
        layers, total = max(stacks, key=_size), _size(model)
        placed = total - _size(layers)
        for layer in layers:
            device = devices[(placed + _size(layer) // 2) * len(devices) // total]
            placed += _size(layer)
            self._homes |= dict.fromkeys(layer.modules(), device)
            layer.register_forward_pre_hook(partial(_bring_inputs, device), with_kwargs=True)
        layers[-1].register_forward_hook(lambda layer, inputs, output: _moved(output, devices[0]))

    def place(self) -> None:
        for module, device in self._homes.items():
            _move_own_tensors(module, device)

    def park(self) -> None:
        for module in self._homes:
            _move_own_tensors(module, torch.device("cpu"))


def _move_own_tensors(module: nn.Module, device: torch.device) -> None:
    """`module.to` would take its children along, and the whole fits on no one device."""
    for name, parameter in list(module.named_parameters(recurse=False)):
        setattr(module, name, nn.Parameter(parameter.detach().to(device), requires_grad=False))
    for name, buffer in list(module.named_buffers(recurse=False)):
        setattr(module, name, buffer.to(device))


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _bring_inputs(device: torch.device, layer: nn.Module, arguments: Any, keywords: Any) -> Any:
    return _moved((arguments, keywords), device)


def _moved(values: Any, device: torch.device) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), values)
