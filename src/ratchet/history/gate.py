"""Decides what becomes of a candidate."""

from collections.abc import Sequence
from statistics import fmean

from ratchet.evaluate.compare import paired_gains, paired_unscored
from ratchet.evaluate.intervals import normal_interval
from ratchet.recipe.evaluate import Evaluate
from ratchet.records import Sample
from ratchet.store.entries import Verdict

# Equal means can differ by this much when they are summed in another order.
_ROUNDING = 1e-12


def judge(candidate: Sequence[Sample], best: Sequence[Sample], best_iteration: int, settings: Evaluate) -> Verdict:
    gains = paired_gains(candidate, best)
    gain, interval = fmean(gains), normal_interval(gains)
    more_unscored = normal_interval(paired_unscored(candidate, best))[0] > 0
    is_best = gain > _ROUNDING and not more_unscored
    is_worse = interval[1] < -_ROUNDING or more_unscored
    accepted = {"off": True, "improve": is_best, "not_worse": not is_worse}[settings.gate]
    return Verdict(
        against=best_iteration,
        gain=gain,
        interval=interval,
        more_unscored=more_unscored,
        best=is_best,
        accepted=accepted,
    )
