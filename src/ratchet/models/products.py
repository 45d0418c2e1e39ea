"""Matrix products in float32, each in the way that is quickest on this CPU.

The way depends only on the CPU and the shapes, never on a timing, so a resumed run gets the same bits.
"""

import os

import torch

LANES = 8
"""The tokens in a vector register. Weights times tokens is quick only for a multiple of this."""

USES_ONEDNN = (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.backends.mkldnn.is_available()
    and not torch.cpu._is_amx_tile_supported()
)
"""torch's own products come from MKL, which on an AMD CPU with AVX-512 takes twice as long as oneDNN. On an Intel CPU
with AMX, MKL is the quicker."""

_FEW_TOKENS = 128
_GRADIENT_ROWS = 2048


def limit_kept_kernels() -> None:
    """oneDNN and torch each keep 1,024 shapes' kernels, or 0.7 GB. They read these before the first product."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")


def times(tokens: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`tokens @ weight.T`.

    A product's rows are shared out among threads. In that order, each thread gets a few tokens and must read and
    repack all weights. Given weights times tokens, each reads only its own part of them.
    """
    if not USES_ONEDNN:
        return tokens @ weight.T if len(tokens) % LANES else (weight @ tokens.T).T
    if len(tokens) <= _FEW_TOKENS and weight.is_contiguous():
        return _onednn(weight, tokens).T
    return _onednn(tokens, weight)


def add_gradient(gradient: torch.Tensor, by_output: torch.Tensor, tokens: torch.Tensor) -> None:
    """`gradient += by_output.T @ tokens`."""
    if not USES_ONEDNN:
        gradient.addmm_(by_output.T, tokens)
        return
    # oneDNN cannot add in place, and whole products of the output layer's size fragment the heap by gigabytes.
    for rows, by_rows in zip(gradient.split(_GRADIENT_ROWS), by_output.T.split(_GRADIENT_ROWS), strict=True):
        rows += _onednn(by_rows[None].contiguous()[0], tokens.T)  # torch transposes two axes on one thread only


def _onednn(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`left @ right.T`, by the operator that torch's compiler uses. It copies a `left` that is not contiguous."""
    if not right.T.is_contiguous():
        right = right.contiguous()  # for a slice of a wider matrix it has only a kernel a thousand times as slow
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
