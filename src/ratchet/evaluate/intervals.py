"""95% confidence intervals for a mean, and whether a gain can be told from luck."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

_Z = NormalDist().inv_cdf(0.975)
# Just above the root of 5, because five prompts that all move one way do so by luck one time in 16.
_BEYOND_NOISE = 2.25


def normal_interval(values: Sequence[float]) -> tuple[float, float]:
    """The mean, give or take 1.96 standard errors. One value gives an interval of no width."""
    mean, count = fmean(values), len(values)
    margin = _Z * math.dist(values, [mean] * count) / math.sqrt(count * (count - 1)) if count > 1 else 0.0
    return mean - margin, mean + margin


def deviation(interval: Sequence[float], count: int) -> float:
    """The standard deviation of the values behind a 95% interval of their mean."""
    return (interval[1] - interval[0]) / (2 * _Z) * math.sqrt(count)


def within_noise(mean: float, interval: Sequence[float], count: int) -> bool:
    """Whether `count` paired gains, with this mean and `normal_interval`, could well have come from equal models.

    The interval is too narrow if few prompts moved, and has no width if all moved alike. So the gains' sum is compared
    with the root of their sum of squares, which is its deviation if each sign were a coin's toss. For right-or-wrong
    rewards that is McNemar's statistic.
    """
    error = (interval[1] - interval[0]) / (2 * _Z)
    root_mean_square = math.hypot(mean, error * math.sqrt(count - 1))
    return abs(mean) * math.sqrt(count) <= _BEYOND_NOISE * root_mean_square


def mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Wilson's interval for right-or-wrong values, which stays honest near 0 and 1, and the normal one for others."""
    if len(values) < 2:
        return None
    if not set(values) <= {0.0, 1.0}:
        return normal_interval(values)
    n, share = len(values), fmean(values)
    centre = (share + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
    margin = _Z * math.sqrt(share * (1 - share) / n + _Z**2 / (4 * n**2)) / (1 + _Z**2 / n)
    return max(centre - margin, 0.0), min(centre + margin, 1.0)
