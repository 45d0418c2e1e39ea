"""Imported by vLLM's worker, in its own environment. It registers the weight-transfer back end `cpu`.

That is vLLM's own NCCL and IPC engines. Only what needs a GPU is replaced: gloo stands for NCCL, and a mapped file
for a CUDA IPC handle. The other ends are in tests/support/transfer.py.
"""

from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from vllm.distributed.weight_transfer import WeightTransferEngineFactory, ipc_engine, nccl_common, nccl_engine


class Gloo:
    def __init__(self, unique_id, rank, size, device):
        store = dist.FileStore(unique_id.decode().strip(), size)
        self._group = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=100))

    def broadcast(self, tensor, src, stream):
        self._group.broadcast(tensor, src).wait()

    def destroy(self):
        self._group = None


def mapped(path, size, *_):
    return torch.from_file(path, shared=True, size=size, dtype=torch.uint8)


class Either:
    """So that one server tests both. Only NCCL has a `world_size`."""

    def __init__(self, *arguments):
        self._arguments, self._engine = arguments, ipc_engine.IPCWeightTransferEngine(*arguments)

    def parse_init_info(self, info):
        kind = nccl_engine.NCCLWeightTransferEngine if "world_size" in info else ipc_engine.IPCWeightTransferEngine
        self._engine = kind(*self._arguments)
        return self._engine.parse_init_info(info)

    def init_transfer_engine(self, info):
        with patch.object(nccl_common, "uid_init_process_group", Gloo), patch("torch.accelerator.current_device_index"):
            self._engine.init_transfer_engine(info)

    def update_weights(self, info):
        with (
            patch("torch.cuda.current_stream"),
            patch("torch.accelerator.synchronize"),
            patch("torch.cuda.get_device_properties", lambda _: SimpleNamespace(uuid="gpu-0")),
            patch("torch.multiprocessing.reductions.rebuild_cuda_tensor", mapped),
        ):
            self._engine.update_weights(info)

    def __getattr__(self, name):
        return getattr(self._engine, name)


WeightTransferEngineFactory.register_engine("cpu", Either)


class Extension:
    """Naming it as the worker's extension gets this module imported."""
