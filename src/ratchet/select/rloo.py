"""The leave-one-out baseline of RLOO (Ahmadian et al., 2024)."""

from collections.abc import Sequence
from math import fsum

from ratchet.select.groups import Groups


class Rloo(Groups):
    """A = reward - the mean reward of the n - 1 other responses to the prompt."""

    reads = ()

    def advantages(self, rewards: Sequence[float]) -> list[float]:
        total = fsum(rewards)
        return [reward - (total - reward) / (len(rewards) - 1) for reward in rewards]
