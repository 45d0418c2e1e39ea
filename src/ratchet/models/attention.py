"""Causal attention, with or without a sliding window. No mask grows with the square of a sequence's length."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

QUERIES_IN_A_BAND = 1024


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
    """All have the shape [sequences, heads, positions, channels]. Keys and values may have fewer heads.

    The first `window` queries see all earlier keys, and need no mask. The others go in bands, each of which is given
    only the keys in its reach.
    """
    if not window or window >= query.shape[2]:
        return scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    outputs = [causal_attention(query[:, :, :window], key[:, :, :window], value[:, :, :window], scale, None)]
    # With a mask, CUDA's fast kernels do not take grouped heads.
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    start = 0
    for band in query[:, :, window:].split(QUERIES_IN_A_BAND, 2):
        rows = band.shape[2]
        reach = slice(start, start + window + rows)
        mask = torch.ones(rows, window + rows, dtype=torch.bool, device=query.device).tril(window).triu(1)
        outputs.append(scaled_dot_product_attention(band, key[:, :, reach], value[:, :, reach], mask, scale=scale))
        start += rows
    return torch.cat(outputs, 2)
