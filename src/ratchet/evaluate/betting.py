"""A test of whether a mean is above zero, which stays valid whenever one stops looking.

It is testing by betting (Waudby-Smith and Ramdas, "Estimating means of bounded random variables by betting", JRSS B,
2024). A gambler stakes the share b of their wealth on each gain g in [-1, 1], and so ends with the product of the
(1 + b g). If the true mean is not above zero, the chance that this wealth ever reaches 1 / risk is at most risk
(Ville's inequality). We average it over several b, which keeps that bound. The order of the gains does not matter.
"""

import math
from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

Gains = NDArray[np.float64]

MOST_PROMPTS = 10**7
_FOUR_TIMES_IN_FIVE = 0.84
"""Standard errors."""


def is_shown(gains: Gains, prompts: int, risk: float) -> bool:
    """Whether the mean is shown to be above zero. `gains` are those so far, of at most `prompts`."""
    return _is_rich(_log_returns(gains, prompts).sum(axis=1), risk)


def would_be_shown(gains: Gains, prompts: int, risk: float, shift: float = 0.0) -> bool:
    """On so many prompts that are like these, but for a mean that is higher by `shift`. This is only a forecast."""
    return _is_rich(prompts * (_log_returns(gains, prompts).mean(axis=1) + _bets(prompts) * shift), risk)


def more_prompts_needed(gains: Gains, risk: float, at_least: float = 0.0) -> int | None:
    """About how many more like these would show the gain, with `at_least` in all. None if no feasible number would."""
    sizes = np.unique(np.geomspace(len(gains) + 1, MOST_PROMPTS, 400).astype(int))
    values, counts = np.unique(gains, return_counts=True)

    def suffices(size: int) -> bool:
        return size >= at_least and _is_rich(size * (_log_returns(values, size) @ counts) / len(gains), risk)

    place = bisect_left(sizes, True, key=suffices)
    return int(float(f"{sizes[place] - len(gains):.2g}")) if place < len(sizes) else None


def smallest_gain(prompts: int, risk: float, changed: float = 0.2) -> float | None:
    """That is shown four times in five, if rewards are right or wrong and this share of them changes, or more."""
    for gain in np.arange(1, 1001) / 1000:
        moved = max(changed, gain)
        unlucky = gain - _FOUR_TIMES_IN_FIVE * math.sqrt((moved - gain**2) / prompts)
        shares = np.array([moved + unlucky, moved - unlucky]) / 2
        if _is_rich(prompts * (_log_returns(np.array([1.0, -1.0]), prompts) @ shares), risk):
            return float(gain)
    return None


def _bets(prompts: int) -> Gains:
    """A gain that so many prompts can show calls for no smaller bet than the last."""
    count = 1 + max(int(2 * math.log2(0.9 * math.sqrt(prompts) / 2)), 0)
    return 0.9 / math.sqrt(2) ** np.arange(count)


def _log_returns(gains: Gains, prompts: int) -> Gains:
    return np.log1p(np.outer(_bets(prompts), gains))


def _is_rich(log_wealths: Gains, risk: float) -> bool:
    return bool(np.logaddexp.reduce(log_wealths) - math.log(len(log_wealths)) >= -math.log(risk))
