"""A candidate against another model, prompt by prompt."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ratchet.evaluate import betting
from ratchet.evaluate.intervals import deviation, normal_interval
from ratchet.measures import Metrics, merit_of
from ratchet.recipe.rewards import AnyReward, reward_range
from ratchet.records import Sample

Draws = NDArray[np.intp]

# Equal means can differ by this much when they are summed in another order.
ROUNDING = 1e-12
_DEVIATIONS_KEPT = 3


class Scores(NamedTuple):
    """One model's rewards on the held-out prompts. A loss counts as its negative."""

    rewards: NDArray[np.float64]
    """By draw and k. NaN where there is none."""
    answered: NDArray[np.bool_]
    """By draw. False for a prompt that was skipped, or has not been reached."""

    @classmethod
    def of(cls, samples: Iterable[Sample], prompts: int, n: int) -> "Scores":
        scores = cls(np.full((prompts, n), np.nan), np.zeros(prompts, bool))
        for sample in samples:
            scores.rewards[sample.draw, sample.k] = np.nan if (found := merit_of(sample)) is None else found
            scores.answered[sample.draw] = True
        return scores


class Scale(NamedTuple):
    """The largest difference on one prompt that the test counts in full."""

    size: float
    clips: bool

    @classmethod
    def of(cls, rewards: Sequence[AnyReward], start: Metrics) -> "Scale":
        """Where the rewards have no bounds, it comes from the starting model, and so is fixed before any candidate."""
        if start.accuracy is not None:
            return cls(1.0, clips=False)
        if start.loss is None and (bounds := reward_range(rewards)):
            return cls(bounds[1] - bounds[0] or 1.0, clips=False)
        spread = deviation(start.interval, start.prompts) if start.interval else 0.0
        return cls(float(f"{_DEVIATIONS_KEPT * spread:.2g}") if spread > ROUNDING else 1.0, clips=True)


@dataclass(frozen=True)
class Comparison:
    gains: betting.Gains
    """For each prompt, the candidate's mean reward minus the other's."""
    gain: float
    interval: tuple[float, float]
    more_unscored: bool
    """Whether a paired interval shows that the candidate leaves more responses unscored."""
    scale: Scale

    @property
    def scaled(self) -> betting.Gains:
        return np.clip(self.gains / self.scale.size, -1, 1)

    @property
    def is_ahead(self) -> bool:
        return self.gain > ROUNDING and not self.more_unscored

    @property
    def _may_hide_losses(self) -> bool:
        """Clipping could hide a few large losses behind many small gains."""
        return bool(np.abs(self.gains).max() > self.scale.size and self.interval[0] <= 0)

    def is_proven(self, risk: float) -> bool:
        return self.is_ahead and not self._may_hide_losses and betting.is_shown(self.scaled, len(self.gains), risk)

    def is_shown_worse(self, risk: float, prompts: int | None = None) -> bool:
        """It may be asked again as more of the `prompts` come in."""
        prompts = prompts or len(self.gains)
        is_last_look = len(self.gains) == prompts  # the interval of `more_unscored` is good for only one
        return (is_last_look and self.more_unscored) or betting.is_shown(-self.scaled, prompts, risk)

    def more_prompts(self, risk: float) -> int | None:
        """About how many more would prove a lead that is not proven."""
        if not self.is_ahead or self.is_proven(risk):
            return None
        # The unclipped interval must rise above zero too, and it narrows with the root of the prompts.
        growth = (1 - self.interval[0] / self.gain) ** 2 if self._may_hide_losses else 1.0
        return betting.more_prompts_needed(self.scaled, risk, at_least=growth * len(self.gains))


def compare(candidate: Scores, other: Scores, scale: Scale, draws: Draws | None = None) -> Comparison | None:
    """On these draws, or on all. None if the other model has answered none of them.

    Doubt goes against the candidate: a response of its that is unscored gets the lowest reward that either model got
    anywhere, and one of the other's gets the other's mean. Where neither has a score, neither gains.
    """
    draws = np.flatnonzero(other.answered) if draws is None else draws[other.answered[draws]]
    if not len(draws):
        return None
    ours, theirs = candidate.rewards[draws], other.rewards[draws]
    known = other.rewards[~np.isnan(other.rewards)]
    known = known if len(known) else np.zeros(1)
    lowest = min(known.min(), ours.min(initial=math.inf, where=~np.isnan(ours)))
    we_lack, they_lack = np.isnan(ours), np.isnan(theirs)
    differences = np.where(we_lack, lowest, ours) - np.where(they_lack, known.mean(), theirs)
    gains = np.where(we_lack & they_lack, 0.0, differences).mean(axis=1)
    more_unscored = normal_interval((we_lack * 1.0 - they_lack).mean(axis=1).tolist())[0] > 0
    return Comparison(gains, math.fsum(gains) / len(gains), normal_interval(gains.tolist()), more_unscored, scale)
