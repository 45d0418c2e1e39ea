"""The protocol of a reward."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ratchet.records import Sample

NOT_APPLICABLE = "not_applicable"
"""The one reason for no value that is no failure: the answer's other rewards make its sum."""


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
    parts: Mapping[str, float] = field(default_factory=dict)
    """Sub-scores, which are recorded and not summed."""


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
