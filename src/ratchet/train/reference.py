"""The starting model, for the log-probs that a loss holds the model near. It is on a device only while it computes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from ratchet.models.device import out_of_memory_advice, release_memory
from ratchet.models.linear import suit_to_cpu
from ratchet.train import lora
from ratchet.train.backend import SHARD_MORE, Backend
from ratchet.train.logprobs import Forward
from ratchet.train.output_layer import chunk_output_layer


class ReferenceModel:
    def __init__(self, backend: Backend, load: Callable[[], Any]) -> None:
        self._backend = backend
        self._load = load
        self._offloads = backend.settings.offload and backend.settings.backend != "single"

    @contextmanager
    def on_device(self) -> Iterator[Forward]:
        """It needs less room than the gradients and activations that are absent meanwhile."""
        if self._backend.settings.lora:
            with lora.adapter_disabled(self._backend.model):
                yield self._backend.forward
            return
        placement = self._backend.placement
        with out_of_memory_advice(f"The reference model does not fit. {SHARD_MORE}"):
            model = self._model if self._offloads else self._model.to(placement.device)
        with placement.autocast():
            yield model
        if not self._offloads:
            model.to("cpu")
        if placement.device.type != "cpu":
            release_memory()

    @cached_property
    def _model(self) -> Any:
        """Sharded with FSDP whatever the backend, since a frozen model has no optimizer to suit."""
        model = self._load().requires_grad_(False)
        chunk_output_layer(model)
        if self._backend.ranks.size > 1 or self._offloads:
            from ratchet.train.fsdp import shard_model  # which the single backend need not import

            shard_model(model, self._backend)
        elif self._backend.packs and self._backend.placement.device.type == "cpu":
            suit_to_cpu(model)
        return model
