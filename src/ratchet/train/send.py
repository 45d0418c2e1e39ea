"""The trainer's side of vLLM's weight-transfer API: its weights in bounded buckets, over NCCL or CUDA IPC.

Each sender gives the bodies of the requests that the servers must get. The flow passes those on to the sampler.
"""

import base64
import os
import pickle
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, groupby
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor
from transformers.core_model_loading import revert_weight_conversion

from ratchet.errors import InputError
from ratchet.models.device import LOOPBACK
from ratchet.recipe import Recipe
from ratchet.recipe.weight_sync import direct_sync
from ratchet.records import Row
from ratchet.train.backend import Backend
from ratchet.train.nccl import NcclGroup
from ratchet.train.sizes import BUCKET_BYTES

_SECONDS_FOR_A_BUCKET = 150

Bucket = dict[str, torch.Tensor]


@contextmanager
def interface_for_nccl(recipe: Recipe) -> Iterator[None]:
    """Around joining the ranks, which on one machine keeps NCCL on loopback. That choice holds for the servers too."""
    given = os.environ.get(name := "NCCL_SOCKET_IFNAME")
    yield
    if direct_sync(recipe) != "nccl":
        return
    if not (recipe.ray.address or recipe.generate.vllm.url):
        os.environ[name] = LOOPBACK[name]
    elif given:
        os.environ[name] = given
    else:
        os.environ.pop(name, None)


def buckets(backend: Backend, skeleton: Any, perturbed: bool = False) -> Iterator[Bucket]:
    """On every rank's device: the tensors of a checkpoint, under its names. vLLM fuses and splits them itself."""
    bucket: Bucket = {}
    for module in _modules(backend, skeleton):
        if perturbed:
            module = {name: each / 2 + 0.01 if each.is_floating_point() else each for name, each in module.items()}
        if bucket and sum(each.nbytes for each in (*bucket.values(), *module.values())) > BUCKET_BYTES:
            yield bucket
            bucket = {}
        bucket |= module
    yield bucket


def _modules(backend: Backend, skeleton: Any) -> Iterator[Bucket]:
    """Neighbours stay together, since a checkpoint may hold them fused. So do the names of a tied weight, or vLLM
    refuses the second."""
    names: dict[torch.Tensor, list[str]] = {}
    for name, tensor in skeleton.state_dict(keep_vars=True).items():
        if name not in (skeleton._keys_to_ignore_on_save or ()):
            names.setdefault(tensor, []).append(name)
    trained, (device, dtype) = backend.parameters, (backend.placement.device, backend.placement.dtype)
    for _, neighbours in groupby(names.items(), key=lambda item: item[1][0].rsplit(".", 2)[0]):
        module: Bucket = {}
        for frozen, (name, *aliases) in neighbours:
            whole = backend.read(trained[name], "weight").to(dtype) if name in trained else frozen.detach()
            module |= dict.fromkeys([name, *aliases], whole.to(device))
        yield {name: each.contiguous() for name, each in revert_weight_conversion(skeleton, module).items()}


class Sender(ABC):
    """Every rank calls the same methods in the same order. The first rank's results count."""

    def __init__(self, backend: Backend) -> None:
        self._ranks, self._device = backend.ranks, backend.placement.device

    @staticmethod
    @abstractmethod
    def require_device(device: torch.device) -> None: ...

    @abstractmethod
    def connect(self, servers: Mapping[str, int], beside: Sequence[int]) -> dict[str, Row]:
        """Each server's `init_info`, from its number of workers. `beside` are the ranks that share a GPU with one."""

    def send(self, bucket: Bucket) -> Row:
        """The `update_info` with which the servers take the bucket. Call `wait` once they have."""
        return {
            "names": list(bucket),
            "dtype_names": [str(each.dtype).removeprefix("torch.") for each in bucket.values()],
            "shapes": [list(each.shape) for each in bucket.values()],
        }

    def wait(self) -> None: ...  # noqa: B027

    def release(self) -> None:  # noqa: B027
        """After an update, once the servers have finished it."""

    def close(self) -> None:
        self.release()


class NcclSender(Sender):
    """The first rank broadcasts each tensor to all workers of all servers."""

    _group: NcclGroup | None = None
    _sending: Sequence[torch.Tensor] = ()

    @staticmethod
    def require_device(device: torch.device) -> None:
        NcclGroup.require_device(device)

    def connect(self, servers: Mapping[str, int], beside: Sequence[int]) -> dict[str, Row]:
        if self._ranks.rank:
            return {}
        *offsets, size = accumulate(servers.values(), initial=1)
        self._group = NcclGroup(size, self._device)
        info = {"nccl_unique_id_b64": base64.b64encode(self._group.unique_id).decode(), "world_size": size}
        return {name: info | {"rank_offset": at, "packed": False} for name, at in zip(servers, offsets, strict=True)}

    def send(self, bucket: Bucket) -> Row:
        if self._group:
            self._sending = list(bucket.values())
            self._group.broadcast(self._sending)
        return super().send(bucket)

    def wait(self) -> None:
        if self._group:
            self._group.wait(_SECONDS_FOR_A_BUCKET)
        self._sending = ()

    def close(self) -> None:
        if self._group:
            self._group.close()
        self._group, self._sending = None, ()


class IpcSender(Sender):
    """Each rank packs a bucket into one buffer, which the worker on the same GPU maps and copies from."""

    _buffer: torch.Tensor | None = None
    _handle: dict[str, tuple[Any, ...]]
    _capacity = 0

    @staticmethod
    def require_device(device: torch.device) -> None:
        if device.type != "cuda":
            raise InputError("generate.vllm.weight_sync is ipc, which needs CUDA GPUs. Set it to files.")

    def connect(self, servers: Mapping[str, int], beside: Sequence[int]) -> dict[str, Row]:
        self._is_read = self._ranks.rank in beside  # torch never frees a shared buffer that nobody has mapped
        return {name: {"packed": True} for name in servers}

    def send(self, bucket: Bucket) -> Row:
        # Wider types first, so that each tensor begins at a multiple of its type's size.
        bucket = dict(sorted(bucket.items(), key=lambda item: -item[1].itemsize))
        sizes = [each.nbytes for each in bucket.values()]
        if sum(sizes) > self._capacity:
            self._capacity, self._handle = max(sum(sizes), BUCKET_BYTES), {}
            if self._is_read:
                self._buffer, self._handle = self._share(self._capacity)
        if self._buffer is not None:
            parts = [each.reshape(-1).view(torch.uint8) for each in bucket.values()]
            torch.cat(parts, out=self._buffer[: sum(sizes)])
            self._synchronize()
        handles = {gpu: each for of_rank in self._ranks.gather(self._handle) for gpu, each in of_rank.items()}
        pickled = base64.b64encode(pickle.dumps(handles)).decode()
        return super().send(bucket) | {"tensor_sizes": sizes, "ipc_handles_pickled": pickled}

    def release(self) -> None:
        self._buffer, self._capacity = None, 0
        if self._device.type == "cuda":
            torch.cuda.ipc_collect()

    def _share(self, size: int) -> tuple[torch.Tensor, dict[str, tuple[Any, ...]]]:
        """A buffer and, by its GPU's UUID, the arguments with which another process maps it."""
        buffer = torch.empty(size, dtype=torch.uint8, device=self._device)
        return buffer, {str(torch.cuda.get_device_properties(buffer.device).uuid): reduce_tensor(buffer)[1]}

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


SENDERS: dict[str, type[Sender]] = {"nccl": NcclSender, "ipc": IpcSender}
