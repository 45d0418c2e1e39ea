"""Where a model computes, and in what precision."""

import ctypes
import gc
import logging
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ratchet.errors import InputError, RatchetError, first_line
from ratchet.recipe import Recipe

log = logging.getLogger(__name__)

LOOPBACK = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo0" if platform.system() == "Darwin" else "lo")
"""The variables that keep a torch process group off the network."""

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def warn_if_unplanned(self, given_gpus: bool) -> None:
        """GPUs are shared out by what nvidia-smi lists, and torch may disagree."""
        if given_gpus and self.device.type != "cuda":
            log.warning("This machine has GPUs, but torch cannot use them, so the CPU is used. Install a CUDA build.")
        if self.device.type == "cuda" and not given_gpus:
            log.warning("nvidia-smi is not on PATH, so the roles get no GPUs of their own and do not take turns.")


def choose_placement(recipe: Recipe) -> Placement:
    """Every process that computes with a model calls this first, so it also sets torch up."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    kind = next(kind for kind, there in available.items() if there) if recipe.device == "auto" else recipe.device
    if not available[kind]:
        raise InputError(f"The recipe asks for the device {kind}, which torch does not find here. Set device to auto.")
    # cuDNN's attention, which torch prefers on an H100, makes a plan for each new shape. Most of our batches have one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if kind == "cpu":
        _keep_freed_memory()
    if recipe.precision != "auto":
        return Placement(torch.device(kind), getattr(torch, recipe.precision))
    # Most CPUs multiply bfloat16 several times slower than float32.
    fast_bfloat16 = kind == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return Placement(torch.device(kind), torch.bfloat16 if fast_bfloat16 else torch.float32)


@contextmanager
def out_of_memory_advice(advice: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise RatchetError(f"Out of memory: {first_line(error)}. {advice}, and run again.") from error


def is_out_of_memory(error: Exception) -> bool:
    return any(sign in str(error) for sign in ("out of memory", "can't allocate memory"))


def release_memory() -> None:
    """Hand what torch has cached back to the GPU, for another process to use."""
    gc.collect()
    torch.cuda.empty_cache()


def _keep_freed_memory() -> None:
    """glibc returns each large tensor to the kernel and faults it in again, which costs a fifth of training time."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
