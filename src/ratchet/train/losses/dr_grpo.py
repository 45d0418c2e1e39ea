"""Dr. GRPO (Liu et al., 2025)."""

from typing import TYPE_CHECKING

from ratchet.train.losses.base import Batch
from ratchet.train.losses.grpo import GrpoLoss
from ratchet.train.losses.policy import COMMON

if TYPE_CHECKING:
    from torch import Tensor


class DrGrpoLoss(GrpoLoss):
    """L = Σ l / (B T), over the tokens of B responses, with GRPO's l and T = `generate.max_new_tokens`.

    The denominator is constant, so no response's length changes the weight of a token. The paper also leaves
    advantages unscaled, which is `select.scale_advantages: false`.
    """

    reads = (*COMMON, "train.grpo.clip_low", "train.grpo.clip_high", "generate.max_new_tokens")

    def reduce(self, losses: "Tensor", batch: Batch) -> "Tensor":
        return losses.sum() / (batch.size * batch.max_new_tokens)
