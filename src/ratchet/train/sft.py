"""Supervised fine-tuning."""

from collections.abc import Sequence

from ratchet.train.loss import Loss, Output, Share


class SupervisedLoss(Loss):
    """L = -(1 / N) Σ log p(token | all before it), over the N answer tokens of a step."""

    def share(self, case: Sequence[Output]) -> Share:
        [answer] = case
        return -answer.logprobs.sum() / self.tokens, {}
