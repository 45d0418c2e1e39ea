"""What the policy-gradient losses share."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from ratchet.errors import InputError
from ratchet.train.losses.base import Batch, Loss, Response

if TYPE_CHECKING:
    from torch import Tensor

COMMON = ("train.grpo.kl_weight", "train.grpo.entropy_weight", "train.grpo.importance_cap")


class PolicyLoss(Loss):
    """The base class of a policy-gradient loss: L = average over tokens of [w l + β KL], minus c times their entropy.

    l is `token_losses`. w = min(p_old / p_sampler, cap) corrects for a sampler with other kernels or older weights.
    KL = r (q - log q - 1), with q = p_reference / p and r = p / p_old, which makes its gradient that of the true
    divergence; under `generate.ahead` it is weighted by w too. β, c and the cap are `kl_weight`, `entropy_weight` and
    `importance_cap` of `train.grpo`.
    """

    trains_on = "advantages"
    reads: tuple[str, ...] = (*COMMON, "train.grpo.average")

    @cached_property
    def needs_reference(self) -> bool:
        return self.settings.grpo.kl_weight > 0

    @cached_property
    def needs_sampler_logprobs(self) -> bool:
        return self.settings.grpo.importance_cap is not None

    @abstractmethod
    def token_losses(self, response: Response, batch: Batch) -> "Tensor":
        """Return the loss of each of the response's tokens."""

    def reduce(self, losses: "Tensor", batch: Batch) -> "Tensor":
        """Return the contribution of one response's token losses to the batch loss."""
        return losses.sum() / batch.tokens if self.settings.grpo.average == "token" else losses.mean() / batch.size

    def compute(self, responses: Sequence[Response], batch: Batch) -> "Tensor":
        [response] = responses
        settings, losses = self.settings.grpo, self.token_losses(response, batch)
        if getattr(losses, "shape", None) != response.logprobs.shape:
            raise InputError("token_losses must return a tensor with one loss for each token, as logprobs has")
        weight: Tensor | float = 1.0
        if response.sampler_logprobs is not None:
            gap = response.old_logprobs - response.sampler_logprobs
            batch.log("sampler_gap", gap.abs())
            if settings.importance_cap is not None:
                losses = losses * (weight := gap.exp().clamp(max=settings.importance_cap))
        if settings.kl_weight:
            log_q = response.reference_logprobs - response.logprobs
            batch.log("kl", kl := response.ratio * (log_q.exp() - log_q - 1))
            losses = losses + settings.kl_weight * (weight * kl if batch.lags else kl)
        loss = self.reduce(losses, batch)
        if settings.entropy_weight:
            loss = loss - settings.entropy_weight * response.entropy.sum() / batch.tokens
        return loss


def clipped_loss(ratio: "Tensor", advantage: "float | Tensor", low: float, high: float, batch: Batch) -> "Tensor":
    """PPO's -min(r A, clip(r, 1 - low, 1 + high) A)."""
    unclipped, clipped = ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage
    batch.log("clipped", clipped < unclipped)
    return -unclipped.minimum(clipped)
