"""Decoding for any model, images included: a padded batch with the model's own attention and kind of cache."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin, DynamicCache, DynamicLayer

from ratchet.engines.protocol import Request
from ratchet.errors import InputError
from ratchet.models import vision
from ratchet.models.batches import pad
from ratchet.models.chat import ChatFormat

_GROWTH = 64


class PaddedBatch:
    """As `PackedBatch`, but rows cannot be added while others are under way."""

    takes_latecomers = False

    def __init__(self, model: Any, chat: ChatFormat, device: torch.device) -> None:
        self._model = model
        self._chat = chat
        self._device = device
        self._memory = vision.Memory()

    def add(self, prompts: Sequence[Request]) -> torch.Tensor:
        ids, self._mask = pad([prompt.token_ids for prompt in prompts], self._device, side="left")
        self._cache = DynamicCache(config=self._model.config)
        self._cache.layers = [_InPlaceLayer() if type(each) is DynamicLayer else each for each in self._cache.layers]
        inputs = {"position_ids": (self._mask.cumsum(-1) - 1).clamp(min=0)} | self._images(prompts, ids)
        logits = self._logits(ids, attention_mask=self._mask, **inputs)
        self._require_use_of_cache()
        # Where an image's positions have several axes, text goes on from the highest.
        self._last = inputs["position_ids"].reshape(-1, *ids.shape).amax((0, 2))
        return logits

    def keep(self, rows: Sequence[int]) -> None:
        index = torch.tensor(rows, dtype=torch.long, device=self._device)
        self._cache.reorder_cache(index)  # type: ignore[arg-type]
        self._mask, self._last = self._mask[index], self._last[index]

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        self._mask, self._last = torch.nn.functional.pad(self._mask, (0, 1), value=1), self._last + 1
        mask = self._mask if self._attention_layers else None  # Mamba would multiply the one token by all of it
        return self._logits(tokens[:, None], attention_mask=mask, position_ids=self._last[:, None])

    @property
    def _attention_layers(self) -> list[CacheLayerMixin]:
        return [layer for layer in self._cache.layers if isinstance(layer, CacheLayerMixin)]

    def _require_use_of_cache(self) -> None:
        """A model that ignores it would go on from each token as if it were the first."""
        layers, kind = self._attention_layers, self._model.config.model_type
        if kind == "recurrent_gemma" or (layers and not any(layer.get_seq_length() for layer in layers)):
            raise InputError(
                f"A {kind} model remembers its text in a way of its own, which the transformers engine cannot batch. "
                "Use the vllm engine, or another model."
            )

    def _images(self, prompts: Sequence[Request], ids: torch.Tensor) -> dict[str, Any]:
        rows = [self._chat.process(each.with_images) if each.with_images else None for each in prompts]
        if not any(rows):
            return {}
        core, sight = vision.core_of(self._model), vision.Sight(rows, (self._mask == 0).sum(-1).tolist())
        memory = getattr(core, "image_memory", None) or self._memory  # a frozen encoder's outlasts the shard
        features = [memory.recall(each) or memory.encode(core, each, ids.device) for each in sight.prompts]
        return sight.inputs(core, ids, self._mask, features)

    def _logits(self, ids: torch.Tensor, **inputs: Any) -> torch.Tensor:
        inputs |= {"cache": self._cache, "use_cache": True, "logits_to_keep": 1}
        return self._model(input_ids=ids, **inputs).logits[:, -1]


class _InPlaceLayer(DynamicLayer):
    """transformers' own layer copies all that it holds at every step.

    Here `keys` and `values` are views of larger buffers of shape [rows, heads, positions, channels].
    """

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
