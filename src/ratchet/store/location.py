"""From what a user names to a store."""

import os
from pathlib import Path

from ratchet.errors import InputError, TransientError
from ratchet.store.disk import LocalStore
from ratchet.store.objects import Store
from ratchet.store.s3 import S3Store
from ratchet.urls import BLOCK, is_url, refuse_credentials


def store_url(location: str | os.PathLike[str] | None) -> str:
    return os.fspath(location or os.environ.get("RATCHET_STORE") or "runs").removeprefix("file://")


def open_store(location: str | os.PathLike[str] | None) -> Store:
    """The store at a location, else at RATCHET_STORE, else ./runs. Checks that it is there, and writes nothing."""
    refuse_credentials(url := store_url(location))
    if url.startswith(BLOCK):
        raise InputError("Here the store cannot be a block. Pass it through ratchet.blocks.store.resolve_store first.")
    if is_url(url) and not url.startswith("s3://"):
        raise InputError(
            f"The store {url} is neither a folder nor an s3:// URL. Only those have the atomic writes that a run needs."
        )
    store = S3Store(url.rstrip("/")) if is_url(url) else LocalStore(str(Path(url).expanduser().absolute()))
    try:
        store.probe()
    except TransientError as error:
        raise InputError(str(error)) from None
    return store
