"""A reward model in this process, on one device or spread over several."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import torch

from ratchet import progress
from ratchet.models.batches import by_token_budget, pad
from ratchet.models.device import out_of_memory_advice, release_memory
from ratchet.models.reward_checkpoint import Checkpoint, Encoding
from ratchet.models.spread import Spread


class LocalNetwork:
    context = None

    def __init__(
        self, checkpoint: Checkpoint, devices: Sequence[torch.device], dtype: torch.dtype, batch_tokens: int
    ) -> None:
        self._checkpoint = checkpoint
        self._devices = devices
        self._dtype = dtype
        self._batch_tokens = batch_tokens
        self._model: Any = None

    def load(self) -> None:
        if self._model is None:
            self._model = self._checkpoint.load(self._dtype)
            self._spread = Spread(self._model, self._devices)
        with out_of_memory_advice("Choose a smaller reward model, or give it more GPUs in gpus.scorer"):
            self._spread.place()

    def park(self) -> None:
        if self._model is not None:
            self._spread.park()
            release_memory()

    def logits(self, encodings: Sequence[Encoding]) -> list[list[float]]:
        found: dict[int, list[float]] = {}
        for batch in by_token_budget([len(encoding["input_ids"]) for encoding in encodings], self._batch_tokens):
            found.update(zip(batch, self._forward([encodings[index] for index in batch]), strict=True))
        return [found[index] for index in range(len(encodings))]

    def _forward(self, encodings: list[Encoding]) -> list[list[float]]:
        progress.pulse()
        rows, device = [encoding["input_ids"] for encoding in encodings], self._devices[0]
        pad_id = self._checkpoint.pad_id
        if pad_id is None:
            # A decoder is read at its last token that is not padding, so pad with one that ends no row.
            pad_id = next(id for id in count() if all(row[-1] != id for row in rows))
            self._model.config.get_text_config().pad_token_id = pad_id
        ids, mask = pad(rows, device, value=pad_id)
        inputs = {"input_ids": ids, "attention_mask": mask}
        if "token_type_ids" in encodings[0]:
            inputs["token_type_ids"] = pad([encoding["token_type_ids"] for encoding in encodings], device)[0]
        with out_of_memory_advice("Lower the reward's batch_tokens"), torch.no_grad():
            return self._model(**inputs).logits.float().tolist()
