"""Group-relative policy optimisation (Shao et al., 2024)."""

from typing import TYPE_CHECKING

from ratchet.train.losses.base import Batch, Response
from ratchet.train.losses.policy import PolicyLoss, clipped_loss

if TYPE_CHECKING:
    from torch import Tensor


class GrpoLoss(PolicyLoss):
    """l = -min(r A, clip(r, 1 - low, 1 + high) A), where A is the response's advantage and r = p / p_old."""

    reads: tuple[str, ...] = ("train.grpo",)

    def token_losses(self, response: Response, batch: Batch) -> "Tensor":
        settings = self.settings.grpo
        return clipped_loss(response.ratio, response.advantage, settings.clip_low, settings.clip_high, batch)
