"""The `fsdp` backend: FSDP2 shards weights, gradients and the optimizer, and training is otherwise the same."""

from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from ratchet.train.backend import Kind, layers
from ratchet.train.single import SingleBackend, to_float32


class FsdpBackend(SingleBackend):
    def wrap(self) -> None:
        kind = self.placement.device.type
        self._mesh = init_device_mesh(kind, (self.ranks.size,))
        precision = MixedPrecisionPolicy(param_dtype=self.placement.dtype, reduce_dtype=torch.float32)
        offload = CPUOffloadPolicy(pin_memory=kind == "cuda") if self.settings.offload else OffloadPolicy()
        # Layer by layer, so that the device never holds more than one of them whole.
        for module in [*layers(self.model), self.model]:
            to_float32(module)
            fully_shard(
                module, mesh=self._mesh, mp_policy=precision, offload_policy=offload, reshard_after_forward=True
            )
        self.make_optimizer()

    def forward(self, **inputs: Any) -> Any:
        return self.model(**inputs)

    def read(self, parameter: Any, kind: Kind) -> torch.Tensor:
        shard = super().read(parameter, kind).to(self.placement.device)
        assert isinstance(shard, DTensor)
        return shard.full_tensor()

    def write(self, parameter: Any, kind: Kind, whole: torch.Tensor) -> None:
        shard = super().read(parameter, kind)
        assert isinstance(shard, DTensor)
        shard.to_local().copy_(distribute_tensor(whole, self._mesh, shard.placements, src_data_rank=None).to_local())

    def _move(self, device: torch.device) -> None:
        if not self.settings.offload:
            super()._move(device)
