"""The protocol of a loss."""

from collections.abc import Sequence
from typing import Protocol

import torch

from ratchet.records import Example


class Loss(Protocol):
    """A step's loss is the sum of `total` over its micro-batches, divided by the `count` of the whole step.

    Because the denominator is global, how a step is split never changes its gradient.
    """

    def count(self, examples: Sequence[Example]) -> int: ...

    def total(self, examples: Sequence[Example], logprobs: Sequence[torch.Tensor]) -> torch.Tensor:
        """`logprobs` holds, for each example, those of its answer's tokens."""
