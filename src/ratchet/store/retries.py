"""Waiting for a store to come back, so that what is still in memory, such as a trained model, is not lost."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TypeVar

import tenacity

from ratchet import progress
from ratchet.errors import TransientError

log = logging.getLogger(__name__)
Result = TypeVar("Result")

SECONDS_OF_PATIENCE = 600
SECONDS_TO_FIRST_RETRY = 0.5
LONGEST_WAIT = 10

_is_impatient: ContextVar[Callable[[], bool]] = ContextVar("is_impatient", default=lambda: False)


def with_retries(call: Callable[[], Result]) -> Result:
    """Make a request that may be repeated, and again with back-off while it raises `TransientError`."""
    first_failure = cache(time.monotonic)  # not the first try's start: a large upload may fail after an hour
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(TransientError),
        stop=lambda _: _is_impatient.get()() or first_failure() + SECONDS_OF_PATIENCE <= time.monotonic(),
        wait=tenacity.wait_exponential(SECONDS_TO_FIRST_RETRY, LONGEST_WAIT)
        + tenacity.wait_random(0, SECONDS_TO_FIRST_RETRY),
        before_sleep=_tell,
        reraise=True,
    )
    return retrying(call)


@contextmanager
def impatience(once: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """For requests that nobody should have to wait for: in this context none is tried again, `once` that is true."""
    token = _is_impatient.set(once)
    try:
        yield
    finally:
        _is_impatient.reset(token)


def _tell(attempt: tenacity.RetryCallState) -> None:
    progress.pulse()  # this wait has a limit of its own
    if attempt.outcome and attempt.attempt_number == 2:  # one lost request is no news
        log.warning("%s Trying for up to %g minutes.", attempt.outcome.exception(), SECONDS_OF_PATIENCE / 60)
