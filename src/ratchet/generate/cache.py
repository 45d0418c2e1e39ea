"""A key-value cache that is written in place. transformers' own copies every layer at every step."""

from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer

_GROWTH = 64


class _InPlaceLayer(DynamicLayer):
    """`keys` and `values` are views of larger buffers of shape [rows, heads, positions, channels]."""

    def __init__(self) -> None:
        super().__init__()
        self._buffers: list[torch.Tensor] = []

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any) -> Any:
        start = self.get_seq_length()
        stop = start + key_states.shape[2]
        if not self._buffers or stop > self._buffers[0].shape[2]:
            old = self._buffers
            self._buffers = [
                new.new_empty(*new.shape[:2], stop + max(_GROWTH, stop // 4), new.shape[3])
                for new in (key_states, value_states)
            ]
            for buffer, previous in zip(self._buffers, old, strict=False):
                buffer[:, :, :start] = previous[:, :, :start]
        for buffer, new in zip(self._buffers, (key_states, value_states), strict=True):
            buffer[:, :, start:stop] = new
        self.device, self.is_initialized = key_states.device, True
        self._show(stop)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        if not self._buffers:
            return
        if len(beam_idx) > len(self._buffers[0]):
            self._buffers = [buffer[beam_idx] for buffer in self._buffers]
        else:
            moved = (beam_idx != torch.arange(len(beam_idx), device=beam_idx.device)).nonzero()[:, 0]
            for buffer in self._buffers:
                buffer[moved] = buffer[beam_idx[moved]]
            self._buffers = [buffer[: len(beam_idx)] for buffer in self._buffers]
        self._show(self.get_seq_length())

    def _show(self, length: int) -> None:
        self.keys, self.values = (buffer[:, :, :length] for buffer in self._buffers)


def new_cache(config: Any) -> DynamicCache:
    """The model's usual cache, with its full-attention layers replaced. Other kinds of layer stay as they are."""
    cache = DynamicCache(config=config)
    cache.layers = [_InPlaceLayer() if type(layer) is DynamicLayer else layer for layer in cache.layers]
    return cache


def fill_gaps(alive: list[bool]) -> list[int]:
    """The rows that are alive, in the order that moves fewest: the last ones take the places of the finished."""
    size = sum(alive)
    spare = (row for row in range(size, len(alive)) if alive[row])
    return [row if alive[row] else next(spare) for row in range(size)]
