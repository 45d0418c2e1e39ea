"""Plays many episodes on one engine. Each goes on as soon as what it waits for is there, whatever the others do."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from ratchet import progress
from ratchet.engines.protocol import Engine, Job, TokenEngine
from ratchet.generate.episode import Start, Steps
from ratchet.records import Sample

_Job = Job[Start, Sample | str]


class Runner(Engine[Start, Sample | str]):
    """Gives each episode's sample, or the reason why it was not played. Episodes run in the engine's thread."""

    def __init__(self, engine: TokenEngine, play: Callable[[Start], Steps[Sample | str]], concurrency: int) -> None:
        super().__init__()
        self.lookahead = concurrency
        self._engine, self._play = engine, play
        self._waiting = deque[_Job]()
        self._playing: dict[_Job, Steps[Sample | str]] = {}
        self._awaited: dict[_Job, Future[object]] = {}
        self._ready = deque[_Job]()

    def run_until(self, condition: Callable[[], bool]) -> None:
        def advance() -> bool:
            while not (is_met := condition()) and (self._submitted or self._ready or self._has_room()):
                self._start([self._submitted.popleft() for _ in range(len(self._submitted))])
                self._step()
            if not all(isinstance(future, Job) for future in self._awaited.values()):
                progress.pulse()  # users' code has time-outs of its own
            return is_met

        try:
            self._engine.run_until(advance)
        except BaseException:
            self.cancel()
            raise

    def _start(self, jobs: list[_Job]) -> None:
        self._waiting += jobs
        for job in jobs:
            job.add_done_callback(self._end)

    def _step(self) -> None:
        while self._ready:
            if (job := self._ready.popleft()) in self._playing:
                self._resume(job, self._awaited.pop(job))
        while self._has_room():
            if not (job := self._waiting.popleft()).cancelled():
                self._playing[job] = self._play(job.request)
                self._resume(job, None)

    def _has_room(self) -> bool:
        """For all episodes of the next draw, which share their prompt's computation if they start together."""
        if not self._waiting:
            return False
        start = self._waiting[0].request
        together = start.sampling.n - start.k % start.sampling.n
        return len(self._playing) + min(together, self.lookahead // 4 or 1) <= self.lookahead

    def _resume(self, job: _Job, done: Future[object] | None) -> None:
        steps = self._playing[job]
        try:
            error = done and done.exception()
            awaited = steps.throw(error) if error else steps.send(done and done.result())
        except StopIteration as end:
            job.finish(end.value)
            return
        self._awaited[job] = awaited
        awaited.add_done_callback(lambda _: self._wake_for(job))

    def _wake_for(self, job: _Job) -> None:
        self._ready.append(job)
        self._engine.wake()

    def _end(self, job: Future[Sample | str]) -> None:
        assert isinstance(job, Job)
        steps, awaited = self._playing.pop(job, None), self._awaited.pop(job, None)
        if awaited:
            awaited.cancel()
        if steps:
            steps.close()
