"""Whole-object reads and writes under one root, with the same guarantees on a local disk and on S3."""

import errno
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import fsspec

from ratchet.errors import DamagedError, InputError, RatchetError, TransientError, first_line
from ratchet.store.entries import File
from ratchet.urls import is_url, refuse_credentials

# A fifth of the memory of s3fs's defaults, and faster.
_TRANSFER = {"chunksize": 16 * 2**20, "max_concurrency": 4}


def open_store(location: str | os.PathLike[str] | None) -> "Store":
    """The store at a location, else at RATCHET_STORE, else ./runs. Checks that it is there, and writes nothing."""
    url = os.fspath(location or os.environ.get("RATCHET_STORE") or "runs").removeprefix("file://")
    refuse_credentials(url)
    if is_url(url) and not url.startswith("s3://"):
        raise InputError(f"The store {url} is neither a folder nor an s3:// URL. Those have the atomic writes needed.")
    store = S3Store(url.rstrip("/")) if is_url(url) else LocalStore(str(Path(url).expanduser().absolute()))
    try:
        store.probe()
    except TransientError as error:
        raise InputError(str(error)) from None
    return store


class Store:
    """An object is visible to every process once its write returns, and is never seen half-written."""

    def __init__(self, url: str) -> None:
        self.url = url

    def __reduce__(self) -> tuple[type["Store"], tuple[str]]:
        return type(self), (self.url,)  # a worker makes its own connection

    def __truediv__(self, key: str) -> "Store":
        return type(self)(self.locate(key))

    def locate(self, key: str) -> str:
        return f"{self.url}/{key}"

    def names(self, prefix: str = "") -> list[str]:
        """What lies directly under a prefix, in order."""
        with self._explained(), suppress(FileNotFoundError, NotADirectoryError):
            return sorted(path.rpartition("/")[2] for path in self._fs.ls(self.locate(prefix), detail=False))
        return []

    def read(self, keys: Sequence[str]) -> list[bytes | None]:
        """Objects' contents, None for a missing one. On S3 they are fetched concurrently."""
        with self._explained():
            results = self._fs.cat_ranges([self.locate(key) for key in keys], None, None, on_error="return")
            for result in results:
                if isinstance(result, Exception) and not isinstance(result, FileNotFoundError | NotADirectoryError):
                    raise result
        return [result if isinstance(result, bytes) else None for result in results]

    def read_checked(self, file: File) -> bytes:
        [content] = self._home(file).read([file.key])
        self._check(file, None if content is None else hashlib.sha256(content).hexdigest())
        return content or b""

    def write(self, key: str, content: bytes) -> File:
        with self._explained():
            self._write(key, content, exclusive=False)
        return File(key=key, size=len(content), sha256=hashlib.sha256(content).hexdigest())

    def create(self, key: str, content: bytes) -> bool:
        """Write only if the key is free, and say whether it now holds this content. A race has one winner."""
        with self._explained(), suppress(FileExistsError):
            self._write(key, content, exclusive=True)
            return True
        return self.read([key]) == [content]  # a retried request can lose to its own first try

    def upload_folder(self, folder: Path, prefix: str) -> list[File]:
        files = []
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            files.append(
                File(key=f"{prefix}/{path.relative_to(folder)}", size=path.stat().st_size, sha256=digest(path))
            )
            with self._explained():
                self._upload(path, files[-1].key)
        return files

    def download_folder(self, files: Sequence[File], folder: Path) -> None:
        """The reverse of `upload_folder`, with every hash checked."""
        prefix = os.path.commonpath([Path(file.key).parent for file in files])
        for file in files:
            path = folder / Path(file.key).relative_to(prefix)
            with self._explained(), suppress(FileNotFoundError):
                path.parent.mkdir(parents=True, exist_ok=True)
                self._fs.get_file(self._home(file).locate(file.key), str(path))
            self._check(file, digest(path) if path.exists() else None)

    def remove(self, keys: Sequence[str]) -> None:
        for key in keys:
            with self._explained(), suppress(FileNotFoundError):
                self._fs.rm_file(self.locate(key))

    def _home(self, file: File) -> "Store":
        """This run's folder, or that of the run beside it from which the file is inherited."""
        return type(self)(f"{self.url.rpartition('/')[0]}/{file.run}") if file.run else self

    def _check(self, file: File, sha256: str | None) -> None:
        if sha256 != file.sha256:
            fault = "is missing" if sha256 is None else "is damaged: its hash is not the one in the journal"
            raise DamagedError(f"{self._home(file).locate(file.key)} {fault}.")

    @property
    def _fs(self) -> Any:
        raise NotImplementedError

    def probe(self) -> None:
        raise NotImplementedError

    def _write(self, key: str, content: bytes, exclusive: bool) -> None:
        raise NotImplementedError

    def _upload(self, path: Path, key: str) -> None:
        raise NotImplementedError

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RatchetError(f"Cannot use the store {self.url}: {first_line(error)}.") from error


