"""Group sequence policy optimisation (Zheng et al., 2025)."""

from typing import TYPE_CHECKING

from ratchet.train.losses.base import Batch, Response
from ratchet.train.losses.policy import COMMON, PolicyLoss, clipped_loss

if TYPE_CHECKING:
    from torch import Tensor


class GspoLoss(PolicyLoss):
    """L = mean over responses y of -min(s A, clip(s, 1 - low, 1 + high) A), where s = (p(y) / p_old(y))^(1 / |y|)."""

    reads = (*COMMON, "train.gspo")

    def token_losses(self, response: Response, batch: Batch) -> "Tensor":
        ratio, settings = (response.logprobs - response.old_logprobs).mean().exp(), self.settings.gspo
        loss = clipped_loss(ratio, response.advantage, settings.clip_low, settings.clip_high, batch)
        return loss.expand_as(response.logprobs)

    def reduce(self, losses: "Tensor", batch: Batch) -> "Tensor":
        return losses.mean() / batch.size
