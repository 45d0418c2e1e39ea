"""Direct preference optimisation (Rafailov et al., 2023)."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch.nn.functional import logsigmoid

from ratchet.records import Example
from ratchet.train.loss import Case, Loss, Output, Share


class PreferenceLoss(Loss):
    """L = mean over pairs of -(1 - ε) log sigmoid(m) - ε log sigmoid(-m), plus w times the chosen answers' `sft` loss.

    The margin m is r(chosen) - r(rejected), where r = β Σ log(p / p_reference) over an answer's tokens, or with
    `length_normalize` their mean. ε is `label_smoothing`, and w is `nll_weight`.
    """

    @staticmethod
    def arrange(examples: Sequence[Example]) -> list[list[Case]]:
        groups = groupby(examples, key=lambda example: example.group)
        return [[(chosen, rejected) for chosen in group for rejected in chosen.beats] for _, group in groups]

    def share(self, case: Sequence[Output]) -> Share:
        chosen, rejected = case
        settings = self.settings.dpo
        gained, lost = self._reward(chosen), self._reward(rejected)
        margin = gained - lost
        preference = -torch.lerp(logsigmoid(margin), logsigmoid(-margin), settings.label_smoothing)
        share = preference / self.cases - settings.nll_weight * chosen.logprobs.sum() / self.tokens
        return share, {"margin": margin, "accuracy": margin > 0, "chosen_reward": gained, "rejected_reward": lost}

    def _reward(self, answer: Output) -> torch.Tensor:
        log_ratios = answer.logprobs - answer.tensor(answer.example.reference_logprobs)
        settings = self.settings.dpo
        return settings.beta * (log_ratios.mean() if settings.length_normalize else log_ratios.sum())
