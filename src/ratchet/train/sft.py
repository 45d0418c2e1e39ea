"""Supervised fine-tuning."""

from collections.abc import Sequence

import torch

from ratchet.records import Example


class SupervisedLoss:
    """L = -(1 / N) Σ log p(token | all before it), over the N answer tokens of a step."""

    def count(self, examples: Sequence[Example]) -> int:
        return sum(len(example.token_ids) for example in examples)

    def total(self, examples: Sequence[Example], logprobs: Sequence[torch.Tensor]) -> torch.Tensor:
        return -torch.cat(list(logprobs)).sum()
