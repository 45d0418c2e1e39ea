"""Whole-object reads and writes under one root, with the same guarantees on a local disk and on S3."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import Context, copy_context
from dataclasses import replace
from functools import partial, wraps
from itertools import groupby, islice
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar, cast

from ratchet.errors import DamagedError, InputError
from ratchet.store.anchor import BYTES_COMPARED, Anchor, FolderGone
from ratchet.store.entries import File, inside
from ratchet.store.faults import explaining_disk, is_absence, unless_absent, writing_to
from ratchet.store.retries import with_retries

_LARGE_FOLDER = 64 * 2**20
_REQUESTS_AT_ONCE = 32
_BLOCK = 8 * 2**20

Method = TypeVar("Method", bound=Callable[..., Any])
Item = TypeVar("Item")
Result = TypeVar("Result")


def _repeatable(method: Method) -> Method:
    """A remote store is waited for. Every key has one possible content, so a second request does no harm."""

    @wraps(method)
    def repeated(store: "Store", *arguments: Any, **keywords: Any) -> Any:
        call = partial(method, store, *arguments, **keywords)
        return with_retries(call) if store.is_remote else call()

    return cast(Method, repeated)


class Store(ABC):
    """An object is visible to every process once its write returns, and is never seen half-written."""

    is_remote = False
    """Whether each request is slow enough for their number to matter."""

    def __init__(self, url: str, root: str | None = None, anchor: Anchor | None = None) -> None:
        self.url = url
        self._root = root or url
        """What the user named. Nothing below it may lead elsewhere."""
        self._anchor = anchor or Anchor()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.url, self._root, self._anchor)  # a worker makes its own connection

    def __truediv__(self, key: str) -> "Store":
        is_a_run = self.url == self._root
        return type(self)(self._path(key), self._root, replace(self._anchor) if is_a_run else self._anchor)

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "Store":
        """Of a run's folder, the store."""
        return type(self)(self.url.rpartition("/")[0])

    def locate(self, key: str) -> str:
        return f"{self.url}/{key}"

    def anchor(self, key: str, content: bytes) -> None:
        """From now on write here and below, in workers too, only while the key holds this content."""
        self._anchor.folder, self._anchor.key, self._anchor.start = self.url, key, content[:BYTES_COMPARED]

    @_repeatable
    def names(self, prefix: str = "") -> list[str]:
        """What lies directly under a prefix, in order. Symbolic links are left out."""
        with self._explained(), unless_absent():
            found = self._fs.ls(self._path(prefix) if prefix else self.locate(""), detail=True)
            return sorted(each["name"].rpartition("/")[2] for each in found if not each.get("islink"))
        return []

    @_repeatable
    def sizes(self, prefix: str, after: str = "") -> dict[str, int]:
        """By key, the size of every object at any depth under a prefix, or of those whose keys sort `after` one."""
        with self._explained():
            return {key: size for key, size in sorted(self._walk(prefix, after)) if key > after}

    @_repeatable
    def read(self, keys: Sequence[str]) -> list[bytes | None]:
        """Objects' contents, None for a missing one. On S3 they are fetched concurrently."""
        with self._explained():
            results = self._read([self._path(key) for key in keys])
            for result in results:
                if isinstance(result, Exception) and not is_absence(result):
                    raise result
        return [result if isinstance(result, bytes) else None for result in results]

    def read_checked(self, file: File) -> bytes:
        return self._checked(file, *self._home(file).read([file.key]))

    def read_all_checked(self, files: Iterable[File]) -> Iterator[bytes]:
        """In order. On S3 several are fetched at once."""
        for _, of_one_run in groupby(files, key=lambda file: file.run):
            while some := list(islice(of_one_run, _REQUESTS_AT_ONCE if self.is_remote else 1)):
                yield from map(self._checked, some, self._home(some[0]).read([file.key for file in some]))

    @_repeatable
    def check(self, file: File) -> None:
        """Raises `DamagedError` unless the file is as the journal has it. A large one is never held in memory."""
        total = hashlib.sha256()
        with self._explained(), unless_absent():
            for block in self._blocks(self._home(file)._path(file.key), _BLOCK):
                total.update(block)
            return self._check(file, total.hexdigest())
        return self._check(file, None)

    @_repeatable
    def write(self, key: str, content: bytes) -> File:
        with self._writing(key):
            self._write(key, content, exclusive=False)
        return File(key=key, size=len(content), sha256=hashlib.sha256(content).hexdigest())

    def write_all(self, contents: Sequence[tuple[str, bytes]]) -> list[File]:
        """Keys and what they are to hold. On S3 several are sent at once."""
        threads = min(len(contents), _REQUESTS_AT_ONCE) if self.is_remote else 1
        return _at_once(lambda each: self.write(*each), contents, threads)

    def create(self, key: str, content: bytes) -> bool:
        """Write only if the key is free, and say whether it now holds this content. A race has one winner."""
        return self._create(key, content) or self.read([key]) == [content]  # a retry can lose to its own first try

    def upload_folder(self, folder: Path, prefix: str) -> list[File]:
        def upload(path: Path) -> File:
            key = f"{prefix}/{path.relative_to(folder)}"
            with ThreadPoolExecutor(1) as beside:
                hashing = beside.submit(digest, path)
                self._put(path, key)
            return File(key=key, size=path.stat().st_size, sha256=hashing.result())

        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        return _transfer(upload, paths, sum(path.stat().st_size for path in paths))

    def download_folder(self, files: Sequence[File], folder: Path) -> None:
        """The reverse of `upload_folder`, with every hash checked."""
        prefix = os.path.commonpath([Path(file.key).parent for file in files])

        def download(file: File) -> None:
            path = folder / Path(file.key).relative_to(prefix)
            self._home(file)._get(file.key, path)
            self._check(file, digest(path) if path.is_file() else None)

        _transfer(download, files, sum(file.size for file in files))

    @_repeatable
    def remove(self, keys: Sequence[str]) -> None:
        for key in keys:
            with self._explained(), unless_absent():
                self._remove(key)

    @_repeatable
    def _create(self, key: str, content: bytes) -> bool:
        with self._writing(key), suppress(FileExistsError):
            self._write(key, content, exclusive=True)
            return True
        return False

    @_repeatable
    def _put(self, path: Path, key: str) -> None:
        with self._writing(key):
            self._upload(path, key)

    @_repeatable
    def _get(self, key: str, path: Path) -> None:
        with self._explained(), unless_absent(), writing_to(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._download(key, path)

    @contextmanager
    def _writing(self, key: str) -> Iterator[None]:
        with self._explained():
            if self.locate(key) != f"{self._anchor.folder}/{self._anchor.key}":  # a repair may restore it
                self._require_anchor()
            try:
                yield
            except FileNotFoundError:
                self._require_anchor()
                raise

    def _require_anchor(self) -> None:
        anchor = self._anchor
        if anchor.key:
            with unless_absent():
                if self._read_start(f"{anchor.folder}/{anchor.key}", len(anchor.start)) == anchor.start:
                    return
            raise FolderGone(anchor.folder)

    def _path(self, key: str) -> str:
        """Where a key is. Every read, write and deletion asks here, so that none can leave the store."""
        try:
            return self.locate(inside(key))
        except ValueError as error:
            raise InputError(f"In {self.url}, {error}.") from None

    def _home(self, file: File) -> "Store":
        """This run's folder, or that of the run beside it from which the file is inherited."""
        return self.parent / file.run if file.run else self

    def _checked(self, file: File, content: bytes | None) -> bytes:
        self._check(file, None if content is None else hashlib.sha256(content).hexdigest())
        return content or b""

    def _check(self, file: File, sha256: str | None) -> None:
        if sha256 != file.sha256:
            with self._explained():
                self._require_anchor()
            fault = "is missing" if sha256 is None else "is damaged: its hash is not the one in the journal"
            to_repair = self if self._anchor.key else self._home(file)  # a rerun with no journal yet cannot be repaired
            raise DamagedError(f"{self._home(file).locate(file.key)} {fault}.", to_repair.name)

    @property
    @abstractmethod
    def _fs(self) -> Any: ...

    @abstractmethod
    def probe(self) -> None: ...

    @abstractmethod
    def _walk(self, prefix: str, after: str) -> Iterator[tuple[str, int]]: ...

    def _read(self, paths: list[str]) -> list[bytes | Exception]:
        return self._fs.cat_ranges(paths, None, None, on_error="return")

    def _read_start(self, path: str, size: int) -> bytes:
        with self._fs.open(path, "rb") as stream:
            return stream.read(size)

    def _blocks(self, path: str, size: int) -> Iterator[bytes]:
        with self._fs.open(path, "rb") as stream:
            yield from iter(partial(stream.read, size), b"")

    def _remove(self, key: str) -> None:
        self._fs.rm_file(self._path(key))

    @abstractmethod
    def _write(self, key: str, content: bytes, exclusive: bool) -> None: ...

    @abstractmethod
    def _upload(self, path: Path, key: str) -> None: ...

    def _download(self, key: str, path: Path) -> None:
        self._fs.get_file(self._path(key), str(path))

    def _explained(self) -> AbstractContextManager[None]:
        return explaining_disk(self.url)


def _transfer(move: Callable[[Item], Result], files: Sequence[Item], size: int) -> list[Result]:
    """Large folders go four files at a time, so that hashing and waiting overlap."""
    return _at_once(move, files, 1 if size < _LARGE_FOLDER else 4)


def _at_once(move: Callable[[Item], Result], files: Sequence[Item], threads: int) -> list[Result]:
    if threads <= 1:
        return list(map(move, files))
    with ThreadPool(threads) as pool:  # unlike an executor's, its threads do not hold up a run that is interrupted
        jobs = [(copy_context(), move, file) for file in files]  # by the context a log line finds its flow run
        return pool.starmap(Context.run, jobs, chunksize=1)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
