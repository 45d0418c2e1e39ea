"""The starting model, for the log-probs that a loss holds the model near. It is on a device only while it computes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from torch.distributed.device_mesh import init_device_mesh

from ratchet.models.device import release_memory
from ratchet.train import lora
from ratchet.train.backend import Backend, layers
from ratchet.train.logprobs import Forward


class Reference:
    def __init__(self, backend: Backend, load: Callable[[], Any]) -> None:
        self._backend = backend
        self._load = load

    @contextmanager
    def on_device(self) -> Iterator[Forward]:
        """It needs less room than the gradients and activations that are absent meanwhile."""
        if self._backend.settings.lora:
            with lora.switched_off(self._backend.model):
                yield self._backend.forward
            return
        placement = self._backend.placement
        try:
            with placement.autocast():
                yield self._model.to(placement.device)
        finally:
            self._model.to("cpu")
            if placement.device.type != "cpu":
                release_memory()

    @cached_property
    def _model(self) -> Any:
        """Several ranks each hold a part, with FSDP whatever the backend: a frozen model has no optimizer to suit."""
        model, ranks = self._load().requires_grad_(False), self._backend.ranks
        if ranks.size > 1:
            from torch.distributed.fsdp import fully_shard

            mesh = init_device_mesh(self._backend.placement.device.type, (ranks.size,))
            for module in [*layers(model), model]:
                fully_shard(module, mesh=mesh, reshard_after_forward=True)
        return model
