"""A run's images. Each is stored once, under its hash, and workers read it from there."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from ratchet import progress
from ratchet.errors import DamagedError
from ratchet.records import AnyPrompt, Image, batched
from ratchet.store.entries import File, Images
from ratchet.store.objects import Store

if TYPE_CHECKING:
    from ratchet.loop.driver import Driver


PROMPTS_PREVIEWED = 1000
_PREVIEWED_WITH_IMAGES = 8
_IMAGES_AN_ENTRY = 512


def stored(driver: "Driver", iteration: int, prompts: Sequence[AnyPrompt]) -> list[AnyPrompt]:
    """The prompts, with their images committed, and no longer read from the user's files."""
    known = driver.state.images
    new = dict.fromkeys(image for prompt in prompts for image in prompt.images if image.sha256 not in known)

    def upload(image: Image) -> File:
        progress.pulse()
        return driver.folder.write(f"images/{image.sha256}", image.read())

    for several in batched(new, _IMAGES_AN_ENTRY):
        with ThreadPoolExecutor(8) as pool:
            driver.commit(Images(iteration=iteration, files=list(pool.map(upload, several))))
    reader = partial(image_reader, driver.folder, driver.state.images)
    return [_read_by(prompt, lambda image: reader(image.sha256)) for prompt in prompts]


def image_reader(folder: Store, files: Mapping[str, File], sha256: str) -> Callable[[], bytes]:
    if sha256 not in files:
        raise DamagedError(f"The journal of {folder.url} does not name the image {sha256}.", folder.name)
    return partial(folder.read_checked, files[sha256])


def previewed(prompts: Iterable[AnyPrompt]) -> list[AnyPrompt]:
    """The first prompts, to be tried before anything is stored. Images are slow to process, so few have any."""
    first = list(islice(prompts, PROMPTS_PREVIEWED))
    with_images = [place for place, prompt in enumerate(first) if prompt.images]
    end = next(iter(with_images[_PREVIEWED_WITH_IMAGES:]), None)
    return [_read_by(prompt, lambda image: partial(bytes, image.read())) for prompt in first[:end]]


def _read_by(prompt: AnyPrompt, reader: Callable[[Image], Callable[[], bytes]]) -> AnyPrompt:
    return (
        replace(prompt, images=[Image(each.sha256, reader(each)) for each in prompt.images])
        if prompt.images
        else prompt
    )
