"""Scores many answers at once, in forks of a reward's worker. A call that hangs or crashes costs only its answer.

A plain function gets a process for each call in flight. The calls of an `async` one share a process, where one that
blocks or crashes takes the others with it. So a call is blamed only for what happens while it has a process to itself.
"""

import asyncio
import logging
import os
import signal
import sys
import tempfile
import time
import traceback
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.connection import Connection, Pipe, wait
from typing import IO, NoReturn, Protocol
from weakref import WeakSet

import psutil

from ratchet import progress
from ratchet.errors import RatchetError
from ratchet.open_files import connections_that_fit
from ratchet.recipe.rewards import PythonReward
from ratchet.records import Sample
from ratchet.score.reward import Score
from ratchet.workers.descendants import kill_all
from ratchet.workers.watch import offer_stack, whereabouts
from ratchet.workers.worker import how_it_ended

log = logging.getLogger(__name__)

_TICK = 0.05
_LONGEST_TICK = 1.0
"""No more than this counts of a time in which the pool did not run, as when the whole job was suspended."""
_pipes: WeakSet[Connection] = WeakSet()


def _close_pipes() -> None:
    for pipe in _pipes:
        pipe.close()


os.register_at_fork(after_in_child=_close_pipes)  # or a fork would hide a death


class Function(Protocol):
    def score_one(self, sample: Sample) -> Score: ...

    async def score_async(self, sample: Sample) -> Score: ...


@dataclass
class _Task:
    index: int
    sample: Sample
    is_retry: bool = False
    deadline: float | None = None


class ProcessPool:
    """Processes start when they are needed and stay warm. `start` runs in each, and gives the function."""

    def __init__(self, settings: PythonReward, start: Callable[[], Function], is_async: bool) -> None:
        self._settings, self._start, self._is_async = settings, start, is_async
        self._who = f"The reward '{settings.name}'"
        self._processes: list[_Process] = []
        self._waiting = deque[_Task]()
        self._scores: dict[int, Score] = {}
        self._has_said_where = False
        self._clock, self._last_tick = 0.0, time.monotonic()

    def score(self, samples: Sequence[Sample]) -> Iterator[Score]:
        self._waiting, self._scores = deque(_Task(*each) for each in enumerate(samples)), {}
        try:
            for index in range(len(samples)):
                while index not in self._scores:
                    self._tick()
                yield self._scores.pop(index)
        finally:
            for process in [each for each in self._processes if each.tasks]:
                self._stop(process)

    @cached_property
    def _size(self) -> int:
        return connections_that_fit(self._settings.concurrency, f"the concurrency of '{self._settings.name}'")

    @cached_property
    def _stacks(self) -> IO[bytes]:
        return tempfile.TemporaryFile()

    def _tick(self) -> None:
        room = self._size - sum(len(each.tasks) for each in self._processes)
        for _ in range(min(room, len(self._waiting))):
            task = self._waiting.popleft()
            self._process_for(task).give(task)
        readable = wait([each.pipe for each in self._processes], _TICK)
        before, self._last_tick = self._last_tick, time.monotonic()
        self._clock += min(self._last_tick - before, _LONGEST_TICK)
        for process in list(self._processes):
            try:
                self._scores.update(process.replies() if process.pipe in readable else ())
            except (EOFError, OSError):
                self._died(process)
                continue
            # An import has no time limit. If it hangs, the worker is found stuck.
            for task in list(process.tasks.values()) if process.is_ready else ():
                progress.pulse()
                task.deadline = task.deadline or self._clock + self._settings.timeout
                if self._clock > task.deadline:
                    self._timed_out(process, task)
            if not (process.is_open or process.tasks):
                self._stop(process)

    def _process_for(self, task: _Task) -> "_Process":
        free = (each for each in self._processes if each.is_open and (each.is_shared or not each.tasks))
        if not task.is_retry and (process := next(free, None)):
            return process
        try:
            process = _Process(self._start, self._is_async and not task.is_retry, self._stacks)
        except OSError as error:
            raise RatchetError(
                f"{self._who} cannot start a process: {error.strerror}. Lower its concurrency."
            ) from None
        process.is_open = not task.is_retry
        self._processes.append(process)
        return process

    def _died(self, process: "_Process") -> None:
        """It may have been killed from outside, so only a second death blames the answer."""
        ending = how_it_ended(self._stop(process))
        for task in process.tasks.values():
            if task.is_retry:
                self._scores[task.index] = Score(None, f"crash: {self._who} {ending}")
            else:
                self._retry(task)

    def _timed_out(self, process: "_Process", task: _Task) -> None:
        process.is_open = False
        process.cancel(task)
        if process.is_shared:
            self._retry(task)
            return
        message = f"{self._who} gave no answer for {self._settings.timeout:g} s."
        self._scores[task.index] = Score(None, f"timeout: {message}")
        if not self._has_said_where:
            log.warning("%s It %s", message, whereabouts(process.pid, self._stacks))
            self._has_said_where = True

    def _retry(self, task: _Task) -> None:
        self._waiting.appendleft(_Task(task.index, task.sample, is_retry=True))

    def _stop(self, process: "_Process") -> int:
        self._processes.remove(process)
        return process.stop()


