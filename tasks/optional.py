"""Calls to Prefect's API that only improve the UI, and so may not hold up a run or fail one."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import httpx
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings
from tenacity import retry, retry_if_exception, stop_after_delay, wait_random

from ratchet.errors import first_line

log = logging.getLogger(__name__)

has_ui = ContextVar("has_ui", default=True)
"""False on a run's own temporary server, where nobody could see what these calls make."""


def _is_locked(error: BaseException) -> bool:
    return isinstance(error, httpx.HTTPStatusError) and error.response.status_code == httpx.codes.SERVICE_UNAVAILABLE


with_retries = retry(
    retry=retry_if_exception(_is_locked), wait=wait_random(0.1, 0.5), stop=stop_after_delay(15), reraise=True
)
"""A server on SQLite refuses a write at once while another is under way."""


@contextmanager
def optional(level: int = logging.WARNING) -> Iterator[None]:
    try:
        # With Prefect's defaults each call to a server that is down would take a minute or more.
        with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}):
            yield
    except Exception as error:
        log.log(level, "Prefect's UI misses an update: %s.", first_line(error))
