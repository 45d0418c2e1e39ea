"""Runs each reward in a worker of its own, and sums their scores."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ratchet import progress
from ratchet.errors import RatchetError
from ratchet.functions import freeze
from ratchet.models.locate import ModelFolder
from ratchet.recipe import Recipe
from ratchet.recipe.rewards import AnyReward, NeuralReward, PythonReward
from ratchet.records import LARGEST_REWARD, Sample
from ratchet.score.card import NO_REWARD_APPLIES, Scorecard
from ratchet.score.reward import KINDS, Reward, Score
from ratchet.workers.local import Worker, WorkerDied, WorkerTimedOut

log = logging.getLogger(__name__)


class Scorer:
    """A reward in a worker, where it can be killed if it hangs. That costs one row, not the stage."""

    def __init__(self, settings: AnyReward, recipe: Recipe, models: Mapping[str, ModelFolder], **where: Any) -> None:
        """`where` holds `Worker`'s options for where it runs."""
        if isinstance(settings, PythonReward):  # a worker that is started again must run the same code
            settings = settings.model_copy(update={"function": freeze(settings.function)})
        self._where = where
        self.settings = settings
        self._timeout = getattr(settings, "timeout", None)
        self._stuck_after = 60 * recipe.stuck_after_minutes
        self._has_said_where = False
        self._arguments: list[Any] = [settings]
        if isinstance(settings, NeuralReward):
            self._arguments += [models[settings.model] if settings.local_model else None, recipe]
        self._worker = self._start()

    def prepare(self, weights: bool = True) -> Reward:
        if not self._worker.alive:
            self._worker = self._start()
        reward: Reward = self._worker.remote
        reward.prepare(weights)
        return reward

    def score(self, samples: Sequence[Sample]) -> Iterator[Score]:
        done, died_at = 0, None
        while done < len(samples):
            reward = self.prepare()
            try:
                for score in reward.score(samples[done:]):
                    done += 1
                    yield (
                        score if score.value is None or abs(score.value) < LARGEST_REWARD else Score(None, "not_finite")
                    )
            except (WorkerTimedOut, WorkerDied) as error:
                if self._timeout is None:  # it scores in batches, so no one row is to blame
                    raise
                if isinstance(error, WorkerTimedOut) and not self._has_said_where:
                    log.warning("%s %s", error, error.where)
                    self._has_said_where = True
                if isinstance(error, WorkerDied) and died_at != done:
                    died_at = done  # it may have been killed from outside, so only a second death blames the row
                elif done < len(samples):
                    done += 1
                    yield Score(None, f"{'timeout' if isinstance(error, WorkerTimedOut) else 'crash'}: {error}")

    def park(self) -> None:
        if self._worker.alive:
            self._worker.remote.park()

    def stop(self) -> None:
        self._worker.stop()

    def _start(self) -> Worker:
        return Worker(
            f"reward '{self.settings.name}'",
            KINDS[self.settings.kind],
            *self._arguments,
            item_timeout=self._timeout,
            stuck_after=self._stuck_after,
            **self._where,
        )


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
        key = repr((each.prompt, each.tools)), each.rendered, each.answer, each.response, each.finish_reason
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
            reason, _, detail = (sample.unscored or "").partition(": ")
            if reason and reason != NO_REWARD_APPLIES:
                self.reasons[reason] += 1
                self.detail = self.detail or detail
        return self

    def exceed(self, share: float) -> bool:
        return self.reasons.total() > share * self.rows

    def require_at_most(self, share: float) -> None:
        if self.exceed(share):
            raise RatchetError(
                f"{self} That is more than score.max_unscored ({share:g}). Raise that, or mend the cause."
            )

    def __str__(self) -> str:
        first = f" The first: {self.detail.rstrip('.')}." if self.detail else ""
        return (
            f"{self.reasons.total():,} of {self.rows:,} answers are unscored ({progress.tally(self.reasons)}).{first}"
        )
