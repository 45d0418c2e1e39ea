"""What the files of a folder hold, and whether they still do."""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ratchet import progress
from ratchet.errors import InputError


class Checksums:
    """A file is read again only if the file system says that it has been written to, touched or replaced."""

    def __init__(self, folder: Path, list_files: Callable[[Path], list[Path]]) -> None:
        self._folder = folder
        self._list_files = list_files
        self._recorded: dict[str, str] | None = None
        self._known: dict[tuple[object, ...], str] = {}

    def record(self) -> None:
        self._recorded = self._current()

    def changed(self) -> list[str]:
        """The names of the files that were edited, added or removed since `record`."""
        if self._recorded is None:
            return []
        return sorted({name for name, _ in self._recorded.items() ^ self._current().items()})

    def digest(self) -> str:
        return hashlib.sha256("".join(f"{name} {sha}\n" for name, sha in self._current().items()).encode()).hexdigest()

    def _current(self) -> dict[str, str]:
        stamps = {path: stamp for path in self._list_files(self._folder) if (stamp := _stamp(path))}
        if unread := [path for path, stamp in stamps.items() if stamp not in self._known]:
            with ThreadPoolExecutor(8) as pool:
                for path, sha in zip(unread, pool.map(_sha256, unread), strict=True):
                    self._known[stamps[path]] = sha
                    progress.pulse()
        return {path.name: self._known[stamp] for path, stamp in stamps.items()}


def _stamp(path: Path) -> tuple[object, ...] | None:
    """With the change time, which `cp -p` and `rsync -t` cannot set back."""
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    return path.name, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _sha256(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