class LocalStore(Store):
    @property
    def _fs(self) -> Any:
        return fsspec.filesystem("file")

    def probe(self) -> None:
        existing = next(path for path in (Path(self.url), *Path(self.url).parents) if os.path.lexists(path))
        if not existing.is_dir():
            raise InputError(f"The store {self.url} cannot be used: {existing} is not a folder. Give another --store.")

    def _write(self, key: str, content: bytes, exclusive: bool) -> None:
        with self._publishing(key, exclusive) as file:
            file.write(content)

    def _upload(self, path: Path, key: str) -> None:
        with path.open("rb") as source, self._publishing(key, exclusive=False) as file:
            shutil.copyfileobj(source, file, 2**20)

    @contextmanager
    def _publishing(self, key: str, exclusive: bool) -> Iterator[BinaryIO]:
        """fsspec's create mode lets several writers win on a local disk. A hard link to a whole file does not."""
        path = Path(self.locate(key))
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid.uuid4().hex}.part")
        try:
            with draft.open("wb") as file:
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


class S3Store(Store):
    """Credentials and the endpoint come from the usual AWS variables and files."""

    @cached_property
    def _fs(self) -> Any:
        return fsspec.filesystem("s3", use_listings_cache=False, config_kwargs={"retries": {"max_attempts": 1}})

    def probe(self) -> None:
        bucket, _, prefix = self.url.removeprefix("s3://").partition("/")
        with self._explained():
            self._fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix and f"{prefix}/", MaxKeys=1)

    def _write(self, key: str, content: bytes, exclusive: bool) -> None:
        try:
            self._fs.pipe_file(self.locate(key), content, mode="create" if exclusive else "overwrite", **_TRANSFER)
        except OSError as error:
            code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
            if code == "PreconditionFailed":
                raise FileExistsError(errno.EEXIST, key) from error
            raise

    def _upload(self, path: Path, key: str) -> None:
        self._fs.put_file(str(path), self.locate(key), **_TRANSFER)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from botocore import exceptions as aws

        try:
            yield
        except (aws.NoCredentialsError, aws.PartialCredentialsError, aws.ProfileNotFound) as error:
            raise InputError(
                f"There are no credentials for {self.url}: {first_line(error)}. "
                "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
            ) from None
        except PermissionError as error:
            raise InputError(
                f"{self.url} refused access: {first_line(error)}. Check the credentials and what they may do."
            ) from None
        except (FileNotFoundError, aws.ParamValidationError):
            raise InputError(f"The bucket of {self.url} does not exist. Create it, or correct --store.") from None
        except (OSError, ValueError, aws.BotoCoreError, aws.ClientError) as error:
            raise TransientError(
                f"Cannot reach the store {self.url}: {first_line(error)}. Check the network and AWS_ENDPOINT_URL."
            ) from error


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
