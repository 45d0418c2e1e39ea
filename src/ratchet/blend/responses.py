"""Under `generate.by: data`: the responses that drawn rows already hold."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ratchet.blend.pool import Pool
from ratchet.records import Draw, Sample


def responses_of(draws: Iterable[Draw], pools: Sequence[Pool]) -> list[Sample]:
    """The pools have left out each row that gives none."""
    by_name = {pool.source.name: pool for pool in pools}
    return [replace(sample, advantage=None) for draw in draws for sample in by_name[draw.source].responses(draw)]
