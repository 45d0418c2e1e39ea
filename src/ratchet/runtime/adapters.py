"""Gives workers a whole model where the user named a PEFT adapter."""

import logging
import shutil
import uuid
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from ratchet.models.locate import ModelFolder
from ratchet.recipe import Recipe
from ratchet.roles import build
from ratchet.workers.lifetime import scratch_folder
from ratchet.workers.worker import Worker

log = logging.getLogger(__name__)


class MergedModels(dict[str, ModelFolder]):
    """By name. Each adapter is merged when it is first asked for."""

    def __init__(self, models: Mapping[str, ModelFolder], recipe: Recipe, scratch: Path) -> None:
        self._models = models
        self._recipe = recipe
        self._scratch = scratch

    def __missing__(self, name: str) -> ModelFolder:
        return self.setdefault(name, merged(self._models[name], self._recipe, self._scratch))


def merged(model: ModelFolder, recipe: Recipe, scratch: Path) -> ModelFolder:
    """The model itself, or for an adapter a new folder in `scratch`."""
    if not model.base:
        return model
    base, folder = merged(model.base, recipe, scratch), scratch / f"merged-{uuid.uuid4().hex[:8]}"
    log.info("Merging the adapter %s into %s.", model.name, base.name)
    quiet = {"DS_ACCELERATOR": "cpu"}  # peft imports DeepSpeed, which would warn that it found no GPU
    worker = Worker("adapter's merge", partial(build.merger, recipe), environment=quiet)
    try:
        worker.remote.merge(model, base, folder)
    finally:
        worker.stop()
    return ModelFolder(model.name, folder)


def copy_whole(model: ModelFolder, recipe: Recipe, folder: Path) -> None:
    """Fill a folder with a model that transformers loads as it is."""
    with scratch_folder() as scratch:
        for path in merged(model, recipe, scratch).files:
            shutil.copyfile(path, folder / path.name)
    model.require_unchanged()
