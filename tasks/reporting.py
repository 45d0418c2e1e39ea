"""What a task tells the terminal and the Prefect UI."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import datetime

from prefect.client.schemas.objects import State as PrefectState
from prefect.context import FlowRunContext
from prefect.logging.handlers import APILogHandler
from prefect.runtime import flow_run, task_run
from prefect.states import Completed

from ratchet.blocks.deployed import is_deployed
from ratchet.errors import full_disk_explained
from ratchet.history.state import State
from ratchet.loop.driver import Driver
from ratchet.report import words
from ratchet.report.status import iteration_status
from ratchet.tasks import artifacts
from ratchet.tasks.log import Worded
from ratchet.tasks.optional import has_ui
from ratchet.terminal import show_log

log = logging.getLogger(__name__)


@contextmanager
def logs_to_prefect() -> Iterator[None]:
    show_log()
    root, handler = logging.getLogger("ratchet"), APILogHandler()
    handler.setFormatter(Worded())
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)


def title(text: str, parameter: str) -> None:
    """Name the flow run after its run. The form fills Run Name with random words, so that cannot choose the run."""
    if not ((context := FlowRunContext.get()) and context.flow_run) or context.flow_run.name == text:
        return
    if is_deployed() and "auto-scheduled" not in flow_run.tags:
        notice = "The Run Name '%s' is replaced by '%s'. It is the parameter `%s` that says which run to work on."
        log.info(notice, context.flow_run.name, text, parameter)
    context.client.set_flow_run_name(context.flow_run.id, text)
    context.flow_run.name = text


def time_due() -> datetime | None:
    """When a schedule meant this flow run to start. None for one that somebody started, or retried."""
    is_tick = "auto-scheduled" in flow_run.tags and flow_run.run_count <= 1
    return flow_run.scheduled_start_time if is_tick else None


def nothing_to_do(reason: str) -> PrefectState[None]:
    if is_deployed():  # the UI shows the log, and a state's message only under Details
        log.info("There is nothing for this flow run to do. %s", reason)
    return Completed(name="NothingToDo", message=reason)


@contextmanager
def reported(driver: Driver, iteration: int, stage: str) -> Iterator[None]:
    """Log one line for a stage, unless an earlier attempt had done all of it."""
    entries, started = driver.state.entries, time.monotonic()
    if task_run.run_count > 1:
        driver.run.catch_up()
    with full_disk_explained(), artifacts.progress_shown():
        yield
    # Under `generate.ahead`, stages of other iterations commit meanwhile.
    if any(getattr(entry, "iteration", None) == iteration for entry in driver.entries[entries:]):
        level = logging.WARNING if stage == "train" and iteration in driver.state.skipped else logging.INFO
        result = _result(driver.state, iteration, stage)
        log.log(level, "iteration %d %-8s  %s  [%.1f s]", iteration, stage, result, time.monotonic() - started)
        if stage in ("evaluate", "test") and has_ui.get():
            artifacts.publish(driver, iteration, stage)


def _result(state: State, iteration: int, stage: str) -> str:
    if stage == "test" or iteration == 0:
        return words.figures_line(asdict(state.evaluated["test" if stage == "test" else "eval", iteration].evaluation))
    return words.stage_line(iteration_status(state, iteration), stage)
