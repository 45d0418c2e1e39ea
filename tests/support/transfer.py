"""The trainer's ends of direct weight sync without a GPU. The server's are in in_vllm/cpu_transfer.py."""

import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from ratchet.train import send

SERVER_OPTIONS = ['--weight-transfer-config={"backend": "cpu"}', "--worker-extension-cls=cpu_transfer.Extension"]
SERVER_VARIABLES = {"PYTHONPATH": str(Path(__file__).with_name("in_vllm")), "VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}

_folder = tempfile.TemporaryDirectory(dir="/tmp")  # a path must fit into an id


class GlooGroup:
    def __init__(self, size, device):
        path = f"{_folder.name}/{uuid.uuid4().hex}"
        self.unique_id, self._sending = path.ljust(128).encode(), []
        join = ThreadPoolExecutor(1).submit
        self._group = join(dist.ProcessGroupGloo, dist.FileStore(path, size), 0, size, timedelta(seconds=100))

    @staticmethod
    def require_device(device): ...

    def broadcast(self, tensors):
        self._sending = [self._group.result().broadcast(each, 0) for each in tensors]

    def wait(self, seconds):
        for each in self._sending:
            each.wait()

    def close(self):
        self._group = None


class FileSender(send.IpcSender):
    @staticmethod
    def require_device(device): ...

    def _share(self, size):
        path = f"{_folder.name}/{uuid.uuid4().hex}"
        buffer = torch.from_file(path, shared=True, size=size, dtype=torch.uint8)
        return buffer, {f"gpu-{self._ranks.rank}": (path, size, *[None] * 5)}


def install(patch):
    """Buckets hold a few of a tiny model's tensors."""
    patch.setenv("GLOO_SOCKET_IFNAME", "lo")
    patch.setattr(send, "NcclGroup", GlooGroup)
    patch.setitem(send.SENDERS, "ipc", FileSender)
    patch.setattr(send, "BUCKET_BYTES", 50_000)
