"""The `deepspeed` backend: ZeRO stages 1 to 3 around the same AdamW as the others."""

import logging
from typing import Any

import deepspeed
import torch
from deepspeed import utils as zero

from ratchet.train.backend import Backend, Kind


class DeepSpeedBackend(Backend):
    def wrap(self) -> None:
        zero.logger.setLevel(logging.ERROR)
        # On a CPU it would spend minutes compiling an inference kernel that training never calls.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False)
        config = self._config()
        self.make_optimizer()
        if self.settings.zero_stage == 3:
            # Shards each parameter as it reaches the device. `initialize` alone would move the whole model there.
            deepspeed.zero.Init(module=self.model, config_dict_or_path=config, dtype=self.placement.dtype)
            for buffer in self.model.buffers():
                buffer.data = buffer.data.to(self.placement.device)
        self._engine, *_ = deepspeed.initialize(model=self.model, optimizer=self.optimizer, config=config)
        self._parked = False

    def forward(self, **inputs: Any) -> Any:
        return self._engine(**inputs)

    def backward(self, loss: torch.Tensor) -> None:
        self._engine.backward(loss)

    def step(self, learning_rate: float) -> float:
        self.set_learning_rate(learning_rate)
        self._engine.step()
        # In bfloat16 it skips a step whose gradients are not finite, and leaves the norm of the one before.
        return float("nan") if self._engine.optimizer.overflow else float(self._engine.get_global_grad_norm())

    def read(self, parameter: Any, kind: Kind) -> torch.Tensor:
        if kind == "weight":
            return zero.safe_get_full_fp32_param(parameter)
        return zero.safe_get_full_optimizer_state(parameter, kind)

    def write(self, parameter: Any, kind: Kind, whole: torch.Tensor) -> None:
        if self.settings.zero_stage == 3:
            # DeepSpeed's own setter fails on a tensor whose size the ranks do not divide, unless given one part.
            size = parameter.ds_tensor.ds_numel
            part = torch.nn.functional.pad(whole.flatten(), (0, size * self.ranks.size - whole.numel()))
            whole = part[size * self.ranks.rank :][:size]
        local = self.settings.zero_stage == 3
        if kind == "weight":
            (zero.safe_set_local_fp32_param if local else zero.safe_set_full_fp32_param)(parameter, whole)
        else:
            (zero.safe_set_local_optimizer_state if local else zero.safe_set_full_optimizer_state)(
                parameter, whole, kind
            )

    def park(self) -> None:
        if not self.settings.offload:
            self._engine.offload_states(pin_memory=False)
            self._parked = True

    def unpark(self) -> None:
        if self._parked:
            self._engine.reload_states()
            self._parked = False

    def _config(self) -> dict[str, Any]:
        stage, host = self.settings.zero_stage, {"device": "cpu", "pin_memory": self.placement.device.type == "cuda"}
        sharding: dict[str, Any] = {"stage": stage, "overlap_comm": False}
        if self.settings.offload:
            sharding |= {"offload_optimizer": host} | ({"offload_param": host} if stage == 3 else {})
        return {
            # The training loop decides what a batch is, and where a step ends.
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,
            "gradient_clipping": self.settings.max_grad_norm or 0.0,
            "bf16": {"enabled": self.placement.dtype == torch.bfloat16},
            "zero_optimization": sharding,
            "zero_force_ds_cpu_optimizer": False,
        }
