"""The `fsdp` backend: FSDP2 shards weights, gradients and the optimizer, and training is otherwise the same."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from ratchet.train.backend import Backend, StateKind, layers
from ratchet.train.single import SingleBackend, to_float32


class FsdpBackend(SingleBackend):
    def wrap(self) -> None:
        precision = MixedPrecisionPolicy(param_dtype=self.placement.dtype, reduce_dtype=torch.float32)
        self._mesh = shard_model(self.model, self, mp_policy=precision)
        self.make_optimizer()

    def forward(self, **inputs: Any) -> Any:
        return self.model(**inputs)

    def read(self, parameter: Any, kind: StateKind) -> torch.Tensor:
        shard = super().read(parameter, kind).to(self.placement.device)
        assert isinstance(shard, DTensor)
        return shard.full_tensor()

    def write(self, parameter: Any, kind: StateKind, whole: torch.Tensor) -> None:
        shard = super().read(parameter, kind)
        assert isinstance(shard, DTensor)
        shard.to_local().copy_(distribute_tensor(whole, self._mesh, shard.placements, src_data_rank=None).to_local())

    def _move(self, device: torch.device) -> None:
        if not self.settings.offload:
            super()._move(device)


def shard_model(model: torch.nn.Module, backend: Backend, **options: Any) -> DeviceMesh:
    """Over the backend's ranks. Layer by layer, so that the device never holds more than one of them whole."""
    kind = backend.placement.device.type
    mesh = init_device_mesh(kind, (backend.ranks.size,))
    offload = CPUOffloadPolicy(pin_memory=kind == "cuda") if backend.settings.offload else OffloadPolicy()
    for module in [*layers(model), model]:
        to_float32(module)
        fully_shard(module, mesh=mesh, offload_policy=offload, reshard_after_forward=True, **options)
    return mesh
