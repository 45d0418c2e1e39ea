"""From what the trainer makes of held-out rows to each row's loss or accuracy."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ratchet.records import Assessed, Sample


def with_figures(samples: Sequence[Sample], assessed: Iterable[Assessed]) -> list[Sample]:
    """A draw is one response or one pair, and both responses of a pair get its accuracy."""
    by_draw = {each.place.draw: each for each in assessed}
    return [_with_figure(sample, by_draw.get(sample.draw)) for sample in samples]


def _with_figure(sample: Sample, found: Assessed | None) -> Sample:
    if found is None:
        return replace(sample, unscored="unusable: it is too long for the model, or does not fit the chat template")
    if not math.isfinite(found.value):
        return replace(sample, unscored="not_finite")
    if found.against is None:
        return replace(sample, loss=found.value)
    return replace(sample, accuracy=0.5 if found.value == 0 else float(found.value > 0))
