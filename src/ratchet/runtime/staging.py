"""Carries what a message names on this machine's disk to a worker on another, through the store.

A path, a model or a reward's file is pickled as a call, which the worker makes as it reads the message. The first
worker of a node to need a folder downloads it, and the others find it there.
"""

import fcntl
import io
import os
import pickle
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ratchet.errors import DamagedError, InputError
from ratchet.functions import freeze
from ratchet.models.locate import ModelFolder
from ratchet.recipe.rewards import PythonReward
from ratchet.store.entries import File
from ratchet.store.objects import Store
from ratchet.urls import is_url


@dataclass(frozen=True)
class StagedFolder:
    """A folder in the store, and its name in a node's scratch."""

    name: str
    store: Store
    files: Sequence[File]

    def open(self) -> Path:
        folder = _on_this_node(self.name)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not any(folder.iterdir()):
                shutil.rmtree(draft := folder.with_suffix(".part"), ignore_errors=True)
                self._download(draft)
                draft.replace(folder)
        return folder

    def _download(self, folder: Path) -> None:
        try:
            self.store.download_folder(self.files, folder)
        except DamagedError:
            if is_url(self.store.url) or Path(self.store.url).exists():
                raise
            raise InputError(
                f"The store is a folder that the node {os.uname().nodename} does not have: {self.store.url}. "
                "Use an s3:// store, or a folder that every node mounts under the same path."
            ) from None


class FileStager:
    def __init__(self, scratch: Path, handover: Store, reward_files: Sequence[str]) -> None:
        self.staged: dict[Path, StagedFolder] = {}
        """By the path that stands for each on this machine."""
        self._scratch = scratch
        self._handover = handover
        self._reward_files = reward_files

    def pack(self, message: Any) -> bytes:
        pickler = pickle.Pickler(content := io.BytesIO())
        pickler.dispatch_table = {type(self._scratch): self._path, ModelFolder: self._model, PythonReward: self._reward}
        pickler.dump(message)
        return content.getvalue()

    def _path(self, path: Path) -> Any:
        return (_on_this_node, (path.name,)) if path.parent == self._scratch else (Path, (str(path),))

    def _model(self, model: ModelFolder) -> Any:
        if model.path not in self.staged:
            self._send(model.path, {file.name: file for file in model.files})
            model.require_unchanged()
        return _model, (model.name, self.staged[model.path], model.commit)

    def _reward(self, settings: PythonReward) -> Any:
        location, _, function = settings.function.rpartition(":")
        file = Path(location)
        if file not in self.staged:
            files = [file, *self._beside(file.parent)]
            self._send(file, {str(each.relative_to(file.parent)): each for each in files if each.is_file()})
        sources = freeze(settings.function).sources
        return _reward, (settings.model_dump(), self.staged[file], f"{file.name}:{function}", sources)

    def _beside(self, folder: Path) -> Iterator[Path]:
        yield from folder.glob("*.py")
        for package in folder.glob("*/__init__.py"):
            yield from package.parent.rglob("*.py")
        for pattern in self._reward_files:
            yield from folder.glob(pattern)

    def _send(self, source: Path, files: Mapping[str, Path]) -> None:
        links = self._scratch / f"input-{uuid.uuid4().hex[:8]}"
        for name, file in files.items():
            (links / name).parent.mkdir(parents=True, exist_ok=True)
            (links / name).symlink_to(file.absolute())
        self.staged[source] = StagedFolder(links.name, self._handover, self._handover.upload_folder(links, links.name))


def _on_this_node(name: str) -> Path:
    (folder := Path(os.environ["RATCHET_NODE_SCRATCH"], name)).mkdir(exist_ok=True)
    return folder


def _model(name: str, staged: StagedFolder, commit: str | None) -> ModelFolder:
    return ModelFolder(name, staged.open(), commit)


def _reward(
    settings: dict[str, Any], staged: StagedFolder, function: str, sources: Mapping[str, bytes]
) -> PythonReward:
    location = freeze(str(staged.open() / function), sources)
    return PythonReward.model_validate(settings).model_copy(update={"function": location})
