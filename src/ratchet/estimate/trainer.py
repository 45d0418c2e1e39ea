"""The tensors that one rank of the trainer holds at most. benchmarks/estimates.py compares this with the backends."""

from dataclasses import dataclass
from functools import cached_property

from ratchet.models.machine import Shape
from ratchet.recipe.train import Train
from ratchet.train.sizes import MOST_LOGITS, SOFTMAX_ELEMENTS

_ZERO_BUCKET, _ZERO_GROUP = 5 * 10**8, 10**9
"""DeepSpeed's defaults, in parameters: what it reduces at once, and what stage 3 updates or keeps gathered at once."""


@dataclass(frozen=True)
class TrainerMemory:
    settings: Train
    shape: Shape
    value_bytes: int
    ranks: int
    tokens: int
    """In a micro-batch."""
    on_gpu: bool = True
    has_reference: bool = False

    @cached_property
    def trained(self) -> int:
        """Parameters."""
        if lora := self.settings.lora:
            return lora.rank * sum(map(sum, self._adapted))
        return self.shape.parameters - self.shape.in_vision * self.settings.freeze_vision

    @property
    def idle(self) -> float:
        """What it holds between steps: float32 weights, two moments, and the weights that it computes with."""
        return self._sharded(gradients=False) + self._replicated

    @property
    def offloaded(self) -> float:
        """What stays in host memory."""
        return self._sharded(gradients=True) if self.settings.offload and self.settings.backend != "single" else 0

    @property
    def reference(self) -> float:
        """This rank's part. With an adapter, the reference is the model itself."""
        return self.has_reference * (not self.settings.lora) * self.value_bytes * self.shape.parameters / self.ranks

    @property
    def peak(self) -> float:
        """On the device. A reference model is there only while gradients and activations are not, and is smaller."""
        held = self._sharded(gradients=True) + self._replicated - self.offloaded
        in_pass, at_its_end = self._working_copies()
        return held + max(self._activations + in_pass, at_its_end)

    @property
    def _frozen(self) -> int:
        return self.shape.parameters - (0 if self.settings.lora else self.trained)

    @property
    def _stage(self) -> int:
        return self.settings.zero_stage if self.settings.backend == "deepspeed" else 0

    @property
    def _replicated(self) -> float:
        return self.value_bytes * (self.trained + self._frozen) if self._stage in (1, 2) else 0

    def _sharded(self, gradients: bool) -> float:
        has_shard = gradients and (self._stage != 1 or self.settings.offload)
        each = 12 + 4 * has_shard + self.value_bytes * (self._stage == 3)
        frozen = 0 if self._stage in (1, 2) else self.value_bytes * self._frozen
        return (each * self.trained + frozen) / self.ranks

    def _working_copies(self) -> tuple[float, float]:
        """Whole weights and gradients, and buffers: beside all activations, and once those are gone."""
        shape, size, trained = self.shape, self.value_bytes, self.trained
        layer, outer = shape.in_a_layer, shape.parameters - shape.layers * shape.in_a_layer
        is_full, table = not self.settings.lora, shape.vocabulary * shape.hidden
        if self.settings.backend == "single":
            casts = 2 * trained if size == 2 else 0  # autocast's
            return casts + size * table * is_full, casts + 4 * table * is_full
        if self.settings.backend == "fsdp":
            gathered, reduced = size * (outer + 2 * layer), (size + 4 * is_full) * (outer + layer)
            return gathered + size * (table + layer) * is_full, reduced + 4 * outer * is_full / self.ranks
        bucket, share = _ZERO_BUCKET if self.on_gpu else min(_ZERO_BUCKET, trained), trained / self.ranks
        updating = 0 if self.settings.offload else 4 * share
        if self._stage == 1:
            return size * trained, size * trained + max(size * bucket + 4 * min(bucket, trained), updating)
        if self._stage == 2:
            return size * (bucket + table * is_full), max(size * bucket + 4 * min(bucket, trained), updating)
        gathered = size * (bucket + min(_ZERO_GROUP, shape.parameters))
        return gathered + size * table * is_full, gathered + 4 * min(bucket, trained)

    @property
    def _activations(self) -> float:
        shape, size = self.shape, self.value_bytes
        layer, backward = self._kept_by_a_layer, 2 * size * shape.feed_forward
        inputs = self._residual_bytes * shape.hidden
        kept = shape.layers * inputs + layer if self.settings.gradient_checkpointing else shape.layers * layer
        return self.tokens * (kept + (4 + 2 * size) * shape.hidden) + max(self.tokens * backward, self._logits)

    @property
    def _residual_bytes(self) -> int:
        """Under autocast, float32 embeddings make the whole residual stream float32."""
        return 4 if self.settings.backend == "single" and not self.settings.lora else self.value_bytes

    @property
    def _kept_by_a_layer(self) -> float:
        """For each token, as in a Llama: its two norms, attention, and the gated feed-forward network."""
        shape, size, is_full = self.shape, self.value_bytes, not self.settings.lora
        heads = shape.queries + shape.keys
        normed = 2 * shape.hidden + heads * shape.normalizes_heads
        kept = normed * (4 + self._residual_bytes * is_full) + size * (2 * heads + 3 * shape.feed_forward)
        if self.settings.backend == "single" and size == 2:  # each linear layer keeps a cast of its input
            return kept + size * sum(inputs for inputs, _ in self._adapted) / shape.layers
        inputs = 2 * shape.hidden + shape.queries + shape.feed_forward
        return kept + size * min(inputs, sum(inputs for inputs, _ in self._adapted) / shape.layers)

    @property
    def _logits(self) -> float:
        return logit_bytes(self.shape, self.tokens, self.value_bytes, self.on_gpu) + self.value_bytes * min(
            self.tokens * self.shape.vocabulary, MOST_LOGITS
        )

    @cached_property
    def _adapted(self) -> list[tuple[int, int]]:
        """The linear layers that are trained."""
        targets = self.settings.lora.target_modules if self.settings.lora else None
        endings = tuple(f".{target}" for target in targets or ())
        return [sizes for name, sizes in self.shape.linears.items() if not endings or f".{name}".endswith(endings)]


def logit_bytes(shape: Shape, tokens: int, value_bytes: int, on_gpu: bool) -> float:
    """The logits that are held at once, and the float32 chunks of their softmax."""
    logits = tokens * shape.vocabulary
    return value_bytes * min(logits, MOST_LOGITS) + 12 * min(logits, SOFTMAX_ELEMENTS["cuda" if on_gpu else "cpu"])
