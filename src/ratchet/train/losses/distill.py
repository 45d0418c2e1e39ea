"""On-policy distillation (Agarwal et al., 2024), from the teacher's log-probs of the sampled tokens alone."""

from functools import cached_property
from typing import TYPE_CHECKING

from ratchet.train.losses.base import Batch, Response
from ratchet.train.losses.policy import PolicyLoss, clipped_loss

if TYPE_CHECKING:
    from torch import Tensor


class DistillLoss(PolicyLoss):
    """GRPO's l, in which each token has its own advantage: A - λ (log p_old - log p_teacher).

    A is the response's advantage, or 0 without a selector that gives one, and λ is `train.distill.weight`. The bracket
    is a one-sample estimate of KL(p ‖ p_teacher) at the token's place, and l then has that divergence's gradient.
    """

    reads: tuple[str, ...] = ("train.grpo", "train.distill")

    @cached_property
    def needs_teacher(self) -> bool:
        return True

    def token_losses(self, response: Response, batch: Batch) -> "Tensor":
        batch.log("teacher_kl", kl := response.old_logprobs - response.teacher_logprobs)
        advantages, clips = response.advantage - self.settings.distill.weight * kl, self.settings.grpo
        return clipped_loss(response.ratio, advantages, clips.clip_low, clips.clip_high, batch)
