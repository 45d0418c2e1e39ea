"""The Bradley-Terry loss of a reward model (Ouyang et al., 2022)."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ratchet.train.losses.base import Batch, Loss, Response

if TYPE_CHECKING:
    from torch import Tensor


class RewardLoss(Loss):
    """L = mean over pairs of -log sigmoid(r(chosen) - r(rejected)) + c (r(chosen) + r(rejected))².

    r is the model's score of a whole conversation, and c is `center_weight` (Eisenstein et al., 2023).
    """

    trains_on = "pairs"
    trains_reward_model = True
    reads = ("train.reward",)

    def compute(self, responses: Sequence[Response], batch: Batch) -> "Tensor":
        from torch.nn.functional import logsigmoid  # the flow reads this class's declarations, and has no torch

        chosen, rejected = (response.score for response in responses)
        margin = chosen - rejected
        batch.log("margin", margin)
        batch.log("accuracy", margin > 0)
        batch.log("chosen_reward", chosen)
        batch.log("rejected_reward", rejected)
        return (self.settings.reward.center_weight * (chosen + rejected) ** 2 - logsigmoid(margin)) / batch.size
