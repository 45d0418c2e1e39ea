"""What a task tells the terminal and the Prefect UI."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from prefect.logging.handlers import APILogHandler
from prefect.runtime import task_run

from ratchet.report import words
from ratchet.report.status import iteration_status
from ratchet.run.driver import Driver
from ratchet.run.state import State

log = logging.getLogger(__name__)


@contextmanager
def logs_to_prefect() -> Iterator[None]:
    root, handler = logging.getLogger("ratchet"), APILogHandler()
    root.setLevel(root.level or logging.INFO)
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)


@contextmanager
def reported(driver: Driver, iteration: int, stage: str) -> Iterator[None]:
    """Log one line for a stage, unless an earlier attempt had done all of it."""
    entries, started = driver.state.entries, time.monotonic()
    if task_run.run_count > 1:
        driver.catch_up()
    yield
    if driver.state.entries > entries:
        level = logging.WARNING if stage == "train" and iteration in driver.state.skipped else logging.INFO
        result = _result(driver.state, iteration, stage)
        log.log(level, "iteration %d %-8s  %s  [%.1f s]", iteration, stage, result, time.monotonic() - started)


def _result(state: State, iteration: int, stage: str) -> str:
    if stage == "test" or iteration == 0:
        return words.figures_line(asdict(state.evaluated["test" if stage == "test" else "eval", iteration].evaluation))
    return words.stage_line(iteration_status(state, iteration), stage)
