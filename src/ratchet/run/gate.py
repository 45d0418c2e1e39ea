"""Decides what becomes of a candidate."""

from collections.abc import Sequence
from statistics import fmean

from ratchet.evaluate.compare import paired_gains
from ratchet.evaluate.intervals import normal_interval
from ratchet.recipe.sections import Evaluate
from ratchet.records import Sample
from ratchet.store.entries import Verdict

# Equal means can differ by this much when they are summed in another order.
_ROUNDING = 1e-12


def judge(candidate: Sequence[Sample], best: Sequence[Sample], best_iteration: int, settings: Evaluate) -> Verdict:
    gains = paired_gains(candidate, best) or [0.0]
    gain, interval = fmean(gains), normal_interval(gains)
    is_best = gain > _ROUNDING
    accepted = {"off": True, "improve": is_best, "not_worse": interval[1] >= -_ROUNDING}[settings.gate]
    return Verdict(against=best_iteration, gain=gain, interval=interval, best=is_best, accepted=accepted)
