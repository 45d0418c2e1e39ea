"""The protocol of an engine: it takes single requests at any time, and gives each result as it finishes."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from threading import Event
from typing import TYPE_CHECKING, Generic, TypeVar

from ratchet import progress
from ratchet.recipe.generate import Sampling
from ratchet.records import FinishReason

if TYPE_CHECKING:
    from ratchet.models.chat import Rendered
    from ratchet.models.locate import ModelFolder

In = TypeVar("In")
Out = TypeVar("Out")


@dataclass(frozen=True)
class Request:
    """For one completion of a prompt."""

    token_ids: list[int]
    seed: int
    sampling: Sampling
    """Of its limits on length, only `max_new_tokens` counts. `n` does not."""
    with_images: "Rendered | None" = None
    """The prompt that the ids came from, if it has images."""
    max_tokens: int | None = None
    """In place of `max_new_tokens`."""
    group: int | None = None
    """Requests of one group share a prefix. They go to one server, which then computes it once."""


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    """Up to and including the end token, or the token that completed a stop text."""
    logprobs: list[float] | None
    """After temperature and over the whole vocabulary. Greedy decoding reports them at temperature 1. None if
    the engine could only give numbers that mean something else."""
    finish_reason: FinishReason


class Job(Future[Out], Generic[In, Out]):
    """A request and its future result."""

    def __init__(self, request: In) -> None:
        super().__init__()
        self.request = request
        self.failures = 0

    def finish(self, outcome: Out | BaseException) -> None:
        progress.pulse()
        with suppress(InvalidStateError):  # another thread has just cancelled it
            self.set_exception(outcome) if isinstance(outcome, BaseException) else self.set_result(outcome)


class Engine(ABC, Generic[In, Out]):
    """Any thread may `submit`, `wake`, and cancel a future. One thread makes every other call.

    Futures finish only within `run_until`. So their callbacks run in that thread, and no model computes unasked.
    """

    lookahead = 0
    """How many unfinished requests keep it busy. 0 if requests share batches, where they affect each other's bits."""

    def __init__(self) -> None:
        self._submitted: deque[Job[In, Out]] = deque()
        self._unfinished: dict[Future[Out], None] = {}
        self._news = Event()

    def submit(self, request: In) -> Future[Out]:
        job: Job[In, Out] = Job(request)
        self._unfinished[job] = None
        job.add_done_callback(self._forget)
        self._submitted.append(job)
        self.wake()
        return job

    def wake(self) -> None:
        self._news.set()

    def run_until(self, condition: Callable[[], bool]) -> None:
        """Work on all requests. `condition` is tested after each result, and after `wake`.

        A request's own error goes into its future. An error that is raised here cancels all that is unfinished.
        """
        try:
            while True:
                is_met = condition()
                new = [self._submitted.popleft() for _ in range(len(self._submitted))]
                if new := [job for job in new if not job.cancelled()]:
                    self._start(new)
                if is_met:
                    return
                self._step()
        except BaseException:
            self.cancel()
            raise

    def cancel(self) -> None:
        """Abandon all that is unfinished. So do `load`, `park` and `close`: no answer spans two sets of weights."""
        for future in reversed(list(self._unfinished)):  # or one that waits would start in a cancelled one's place
            future.cancel()

    def load(self, weights: "ModelFolder") -> None:
        """Answer from these weights from now on."""
        self.cancel()

    def park(self) -> None:
        """Leave the GPU to another role."""
        self.cancel()

    def unpark(self) -> None: ...

    def close(self) -> None:
        self.cancel()

    @abstractmethod
    def _start(self, jobs: list[Job[In, Out]]) -> None:
        """Take what has been submitted since the last step."""

    @abstractmethod
    def _step(self) -> None:
        """Work a little, or wait for news, and finish the jobs that are complete."""

    def _wait_for_news(self) -> bool:
        has_news = self._news.wait(timeout=5)
        self._news.clear()
        return has_news

    def _forget(self, future: Future[Out]) -> None:
        del self._unfinished[future]
        self.wake()


TokenEngine = Engine[Request, Completion]
