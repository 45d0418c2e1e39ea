"""What a flow does on SIGTERM, be it from Slurm, Kubernetes or Cancel in the UI."""

import logging
import math
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from prefect.exceptions import Pause
from prefect.utilities import engine

from ratchet.blocks.deployed import is_deployed
from ratchet.errors import InputError, Preempted, RatchetError
from ratchet.loop.driver import Driver
from ratchet.loop.lagging import save_lagging_weights
from ratchet.loop.preemption import Notice
from ratchet.loop.replay import save_updates
from ratchet.store.entries import Snapshot

log = logging.getLogger(__name__)

VARIABLE = "RATCHET_PREEMPTION_SECONDS"
DEFAULT_SECONDS = 20.0
"""Slurm, Kubernetes and Prefect all send SIGKILL after 30 s by default, and the run must be closed by then."""


def notice_seconds() -> float:
    given, seconds = os.environ.get(VARIABLE) or DEFAULT_SECONDS, math.nan
    with suppress(ValueError):
        seconds = float(given)
    if not 0 <= seconds <= threading.TIMEOUT_MAX:
        raise InputError(f"{VARIABLE} is '{given}'. Give a number of seconds, such as 100.")
    if seconds > DEFAULT_SECONDS and is_deployed():
        log.warning("%s counts as %g here: Prefect kills a deployed run 30 s after SIGTERM.", VARIABLE, DEFAULT_SECONDS)
        return DEFAULT_SECONDS
    return seconds


@contextmanager
def sigterm_as_notice() -> Iterator[Notice]:
    """Around a whole run. When that has stopped, the signal goes on to the handler that there was before."""
    notice = Notice(notice_seconds())
    try:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, handler := notice.handle))
                # Unless Prefect finds its own handler installed, it ignores a cancellation's reason, or sends SIGKILL.
                stack.callback(setattr, engine, name := "_prefect_sigterm_handler", getattr(engine, name, None))
                setattr(engine, name, handler)
            yield notice
    except Preempted as stop:
        log.warning("%s", stop)
        raise
    finally:
        if notice.is_given:
            signal.raise_signal(signal.SIGTERM)


@contextmanager
def saved_on_notice(driver: Driver, notice: Notice) -> Iterator[None]:
    """Around the stages. Each stops at its next commit, and training makes one after the step that it is in."""
    try:
        with notice.heeded():
            try:
                yield
            except Pause:  # Prefect raises it between tasks
                driver.rollouts.let_end()
                _save(driver)
                raise
            except (Preempted, Exception):  # the signal may have ended vLLM, or a reward's own programs
                if not notice.is_given:
                    raise
                if not notice.has_run_out:
                    with suppress(RatchetError, Preempted):  # every commit raises that now
                        _save(driver)
                if not notice.has_run_out:
                    driver.rollouts.let_end()
                raise Preempted from None
    except Preempted:
        raise Preempted(_what_is_saved(driver, notice)) from None


def _save(driver: Driver) -> None:
    save_lagging_weights(driver.run, driver.workers.weights)
    save_updates(driver.run, driver.workers.weights)


def _what_is_saved(driver: Driver, notice: Notice) -> str:
    if isinstance(last := driver.entries[-1], Snapshot) and not last.for_sampler:
        return f"A snapshot holds the training up to step {last.steps:,}."
    if notice.has_run_out:
        return f"The work in progress could not be saved in {notice.seconds:g} s ({VARIABLE}), and will be done again."
    return Preempted.SAVED
