"""95% confidence intervals for a mean."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

_Z = NormalDist().inv_cdf(0.975)


def normal_interval(values: Sequence[float]) -> tuple[float, float]:
    """The mean, give or take 1.96 standard errors. One value gives an interval of no width."""
    margin = _Z * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0
    return fmean(values) - margin, fmean(values) + margin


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
