"""The prompts that are tried before anything is stored."""

from collections.abc import Iterable
from functools import partial
from itertools import islice

from ratchet.records import AnyPrompt, with_images_from

PROMPTS_PREVIEWED = 1000
_PREVIEWED_WITH_IMAGES = 8


def previewed(prompts: Iterable[AnyPrompt]) -> list[AnyPrompt]:
    """The first ones. Images are slow to process, so few have any."""
    first = list(islice(prompts, PROMPTS_PREVIEWED))
    with_images = [place for place, prompt in enumerate(first) if prompt.images]
    end = next(iter(with_images[_PREVIEWED_WITH_IMAGES:]), None)
    return [with_images_from(prompt, lambda image: partial(bytes, image.read())) for prompt in first[:end]]
