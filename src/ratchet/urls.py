"""Locations that users give: paths and URLs."""

import re
from typing import Any, Self
from urllib.parse import urlsplit

from ratchet.errors import InputError

BLOCK = "block:"
"""Before the name of a Prefect block that stands for a store or a recipe."""
RUN = "run:"
"""Before the name of a run whose model or examples are meant."""

credentials: dict[str, dict[str, Any]] = {}
"""The fsspec options of the store blocks in use, by the store's URL."""


class Fetched(str):
    """A `run:` location, with what it stands for on this machine. It goes wherever the plain text would."""

    local: str | None
    """The folder of a checkpoint, or a file of examples."""
    same_as: str | None
    """Or else a model that is no run's own."""
    digest: str | None
    """Of the model. None if `same_as` only stands in for one that is yet to be trained."""
    origin: tuple[str, str] | None = None
    """Where an attached server needs it: the name and digest of the model that the checkpoint was trained from."""

    @classmethod
    def to(cls, location: str, local: str | None = None, same_as: str | None = None, digest: str | None = None) -> Self:
        fetched = cls(location)
        fetched.local, fetched.same_as, fetched.digest = local, same_as, digest
        return fetched


def is_stand_in(location: str | None) -> bool:
    return isinstance(location, Fetched) and bool(location.same_as) and not location.digest


def storage_options(location: str) -> dict[str, Any]:
    """A store block's keys also open the other files in its bucket."""
    bucket = location.split("/")[:3]
    return next((options for url, options in credentials.items() if url.split("/")[:3] == bucket), {})


def is_url(location: str) -> bool:
    return "://" in location


def refuse_credentials(location: str) -> None:
    """Locations are logged, journalled and sent to Prefect, so they may hold no secret."""
    if not is_url(location):
        return
    parts = urlsplit(location)
    if re.search(r"://[^/]*(@|:[^@]*\D[^@]*@)", location) or re.search(r"(?i)sig|token|key|secret", parts.query):
        raise InputError(
            f"A {parts.scheme}:// URL holds credentials, which would end up in logs. Remove them: give S3 keys in "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and download a protected file first."
        )
