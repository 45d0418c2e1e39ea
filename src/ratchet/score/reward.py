"""The protocol of a reward."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ratchet.records import Sample


@dataclass(frozen=True)
class Score:
    value: float | None
    unscored: str | None = None
    """Why there is no value, as `reason` or `reason: detail`."""
    final_answer: str | None = None
    """What the response gives as its answer, for a majority vote."""
    reasoning: Sequence[str] = ()
    """What a judge wrote, for each vote."""
    truncated: bool = False


class Reward:
    """Built from its settings. The constructor refuses what could not work, and loads no weights."""

    def prepare(self, weights: bool) -> None:
        """Get ready to score; without `weights`, only as far as checking needs."""

    def park(self) -> None:
        """Leave the GPU to another role, until the next `prepare`."""

    def score(self, samples: Sequence[Sample]) -> Iterator[Score]:
        """A score for each sample, in order. Yield each as soon as it is known: the timeout runs between them."""
        return map(self.score_one, samples)

    def score_one(self, sample: Sample) -> Score:
        raise NotImplementedError
