"""A store in a folder."""

import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import fsspec
from tenacity import retry, retry_if_exception_type, stop_after_attempt

from ratchet.errors import InputError, RatchetError
from ratchet.store.anchor import FolderGone
from ratchet.store.objects import Store


class LocalStore(Store):
    @property
    def _fs(self) -> Any:
        return fsspec.filesystem("file")

    def probe(self) -> None:
        existing = next(path for path in (Path(self.url), *Path(self.url).parents) if os.path.lexists(path))
        if not existing.is_dir():
            raise InputError(f"The store {self.url} cannot be used: {existing} is not a folder. Give another --store.")
        self._anchor.folder = self._anchor.folder or str(existing)

    def _require_anchor(self) -> None:
        if self._anchor.folder and not Path(self._anchor.folder).is_dir():
            raise FolderGone(self._anchor.folder)
        super()._require_anchor()

    def _path(self, key: str) -> str:
        path = step = super()._path(key)
        while len(step) > len(self._root):
            if Path(step).is_symlink():
                raise RatchetError(
                    f"{step} is a symbolic link, and none is followed inside a store. Put its target in its place."
                )
            step = step.rpartition("/")[0]
        return path

    def _walk(self, prefix: str, after: str) -> Iterator[tuple[str, int]]:
        for folder, _, names in os.walk(self._path(prefix)):
            for path in (f"{folder}/{name}" for name in names):
                with suppress(FileNotFoundError):
                    if not stat.S_ISLNK((found := os.lstat(path)).st_mode):
                        yield path.removeprefix(self.locate("")), found.st_size

    def _remove(self, key: str) -> None:
        Path(self._path(key)).unlink()
        with suppress(OSError):  # at the first folder that is not empty
            for folder in Path(key).parents[:-1]:
                Path(self.url, folder).rmdir()

    def _write(self, key: str, content: bytes, exclusive: bool) -> None:
        with self._publishing(key, exclusive) as file:
            file.write(content)

    def _upload(self, path: Path, key: str) -> None:
        with path.open("rb") as source, self._publishing(key, exclusive=False) as file:
            shutil.copyfileobj(source, file, 2**20)

    @contextmanager
    def _publishing(self, key: str, exclusive: bool) -> Iterator[BinaryIO]:
        """fsspec's create mode lets several writers win on a local disk. A hard link to a whole file does not."""
        path = Path(self._path(key))
        draft = path.with_name(f".{uuid.uuid4().hex}.part")
        try:
            with _new_file(draft, Path(self._anchor.folder or path.anchor)) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            (os.link if exclusive else os.replace)(draft, path)
        finally:
            draft.unlink(missing_ok=True)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@retry(retry=retry_if_exception_type(FileNotFoundError), stop=stop_after_attempt(3), reraise=True)
def _new_file(path: Path, below: Path) -> BinaryIO:
    """Only the folders `below` one are made. A prune may remove an empty one before the file is in it."""
    if not path.parent.is_dir():
        for folder in reversed(path.parents[: len(path.parent.parts) - len(below.parts)]):
            folder.mkdir(exist_ok=True)
    return path.open("xb")
