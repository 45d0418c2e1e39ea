"""Direct preference optimisation (Rafailov et al., 2023)."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ratchet.train.losses.base import Batch, Loss, Response

if TYPE_CHECKING:
    from torch import Tensor


class DpoLoss(Loss):
    """L = mean over pairs of -(1 - ε) log sigmoid(m) - ε log sigmoid(-m), plus w times the chosen ones' `sft` loss.

    The margin m is r(chosen) - r(rejected), where r = β Σ log(p / p_reference) over a response's tokens, or with
    `length_normalize` their mean. ε is `label_smoothing`, and w is `nll_weight`.
    """

    trains_on = "pairs"
    needs_reference = True
    reads = ("train.dpo",)

    def compute(self, responses: Sequence[Response], batch: Batch) -> "Tensor":
        from torch.nn.functional import logsigmoid  # the flow reads this class's declarations, and has no torch

        chosen, rejected = responses
        settings = self.settings.dpo
        chosen_reward, rejected_reward = self._reward(chosen), self._reward(rejected)
        margin = chosen_reward - rejected_reward
        batch.log("margin", margin)
        batch.log("accuracy", margin > 0)
        batch.log("chosen_reward", chosen_reward)
        batch.log("rejected_reward", rejected_reward)
        preference = -logsigmoid(margin).lerp(logsigmoid(-margin), settings.label_smoothing)
        return preference / batch.size - settings.nll_weight * chosen.logprobs.sum() / batch.tokens

    def _reward(self, response: Response) -> "Tensor":
        log_ratios, settings = response.logprobs - response.reference_logprobs, self.settings.dpo
        return settings.beta * (log_ratios.mean() if settings.length_normalize else log_ratios.sum())
