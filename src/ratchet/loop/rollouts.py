"""Under `generate.ahead`: the threads on which iterations are drawn, sampled, scored and selected beside training."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import Any, NamedTuple

from ratchet import progress

SECONDS_TO_STOP = 5


class _Rollout(NamedTuple):
    sampled: Future[None]
    """It needs the sampler no more, and the next one may be drawn."""
    ended: Future[None]


class Rollouts:
    """They take the sampler in the order in which they were started. With no `threads`, each runs as it is started."""

    def __init__(self, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads, "rollout") if threads else None
        self._started: dict[int, _Rollout] = {}

    @property
    def is_idle(self) -> bool:
        return all(each.ended.done() for each in self._started.values())

    def start(self, iteration: int, work: Callable[[], None]) -> None:
        """Unless it has been. An error is raised by `wait`, and keeps all later iterations from being drawn."""
        if not self._threads:
            work()
        elif iteration not in self._started:
            before = self._last_sampled()
            rollout = self._started[iteration] = _Rollout(Future(), Future())
            self._threads.submit(copy_context().run, _roll_out, before, work, rollout)

    def sampled(self, iteration: int) -> None:
        """From its own thread, to let the next one begin before it has ended."""
        if (rollout := self._started.get(iteration)) and not rollout.sampled.done():
            rollout.sampled.set_result(None)

    def wait_for_sampler(self) -> None:
        _raise_any(self._last_sampled())

    def after_sampling(self, start: Callable[[], Future[Any]]) -> Future[Any]:
        """Give the sampler other work, as soon as the iterations that have been started leave it free."""
        before = self._last_sampled()

        def when_free() -> None:
            wait(before)
            if not any(each.exception() for each in before):
                start().result()

        return self._threads.submit(copy_context().run, when_free) if self._threads and before else start()

    def wait(self, through: int | None = None) -> None:
        """For the iterations up to this one, or for all."""
        for iteration in [each for each in self._started if through is None or each <= through]:
            _raise_any([self._started[iteration].ended])
            del self._started[iteration]

    def forget_failures(self) -> None:
        """So that those iterations can be started again."""
        self.let_end()
        self._started.clear()

    def let_end(self, seconds: float | None = None) -> None:
        """Without raising their errors."""
        wait([each.ended for each in self._started.values()], seconds)

    def close(self) -> None:
        if self._threads:
            self._threads.shutdown(wait=False)

    def _last_sampled(self) -> list[Future[None]]:
        return [each.sampled for each in self._started.values()][-1:]


def _roll_out(before: list[Future[None]], work: Callable[[], None], rollout: _Rollout) -> None:
    failure = None
    try:
        _raise_any(before)
        with progress.in_background():
            work()
    except BaseException as error:  # SIGTERM and a pause too
        failure = error
    for future in (each for each in rollout if not each.done()):
        future.set_exception(failure) if failure else future.set_result(None)


def _raise_any(futures: list[Future[None]]) -> None:
    wait(futures)
    for future in futures:
        future.result()
