"""Asks each reward for its scores, and sums them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ratchet import progress
from ratchet.errors import RatchetError
from ratchet.recipe.rewards import AnyReward
from ratchet.records import Sample
from ratchet.score.card import NO_REWARD_APPLIES, Scorecard
from ratchet.score.reward import Score


class Scorer(Protocol):
    @property
    def settings(self) -> AnyReward: ...

    def score(self, samples: Sequence[Sample]) -> Iterator[Score]: ...


def score(samples: Sequence[Sample], scorers: Sequence[Scorer]) -> list[Sample]:
    """The samples with their rewards. One that any reward fails on is unscored, never 0."""
    cards = [Scorecard(sample) for sample in samples]
    for scorer in scorers:
        asked = [card for card in cards if card.admit(scorer.settings)]
        shows_progress = scorer is scorers[-1]  # in a cascade, the slow one
        progress.advance((len(cards) - len(asked)) * shows_progress)
        alike = _alike(asked) if scorer.settings.is_repeatable else [[card] for card in asked]
        for equals, result in zip(alike, scorer.score([equals[0].sample for equals in alike]), strict=True):
            for card in equals:
                card.enter(scorer.settings, result)
            progress.advance(len(equals) * shows_progress)
    return [card.total() for card in cards]


def _alike(cards: Sequence[Scorecard]) -> list[list[Scorecard]]:
    """Those with the same answer to the same prompt together."""
    found: dict[tuple[object, ...], list[Scorecard]] = {}
    for card in cards:
        each = card.sample
        shown = repr((each.prompt, each.tools, each.transcript))
        key = shown, each.rendered, each.answer, each.response, each.finish_reason
        found.setdefault(key, []).append(card)
    return list(found.values())


@dataclass
class Failures:
    """A count of the samples that could not be scored."""

    rows: int = 0
    reasons: Counter[str] = field(default_factory=Counter)
    detail: str = ""

    def add(self, samples: Sequence[Sample]) -> "Failures":
        self.rows += len(samples)
        for sample in samples:
            reason, _, detail = (sample.unscored or sample.fault or "").partition(": ")
            if reason and reason != NO_REWARD_APPLIES:
                self.reasons[reason] += 1
                self.detail = self.detail or detail
        return self

    def exceed(self, share: float) -> bool:
        return self.reasons.total() > share * self.rows

    def require_at_most(self, share: float) -> None:
        if self.exceed(share):
            raise RatchetError(
                f"{self} That is more than score.max_unscored ({share:g}). Raise that, or fix the cause."
            )

    def __str__(self) -> str:
        first = f" The first: {self.detail.rstrip('.')}." if self.detail else ""
        return (
            f"{self.reasons.total():,} of {self.rows:,} responses are unscored ({progress.tally(self.reasons)}).{first}"
        )
