"""Clipped importance-sampling policy optimisation (MiniMax, 2025)."""

from typing import TYPE_CHECKING

from ratchet.train.losses.base import Batch, Response
from ratchet.train.losses.policy import PolicyLoss

if TYPE_CHECKING:
    from torch import Tensor


class CispoLoss(PolicyLoss):
    """l = -min(r, max_ratio) A log p, with r = p / p_old and no gradient through it. So no token loses its gradient."""

    reads = (*PolicyLoss.reads, "train.cispo")

    def token_losses(self, response: Response, batch: Batch) -> "Tensor":
        ratio, max_ratio = response.ratio.detach(), self.settings.cispo.max_ratio
        batch.log("clipped", ratio > max_ratio)
        return -ratio.clamp(max=max_ratio) * response.advantage * response.logprobs
