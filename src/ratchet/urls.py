"""Locations that users give: paths and URLs."""

import re
from urllib.parse import urlsplit

from ratchet.errors import InputError

BLOCK = "block:"
"""Before the name of a Prefect block that stands for a store or a recipe."""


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
