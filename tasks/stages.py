"""The stages as Prefect tasks. They are never cached: the run's journal says what is done."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any, ParamSpec
from weakref import WeakKeyDictionary

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.runtime import task_run as this_task

from ratchet.errors import TransientError
from ratchet.loop import preemption
from ratchet.loop.driver import Driver
from ratchet.tasks.log import tell
from ratchet.tasks.reporting import reported

log = logging.getLogger(__name__)
Arguments = ParamSpec("Arguments")

SECONDS_TO_RETRIES = [1.0, 15.0, 60.0]

_failures: WeakKeyDictionary[Driver, Counter[int]] = WeakKeyDictionary()
"""By the length of the journal when they happened."""


def _is_worth_retrying(task: Any, task_run: Any, state: State[Any]) -> bool:
    """A long stage may meet many faults. It gives up only when several in a row come with nothing committed between."""
    error, driver = state.data, this_task.parameters["driver"]
    if preemption.is_noticed() or driver.run.is_stopping:  # the error may be only an effect of that
        return False
    if not isinstance(error, TransientError):
        tell(error)
        return False
    failures = _failures.setdefault(driver, Counter())
    failures[len(driver.entries)] += 1
    if failures[len(driver.entries)] > len(SECONDS_TO_RETRIES):
        tell(error)
        return False
    log.warning("%s%sTrying again.", error, "\n" if "\n" in str(error) else " ")
    return True


def _stage(function: Callable[Arguments, None]) -> Callable[Arguments, None]:
    return task(
        task_run_name=f"iteration {{iteration}} {function.__name__}",
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=100,
        retry_delay_seconds=SECONDS_TO_RETRIES,
        retry_condition_fn=_is_worth_retrying,
    )(function)


@_stage
def blend(driver: Driver, iteration: int, wave: range) -> None:
    with reported(driver, iteration, "blend"):
        driver.blend(iteration, wave)


@_stage
def generate(driver: Driver, iteration: int) -> None:
    with reported(driver, iteration, "generate"):
        driver.generate(iteration)


@_stage
def score(driver: Driver, iteration: int) -> None:
    with reported(driver, iteration, "score"):
        driver.score(iteration)


@_stage
def select(driver: Driver, iteration: int) -> None:
    with reported(driver, iteration, "select"):
        driver.select(iteration)


@_stage
def share_weights(driver: Driver, iteration: int) -> None:
    with reported(driver, iteration, "share_weights"):
        driver.share_weights(iteration)


@_stage
def train(driver: Driver, iteration: int) -> None:
    with reported(driver, iteration, "train"):
        driver.train(iteration)


@_stage
def evaluate(driver: Driver, iteration: int) -> None:
    with reported(driver, iteration, "evaluate"):
        driver.evaluate(iteration)


@_stage
def test(driver: Driver, iteration: int) -> None:
    with reported(driver, iteration, "test"):
        driver.evaluate(iteration, "test")
