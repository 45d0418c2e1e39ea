"""A store on S3, or on a server that speaks its protocol."""

import asyncio
import base64
import errno
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import fsspec
from fsspec.asyn import sync

from ratchet.errors import InputError, TransientError
from ratchet.store.anchor import Anchor
from ratchet.store.faults import CredentialsRefused, explaining_s3, s3_code
from ratchet.store.objects import Store
from ratchet.urls import credentials as _credentials

# A fifth of the memory of s3fs's defaults, and faster.
_TRANSFER = {"chunksize": 16 * 2**20, "max_concurrency": 4}
_SECONDS_TO_PROBE = 30
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")
"""S3 keeps these endings for the buckets of S3 Express and for their access points."""
_GOOGLE = ".googleapis.com"

_being_renewed: set[str] = set()
"""The stores whose credentials have run out in this process."""


def use_credentials(url: str, options: dict[str, Any]) -> None:
    """Reach everything under an s3:// URL with these options of s3fs, here and in the workers that are given it."""
    _credentials[f"{url.rstrip('/')}/"] = options


class S3Store(Store):
    """Credentials and the endpoint come from the usual AWS variables and files, or from `use_credentials`."""

    is_remote = True
    _refuses_taken_keys = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_credentials, (self.url, self._root, self._anchor, self._options)

    @property
    def _options(self) -> dict[str, Any]:
        return _credentials.get(max((url for url in _credentials if self.locate("").startswith(url)), default=""), {})

    @property
    def _fs(self) -> Any:
        """fsspec keeps one for each set of options, with the credentials that it found when it was made."""
        config = {
            "retries": {"max_attempts": 1},
            "read_timeout": 60,  # a busy server can take longer than s3fs's 15 s to join the parts of a large file
            "request_checksum_calculation": "when_required",  # R2 refuses botocore's CRC32 beside an MD5
        }
        filesystem = fsspec.filesystem("s3", use_listings_cache=False, config_kwargs=config, **self._options)
        filesystem.s3.meta.events.register("provide-client-params.s3.UploadPart", _add_md5, unique_id="ratchet-md5")
        return filesystem

    def probe(self) -> None:
        bucket, _, prefix = self.url.removeprefix("s3://").partition("/")
        with self._explained():
            _require_supported(self.url, self._fs.s3.meta.endpoint_url)
            where = {"Bucket": bucket, "Prefix": prefix and f"{prefix}/"}
            self._fs.call_s3("list_objects_v2", **where, MaxKeys=1, timeout=_SECONDS_TO_PROBE)

    def create(self, key: str, content: bytes) -> bool:
        """The first is sent twice, because some servers ignore the condition and say nothing."""
        is_ours = super().create(key, content)
        if is_ours and not self._refuses_taken_keys:
            if self._create(key, content):
                raise InputError(
                    f"The server of {self.url} ignores If-None-Match, so two writers could overwrite each other's "
                    "work. Upgrade it, or give another --store."
                )
            self._refuses_taken_keys = True
        return is_ours

    def _walk(self, prefix: str, after: str) -> Iterator[tuple[str, int]]:
        bucket, _, start = self._path(prefix).removeprefix("s3://").partition("/")
        own = start.removesuffix(prefix)
        position = {"StartAfter": own + after} if after else {}
        while True:
            page = self._fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=f"{start}/", **position)
            found = (each for each in page.get("Contents", ()) if not each["Key"].endswith("/"))
            yield from ((each["Key"].removeprefix(own), each["Size"]) for each in found)
            if not page["IsTruncated"]:
                return
            position = {"ContinuationToken": page["NextContinuationToken"]}

    def _read(self, paths: list[str]) -> list[bytes | Exception]:
        # With any more concurrency within one object, s3fs asks for its size first.
        return self._fs.cat_ranges(paths, None, None, on_error="return", max_concurrency=1)

    def _read_start(self, path: str, size: int) -> bytes:
        try:
            return self._fs.cat_file(path, start=0, end=size, max_concurrency=1)
        except OSError as error:
            if s3_code(error) != "InvalidRange":  # it is shorter
                raise
            return b""

    def _blocks(self, path: str, size: int) -> Iterator[bytes]:
        """s3fs would begin with a HEAD request, whose reply has no body to say why it is refused."""
        filesystem = self._fs
        bucket, key, _ = filesystem.split_path(path)
        body = filesystem.call_s3("get_object", Bucket=bucket, Key=key)["Body"]
        try:
            yield from iter(partial(sync, filesystem.loop, body.read, size), b"")
        finally:
            filesystem.loop.call_soon_threadsafe(body.close)

    def _write(self, key: str, content: bytes, exclusive: bool) -> None:
        # Without it, SeaweedFS stores an empty object for a request that breaks off between its headers and its body.
        md5 = _md5(content)
        mode = "create" if exclusive else "overwrite"
        try:
            self._fs.pipe_file(self._path(key), content, mode=mode, ContentMD5=md5, **_TRANSFER)
        except OSError as error:
            if s3_code(error) == "PreconditionFailed":
                raise FileExistsError(errno.EEXIST, key) from error
            raise

    def _upload(self, path: Path, key: str) -> None:
        if path.stat().st_size < 2 * _TRANSFER["chunksize"]:  # s3fs would send it in one request too, but with no MD5
            self._write(key, path.read_bytes(), exclusive=False)
            return
        # S3 takes 10,000 parts, and s3fs sees to that only if it is given no size.
        size = max(_TRANSFER["chunksize"], path.stat().st_size // 10_000 + 1)
        self._fs.put_file(str(path), self._path(key), **_TRANSFER | {"chunksize": size})

    def _download(self, key: str, path: Path) -> None:
        self._fs.get_file(self._path(key), str(path), **_TRANSFER)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Credentials that may be renewed are waited for like an outage, and each try looks for them anew."""
        try:
            with explaining_s3(self.url):
                yield
        except CredentialsRefused as error:
            fsspec.get_filesystem_class("s3").clear_instance_cache()
            are_fixed = "key" in self._options or "AWS_ACCESS_KEY_ID" in os.environ
            if error.state == "expired" or (error.state == "unknown" and not are_fixed):
                _being_renewed.add(self._root)
            elif self._root not in _being_renewed:  # or else their file may be half written just now
                raise
            raise TransientError(str(error)) from None


def _require_supported(url: str, endpoint: str) -> None:
    if url.removeprefix("s3://").partition("/")[0].endswith(_DIRECTORY_BUCKETS):
        raise InputError(
            f"{url} is in a directory bucket of S3 Express, which cannot list keys from a given one onward. "
            "Give a --store in a general purpose bucket."
        )
    if (urlsplit(endpoint).hostname or "").endswith(_GOOGLE):
        raise InputError(
            f"{url} is on Google Cloud Storage, whose S3 interface has no create-only write, so two writers could "
            "overwrite each other's work. Give a --store on another S3 server, or a folder."
        )


def _md5(content: bytes) -> str:
    return base64.b64encode(hashlib.md5(content, usedforsecurity=False).digest()).decode()


async def _add_md5(params: dict[str, Any], **_: Any) -> None:
    """A bucket with Object Lock takes no part without a checksum, and s3fs has no way to give one."""
    params["ContentMD5"] = await asyncio.to_thread(_md5, params["Body"])


def _with_credentials(url: str, root: str, anchor: Anchor, options: dict[str, Any]) -> S3Store:
    if options:
        use_credentials(url.rpartition("/")[0], options)  # a rerun also reads the runs beside it
    return S3Store(url, root, anchor)
