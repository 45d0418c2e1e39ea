"""Supervised fine-tuning."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ratchet.train.losses.base import Batch, Loss, Response

if TYPE_CHECKING:
    from torch import Tensor


class SftLoss(Loss):
    """L = -(1 / N) Σ log p(token | all before it), over the N response tokens of a batch."""

    def compute(self, responses: Sequence[Response], batch: Batch) -> "Tensor":
        [response] = responses
        return -response.logprobs.sum() / batch.tokens
