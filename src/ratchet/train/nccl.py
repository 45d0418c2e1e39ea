"""The sender's end of the NCCL group in which vLLM's workers receive weights.

They call the NCCL library directly, with no torch process group, and so must their peer. vLLM's own class for that
cannot be used, because it is installed in another environment.
"""

import ctypes
import time
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cache
from threading import Thread

import torch

from ratchet.errors import InputError, TransientError, first_line

_TYPES = ["int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", "bfloat16"]
"""In the order of `ncclDataType_t`."""
_SUM = 0


class _UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * 128)]


class NcclGroup:
    """This process is rank 0. No call waits without a limit, since a peer may have died."""

    def __init__(self, size: int, device: torch.device) -> None:
        """Begins to join. The others must now do so too, with `unique_id`."""
        self._device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        self._stream, self._communicator = torch.cuda.Stream(self._device), ctypes.c_void_p()
        self._joined: Future[None] = Future()
        _call("ncclGetUniqueId", ctypes.byref(unique_id := _UniqueId()))
        self.unique_id = bytes(unique_id)
        Thread(target=self._join, args=(size, unique_id), name="nccl", daemon=True).start()

    @staticmethod
    def require_device(device: torch.device) -> None:
        if device.type != "cuda":
            raise InputError("generate.vllm.weight_sync is nccl, which needs CUDA GPUs. Set it to files.")
        _library()

    def broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        """Returns at once. The tensors must be kept until `wait` has returned."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        for tensor in tensors:
            self._enqueue("ncclBroadcast", tensor, 0)

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not (self._joined.done() and self._stream.query()):
            if time.monotonic() > deadline:
                raise TransientError(f"The sampler did not take its weights over NCCL within {seconds:g} s.")
            time.sleep(0.001)
        self._joined.result()

    def close(self) -> None:
        """Also ends any broadcast that is under way."""
        if self._communicator:
            abort = Thread(target=_library().ncclCommAbort, args=(self._communicator,), daemon=True)
            abort.start()
            abort.join(timeout=10)
            self._communicator = ctypes.c_void_p()

    def _join(self, size: int, unique_id: _UniqueId) -> None:
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                communicator = ctypes.c_void_p()
                _call("ncclCommInitRank", ctypes.byref(communicator), size, unique_id, 0)
                self._communicator = communicator
                # vLLM's workers begin with this, and wait until every rank has done the same.
                self._warm_up = torch.zeros(1, dtype=torch.float32, device=self._device)
                self._enqueue("ncclAllReduce", self._warm_up, _SUM)
            self._joined.set_result(None)
        except Exception as error:
            self._joined.set_exception(error)

    def _enqueue(self, collective: str, tensor: torch.Tensor, root_or_operation: int) -> None:
        data, count = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
        kind, stream = _TYPES.index(str(tensor.dtype).removeprefix("torch.")), ctypes.c_void_p(self._stream.cuda_stream)
        with torch.cuda.device(self._device):
            _call(collective, data, data, count, kind, root_or_operation, self._communicator, stream)


@cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libnccl.so.2")  # the one that torch has loaded
    except OSError as error:
        raise InputError(
            f"NCCL cannot be loaded: {first_line(error)}. Set generate.vllm.weight_sync to files."
        ) from None
    library.ncclGetErrorString.restype = ctypes.c_char_p
    return library


def _call(function: str, *arguments: object) -> None:
    if code := getattr(_library(), function)(*arguments):
        raise TransientError(f"{function} failed: {_library().ncclGetErrorString(code).decode()}.")