class _Process:
    def __init__(self, start: Callable[[], Function], is_shared: bool, stacks: IO[bytes]) -> None:
        self.tasks: dict[int, _Task] = {}
        self.is_shared = is_shared
        self.is_ready = False
        self.is_open = True
        """Whether it takes more tasks. If not, it is stopped after its last."""
        self.pipe, other_end = Pipe()
        _pipes.add(self.pipe)
        with other_end:
            if not (pid := os.fork()):
                _run(other_end, start, is_shared, stacks)
        self.pid = pid
        self._sender = ThreadPoolExecutor(1)  # a process that hangs reads nothing, and must not hold up the pool

    def give(self, task: _Task) -> None:
        self.tasks[task.index] = task
        self._sender.submit(self.pipe.send, (task.index, task.sample))

    def cancel(self, task: _Task) -> None:
        del self.tasks[task.index]
        if self.is_shared:
            self._sender.submit(self.pipe.send, (task.index, None))

    def replies(self) -> Iterator[tuple[int, Score]]:
        while self.pipe.poll():
            index, score = self.pipe.recv()
            self.is_ready = True
            if self.tasks.pop(index, None):
                yield index, score

    def stop(self) -> int:
        """With all that it has started. Returns its exit code."""
        kill_all(self.pid, uuid.uuid4().hex)
        code = None
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(self.pid)
            process.kill()  # it may be too young to have its session
            code = process.wait()
        self._sender.shutdown(cancel_futures=True)
        self.pipe.close()
        return -signal.SIGKILL if code is None else int(code)


def _run(pipe: Connection, start: Callable[[], Function], is_shared: bool, stacks: IO[bytes]) -> NoReturn:
    """The whole life of a fork."""
    status = 1
    try:
        os.setsid()
        _pipes.add(pipe)
        offer_stack(stacks.fileno())
        function = start()
        pipe.send((None, None))
        if is_shared:
            asyncio.new_event_loop().run_until_complete(_serve_together(pipe, function))
        while True:
            index, sample = pipe.recv()
            pipe.send((index, function.score_one(sample)))
    except SystemExit as exit:
        status = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
    except Exception as error:
        if not isinstance(error, EOFError | ConnectionError):  # the pool has gone
            traceback.print_exc()
    finally:
        with suppress(Exception):
            sys.stdout.flush()
        os._exit(status)


async def _serve_together(pipe: Connection, function: Function) -> None:
    async def answer(index: int, sample: Sample) -> None:
        try:
            score = await function.score_async(sample)
            if pipe.closed:  # the function has forked, and this is its child
                os._exit(0)
            pipe.send((index, score))
        finally:
            running.pop(index, None)

    running: dict[int, asyncio.Task[None]] = {}
    has_mail = asyncio.Event()
    asyncio.get_running_loop().add_reader(pipe.fileno(), has_mail.set)
    while await has_mail.wait():
        has_mail.clear()
        while pipe.poll():
            index, sample = pipe.recv()
            if sample:
                running[index] = asyncio.create_task(answer(index, sample))
            elif index in running:
                running[index].cancel()
