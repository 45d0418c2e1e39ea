"""Runs a model on one row of tokens that holds many sequences, with no padding and no token computed twice.

Only attention relates a token to others. So the model's own code does all the rest, and a `Layout` does that.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ratchet.models.attention import causal_attention
from ratchet.models.batches import pad
from ratchet.models.products import LANES

ARCHITECTURES = (
    *("gemma", "gemma3_text", "glm4", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral"),
    *("olmo2", "olmo3", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"),
)
"""Those whose attention is causal, at most windowed, and told its window. The tests try each."""


class Layout(Protocol):
    ids: torch.Tensor
    positions: torch.Tensor

    def attend(self, layer: int, query: Any, key: Any, value: Any, scale: float, window: int | None) -> torch.Tensor:
        """All four tensors have the shape [tokens, heads, channels]."""


def can_pack(model: Any) -> bool:
    config = model.config
    is_causal = getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", False)
    is_stock = type(config).__module__.startswith("transformers.") and not hasattr(config, "auto_map")
    return config.model_type in ARCHITECTURES and config._attn_implementation == "sdpa" and is_causal and is_stock


def logits_at(model: Callable[..., Any], layout: Layout, places: torch.Tensor | None = None) -> torch.Tensor:
    """Of shape [places, vocabulary]; by default at every token."""
    output = model(
        input_ids=_in_lanes(layout.ids)[None],
        position_ids=_in_lanes(layout.positions)[None],
        attention_mask=layout.ids.new_empty(1, 1, 0, 0),  # given one of four axes, transformers builds none
        use_cache=False,
        logits_to_keep=0 if places is None else places,
        layout=layout,
    )
    logits = output.logits.squeeze(0)
    return (logits[: len(layout.ids)] if places is None else logits).contiguous()


def _in_lanes(rows: torch.Tensor) -> torch.Tensor:
    """On a CPU, rows of zeros are added to make up a multiple of `LANES`. Attention never sees them."""
    spare = -len(rows) % LANES if rows.is_cpu else 0
    return torch.cat([rows, rows.new_zeros(spare, *rows.shape[1:])]) if spare else rows


class Packed:
    """Sequences in which a common beginning, such as a system message or a group's prompt, stands once."""

    def __init__(self, sequences: Sequence[Sequence[int]], device: torch.device) -> None:
        width = max(map(len, sequences))
        known: dict[tuple[int, int], int] = {}
        origins: list[int] = []
        self.places: list[list[int]] = []
        """Where each token of each sequence stands in the row."""
        for number, sequence in enumerate(sequences):
            self.places.append(places := [])
            place = -1
            for position, token in enumerate(sequence):
                places.append(place := known.setdefault((place, token), len(known)))
                if place == len(origins):
                    origins.append(number * width + position)
        self.ids = torch.tensor([token for _, token in known], device=device)
        self._origins = torch.tensor(origins, device=device)
        self.positions = self._origins % width
        self._grid, _ = pad(self.places, device)

    def attend(self, layer: int, query: Any, key: Any, value: Any, scale: float, window: int | None) -> torch.Tensor:
        given = value.dtype
        # On a CPU, short sequences take twice as long in bfloat16.
        dtype = torch.promote_types(given, torch.float32) if value.is_cpu else given
        query, key, value = (self.unpack(each.to(dtype)) for each in (query, key, value))
        # Padding comes last, where causal attention cannot see it.
        with torch.autocast("cpu", enabled=False):
            output = causal_attention(query, key, value, scale, window)
        return output.transpose(1, 2).flatten(0, 1).index_select(0, self._origins).to(given)

    def unpack(self, states: torch.Tensor) -> torch.Tensor:
        """From [tokens, heads, channels] to [sequences, heads, positions, channels]."""
        return states.index_select(0, self._grid.flatten()).unflatten(0, self._grid.shape).transpose(1, 2)


def _attention(module: Any, *tensors: Any, layout: Layout | None = None, **options: Any) -> tuple[torch.Tensor, None]:
    if layout is None:
        return sdpa_attention_forward(module, *tensors, **options)
    query, key, value = (each.squeeze(0).transpose(0, 1)[: len(layout.ids)].contiguous() for each in tensors[:3])
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    output = layout.attend(module.layer_idx, query, key, value, scale, options.get("sliding_window"))
    return _in_lanes(output)[None], None


AttentionInterface.register("sdpa", _attention)
