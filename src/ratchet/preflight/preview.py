"""The prompts that are tried before anything is stored."""

from collections.abc import Iterable
from functools import partial
from itertools import count, islice

from ratchet.blend.mix import draw
from ratchet.blend.pool import Pool
from ratchet.blend.responses import responses_of
from ratchet.records import AnyPrompt, Sample, with_images_from

PROMPTS_PREVIEWED = 1000
_ROWS_PREVIEWED = 200
_PREVIEWED_WITH_IMAGES = 8


def previewed(prompts: Iterable[AnyPrompt]) -> list[AnyPrompt]:
    """The first ones. Images are slow to process, so few have any."""
    first = list(islice(prompts, PROMPTS_PREVIEWED))
    with_images = [place for place, prompt in enumerate(first) if prompt.images]
    end = next(iter(with_images[_PREVIEWED_WITH_IMAGES:]), None)
    return [with_images_from(prompt, lambda image: partial(bytes, image.read())) for prompt in first[:end]]


def first_responses(pool: Pool) -> list[Sample]:
    """Those that its first rows hold. Whole conversations take longer to tokenize than prompts."""
    return responses_of(draw(previewed(islice(pool.prompts, _ROWS_PREVIEWED)), 0, count()), [pool])
