"""Carries what a message names on this machine's disk to a worker on another, through the store.

A path, a model or a user's code is pickled as a call, which the worker makes as it reads the message. The first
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
from functools import partial
from pathlib import Path
from typing import Any

from ratchet.errors import DamagedError, InputError
from ratchet.functions import Frozen, freeze
from ratchet.models.locate import ModelFolder
from ratchet.recipe.base import Section, is_code
from ratchet.recipe.generate import Generate, Tool
from ratchet.recipe.rewards import PythonReward
from ratchet.recipe.select import Select
from ratchet.recipe.train import Train
from ratchet.store.entries import File
from ratchet.store.objects import Store
from ratchet.urls import is_url

_RUN_ON_NODES = {
    PythonReward: ["function"],
    Select: ["method"],
    Train: ["loss"],
    Generate: ["tools", "environment", "agent"],
    Tool: ["function"],
}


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


@dataclass(frozen=True)
class _Code:
    frozen: Frozen


class FileStager:
    def __init__(self, scratch: Path, handover: Store, reward_files: Sequence[str]) -> None:
        self.staged: dict[Path, StagedFolder] = {}
        """By the path that stands for each on this machine."""
        self._scratch = scratch
        self._handover = handover
        self._reward_files = reward_files

    def pack(self, message: Any) -> bytes:
        pickler = pickle.Pickler(content := io.BytesIO())
        reducers: dict[type, Any] = {kind: partial(self._section, names) for kind, names in _RUN_ON_NODES.items()}
        reducers[_Code] = self._code
        pickler.dispatch_table = reducers | {type(self._scratch): self._path, ModelFolder: self._model}
        pickler.dump(message)
        return content.getvalue()

    def _path(self, path: Path) -> Any:
        return (_on_this_node, (path.name,)) if path.parent == self._scratch else (Path, (str(path),))

    def _model(self, model: ModelFolder) -> Any:
        if model.path not in self.staged:
            self._send(model.path, {file.name: file for file in model.files})
            model.require_unchanged()
        return _model, (model.name, self.staged[model.path], model.commit)

    def _section(self, settings: Sequence[str], section: Section) -> Any:
        """A section whose `settings` may name a user's code, or list sections that do."""
        values = {name: getattr(section, name) for name in settings}
        code = {name: _Code(freeze(each)) for name, each in values.items() if isinstance(each, str) and is_code(each)}
        return _section, (pickle.dumps(section), values | code)

    def _code(self, code: _Code) -> Any:
        frozen = code.frozen
        if (key := frozen.file.with_name("*.py")) not in self.staged:  # once for all the code of a folder
            folder = frozen.file.parent
            self._send(key, {str(each.relative_to(folder)): each for each in self._beside(folder) if each.is_file()})
        return _code, (self.staged[key], frozen)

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


def _section(section: bytes, settings: Mapping[str, Any]) -> Section:
    return pickle.loads(section).model_copy(update=settings)


def _code(staged: StagedFolder, code: Frozen) -> Frozen:
    return freeze(f"{staged.open() / code.file.name}:{code.name}", code.sources)
