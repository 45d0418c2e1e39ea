"""Decides what becomes of a candidate, and how many held-out prompts that takes."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ratchet.evaluate import betting
from ratchet.evaluate.compare import ROUNDING, Comparison, Draws, Scale, Scores, compare
from ratchet.recipe.evaluate import Evaluate
from ratchet.seeds import derive_seed
from ratchet.store.entries import BrokenGuard, Verdict

FIRST_WAVE = 64
RISK_OF_REJECTING = 0.05
"""For each candidate that is no worse. That costs only its own training."""
_ONE_IN_A_HUNDRED = 2.33
"""Standard errors."""


def risk_of(number: int, risk: float) -> float:
    """The share of a run's risk that its candidate of this number gets: 1/2, 1/6, 1/12 and so on, which sum to 1."""
    return risk / (number * (number + 1))


@dataclass(frozen=True)
class Standing:
    """What a candidate is up against."""

    best: Scores
    start: Scores | None
    """Only guards need them."""
    scale: Scale
    against: int = 0
    number: int = 1
    """Which of the run's candidates it is."""
    record: float = 0.0
    """By how much the highest mean so far is above best's."""


class Gate:
    def __init__(self, settings: Evaluate, sources: Sequence[str], seed: int) -> None:
        """`sources` has the source of each held-out prompt, by draw."""
        self._settings, size = settings, len(sources)
        self._guarded = [(each, np.flatnonzero(np.array(sources) == each.source)) for each in settings.guards]
        order, ends = list(range(size)), [size]
        if settings.gate == "proven":
            random.Random(derive_seed(seed, "waves")).shuffle(order)
            first = max(FIRST_WAVE, size // 32)
            ends = [*(first << doublings for doublings in range(5) if 3 * (first << doublings) <= 2 * size), size]
        self._tested = [np.array(order[:end], np.intp) for end in ends]
        # A guard needs its whole source. Only the seeded order is a fair sample, so the test sees no more than that.
        self.waves: list[Draws] = []
        """The draws to evaluate, one wave after another."""
        seen = np.zeros(0, np.intp)
        for index, tested in enumerate(self._tested):
            wanted = np.concatenate([tested, *(draws for _, draws in self._guarded if index)])
            self.waves.append(np.setdiff1d(wanted, seen))
            seen = np.union1d(seen, wanted)

    def judge(self, candidate: Scores, standing: Standing, waves: int, may_stop: bool = True) -> Verdict | None:
        """The verdict after so many waves, or None if it takes another. Later waves' scores are not looked at."""
        settings, evaluated = self._settings, np.concatenate(self.waves[:waves])
        is_whole = len(evaluated) == len(standing.best.answered)
        found = compare(candidate, standing.best, standing.scale, None if is_whole else self._tested[waves - 1])
        if not (found and (is_whole or may_stop)):
            return None
        prompts, risk = int(standing.best.answered.sum()), risk_of(standing.number, settings.risk)
        has_guards = is_whole or waves > 1 or not self._guarded
        broken = self._broken_guards(candidate, standing) if has_guards else []
        if settings.gate == "proven":
            is_worse = found.is_shown_worse(RISK_OF_REJECTING, prompts)
        else:
            is_worse = found.interval[1] < -ROUNDING or found.more_unscored
        if not (is_whole or is_worse or broken or (has_guards and _is_futile(found, prompts, risk, standing.record))):
            return None

        is_ahead = is_whole and found.is_ahead and not broken
        is_proven = is_ahead and found.is_proven(risk)
        accepted = not broken and {"off": True, "improve": is_ahead}.get(settings.gate, not is_worse)
        return Verdict(
            against=standing.against,
            gain=found.gain,
            interval=found.interval,
            more_unscored=found.more_unscored,
            best=is_proven if settings.gate == "proven" else is_ahead,
            accepted=accepted or is_proven,
            proven=is_proven,
            prompts=int(standing.best.answered[evaluated].sum()),
            partial=not is_whole,
            leads=is_ahead and accepted and found.gain > standing.record + ROUNDING,
            more_prompts=found.more_prompts(risk) if is_ahead else None,
            broken_guards=broken,
            clip=standing.scale.size if standing.scale.clips else None,
        )

    def _broken_guards(self, candidate: Scores, standing: Standing) -> list[BrokenGuard]:
        broken = []
        for guard, draws in self._guarded:
            assert standing.start
            # Prompts on which the start has no score can show no drop, and would water down that of the others.
            scored = draws[~np.isnan(standing.start.rewards[draws]).all(axis=1)]
            found = compare(candidate, standing.start, standing.scale, scored)
            if found and -found.gain > guard.max_drop + ROUNDING:
                broken.append(BrokenGuard(source=guard.source, drop=-found.gain, max_drop=guard.max_drop))
        return broken


def _is_futile(found: Comparison, prompts: int, risk: float, record: float) -> bool:
    """Whether the remaining prompts could change nothing. A wrong guess here can cost a promotion, but never cause one.

    A candidate goes on if it leads, which `patience` must know, or if it may well be shown worse.
    """
    gains, seen = found.scaled, len(found.gains)
    variance = gains.var() + 3 / seen  # a few prompts that have not moved say little of the others
    error = math.sqrt(variance * (1 / seen - 1 / prompts))
    return not (
        found.gain > record + ROUNDING
        or found.more_unscored
        or betting.would_be_shown(-gains, prompts, RISK_OF_REJECTING, shift=error)
        or betting.would_be_shown(gains, prompts, risk, shift=_ONE_IN_A_HUNDRED * error)
    )
