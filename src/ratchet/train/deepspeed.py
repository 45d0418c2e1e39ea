"""The `deepspeed` backend: ZeRO stages 1 to 3 around the same AdamW as the others."""

import logging
import warnings
from typing import Any

import deepspeed
import torch
from deepspeed import utils as zero
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum as States

from ratchet.train.backend import Backend, StateKind


class DeepSpeedBackend(Backend):
    def wrap(self) -> None:
        zero.logger.setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")  # at every step
        # On a CPU it would spend minutes compiling an inference kernel that training never calls.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False)
        config = self._config()
        self.make_optimizer()
        if self._shards_weights:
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
        if not self._shards_weights and self._engine.global_steps == 1:
            # It links moments to parameters after the first group's step, when the second group has none yet.
            self._engine.optimizer._relink_hp_params_optimizer_state()
        # In bfloat16 it skips a step whose gradients are not finite, and leaves the norm of the one before.
        return float("nan") if self._engine.optimizer.overflow else float(self._engine.get_global_grad_norm())

    def read(self, parameter: Any, kind: StateKind) -> torch.Tensor:
        if kind == "weight":
            return zero.safe_get_full_fp32_param(parameter)
        return zero.safe_get_full_optimizer_state(parameter, kind)

    def write(self, parameter: Any, kind: StateKind, whole: torch.Tensor) -> None:
        value, set_weight, set_moment = whole, zero.safe_set_full_fp32_param, zero.safe_set_full_optimizer_state
        if self._shards_weights:
            # There the setters of whole tensors fail on a size that the ranks do not divide.
            size = parameter.ds_tensor.ds_numel
            part = whole.flatten()[size * self.ranks.rank :][:size]
            value = torch.nn.functional.pad(part, (0, size - len(part)))
            set_weight, set_moment = zero.safe_set_local_fp32_param, zero.safe_set_local_optimizer_state
        if kind == "weight":
            set_weight(parameter, value)
        else:
            set_moment(parameter, value, kind)

    def park(self) -> None:
        if self._parked or (self._shards_weights and self.settings.offload):
            return
        # DeepSpeed moves no frozen weights. Stage 3 fails on them, and on any optimizer but its own.
        has_frozen = not all(each.requires_grad for each in self.model.parameters())
        ours = {States.hp_params, States.optim_states, *([States.lp_params] if has_frozen else [])}
        theirs = [state for state in States if not (self._shards_weights and state in ours)]
        self._engine.offload_states(theirs, pin_memory=False)
        self._move_the_rest(torch.device("cpu"))
        self._parked = True

    def unpark(self) -> None:
        if self._parked:
            self._move_the_rest(self.placement.device)
            self._engine.reload_states()
            self._parked = False

    def _move_the_rest(self, device: torch.device) -> None:
        tensors = [getattr(each, "ds_tensor", each) for each in self.model.parameters() if not each.requires_grad]
        if self._shards_weights:
            tensors += self._engine.optimizer._fp32_partitions_with_own_storage()
            tensors += [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        for tensor in tensors:
            tensor.data = tensor.data.to(device)

    @property
    def _shards_weights(self) -> bool:
        return self.settings.zero_stage == 3

    def _config(self) -> dict[str, Any]:
        stage, host = self.settings.zero_stage, {"device": "cpu", "pin_memory": self.placement.device.type == "cuda"}
        sharding: dict[str, Any] = {"stage": stage, "overlap_comm": False}
        if self.settings.offload:
            sharding |= {"offload_optimizer": host} | ({"offload_param": host} if stage == 3 else {})
        types: dict[str, Any] = {"keep_in_fp32_modules": []}  # weights of two types could not be parked
        if stage > 1:  # at stage 1 this would select another optimizer, which cannot be parked
            types["grad_accum_dtype"] = "fp32"
        return {
            # The training loop decides what a batch is, and where a step ends.
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,
            "gradient_clipping": self.settings.max_grad_norm or 0.0,
            "bf16": {"enabled": self.placement.dtype == torch.bfloat16},
            "data_types": types,
            "communication_data_type": "fp32",  # it would add up the ranks' gradients in bfloat16
            "zero_optimization": sharding,
            "zero_force_ds_cpu_optimizer": False,
        }
