"""A run's images. Each is stored once, under its hash, and workers read it from there."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ratchet import progress
from ratchet.loop.writer import RunWriter
from ratchet.records import AnyPrompt, Image, batched, with_images_from
from ratchet.store.entries import File, Images
from ratchet.store.tables import image_reader

_IMAGES_AN_ENTRY = 512


def stored(run: RunWriter, iteration: int, prompts: Sequence[AnyPrompt]) -> list[AnyPrompt]:
    """The prompts, with their images committed, and no longer read from the user's files."""
    known = run.state.images
    new = dict.fromkeys(image for prompt in prompts for image in prompt.images if image.sha256 not in known)

    def upload(image: Image) -> File:
        progress.pulse()
        return run.folder.write(f"images/{image.sha256}", image.read())

    for several in batched(new, _IMAGES_AN_ENTRY):
        with ThreadPoolExecutor(8) as pool:
            run.commit(Images(iteration=iteration, files=list(pool.map(upload, several))))
    reader = partial(image_reader, run.folder, run.state.images)
    return [with_images_from(prompt, lambda image: reader(image.sha256)) for prompt in prompts]
