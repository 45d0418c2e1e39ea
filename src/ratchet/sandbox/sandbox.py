"""Runs a program in a sandbox, or two that talk to each other, and says how each ended."""

import inspect
import json
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from select import PIPE_BUF
from types import ModuleType
from typing import IO, Any

from ratchet.errors import InputError, RatchetError
from ratchet.recipe.sandbox import SandboxSettings
from ratchet.sandbox import script
from ratchet.sandbox.launcher import READY, SIZE_DIGITS
from ratchet.sandbox.meter import BETWEEN_LOOKS, Limit, Meter
from ratchet.sandbox.wrappers import ENVIRONMENT, Bubblewrap, pipe, wrapper_for

_START_SECONDS = 60
_source_of = cache(inspect.getsource)


class SandboxFault(RatchetError):
    """The sandbox failed, so nothing is known of the program."""


@dataclass(frozen=True)
class Job:
    """A call of `main` in the last of some modules. They import only the standard library and each other."""

    modules: Sequence[ModuleType]
    arguments: dict[str, Any]
    stdin: str | None = None


@dataclass(frozen=True)
class Ending:
    exit_code: int
    stdout: str
    stderr: str
    limit: Limit | None
    """The one at which it was stopped. Where the kernel refuses it more of something, it gets an error instead."""


class Sandbox:
    """Each call makes a new one. Any number of threads may call at once."""

    def __init__(self, settings: SandboxSettings) -> None:
        """Refuses a machine on which none can be made."""
        self.settings, self._wrapper = settings, wrapper_for(settings)
        try:
            said = self.run("import math; math.prod([6, 7])", _START_SECONDS, echo=True)
        except SandboxFault as fault:
            raise InputError(f"{fault}{self._wrapper.advice}") from None
        if said.stdout != "42\n":
            raise InputError(
                f"Python does not work in the sandbox, and printed {(said.stdout + said.stderr)[-300:]!r}. Under "
                "bubblewrap as root, its files must be readable by every user."
            )

    def run(self, source: str, timeout: float, stdin: str = "", echo: bool = False) -> Ending:
        """With `echo`, the value of a last line that is an expression is printed."""
        with self._cleaned_up() as stack:
            job = Job([script], {"source": source, "echo": echo}, stdin)
            reading, writing = pipe(stack)
            guest = self._start(stack, job, timeout, reading, subprocess.PIPE, writing)
            reading.close()
            return self._attend([guest], timeout)

    def run_pair(self, first: Job, second: Job, timeout: float) -> Ending:
        """Each in a sandbox of its own, with its output as the other's input. The second must be the first to write.

        Each has the time limit, and both end with the first, whose ending this is.
        """
        with self._cleaned_up() as stack:
            (first_reads, to_first), (second_reads, to_second) = pipe(stack), pipe(stack)
            guests = [
                self._start(stack, first, timeout, first_reads, to_second, to_first),
                self._start(stack, second, timeout, second_reads, to_first, to_second),
            ]
            first_reads.close()
            second_reads.close()
            return self._attend(guests, timeout)

    @contextmanager
    def _cleaned_up(self) -> Iterator[ExitStack]:
        try:
            with ExitStack() as stack:
                yield stack
        except OSError as error:
            raise SandboxFault(f"The sandbox could not be started: {error}.") from error

    def _start(
        self, stack: ExitStack, job: Job, timeout: float, stdin: IO[bytes], stdout: IO[bytes] | int, inbox: IO[bytes]
    ) -> "_Guest":
        message = {
            "modules": {module.__name__: _source_of(module) for module in job.modules},
            "arguments": job.arguments,
            "limits": self._limits(timeout),
            "user": self._wrapper.user,
            "path": self._wrapper.path,
            "environment": ENVIRONMENT,
        } | ({} if job.stdin is None else {"stdin": job.stdin})
        spare = len((job.stdin or "").encode(errors="replace"))
        process, first_inside = self._wrapper.start(stack, spare, stdin=stdin, stdout=stdout, stderr=subprocess.PIPE)
        guest = _Guest(stack.enter_context(process), first_inside, inbox, json.dumps(message).encode())
        stack.callback(guest.kill)
        return guest

    def _limits(self, timeout: float) -> dict[str, int]:
        settings = self.settings
        # The meter keeps the time. This ends a program that has outlived Ratchet.
        limits = {"RLIMIT_CPU": int(2 * timeout) + 5, "RLIMIT_CORE": 0, "RLIMIT_NOFILE": 256}
        limits["RLIMIT_FSIZE"] = settings.disk_mb * 2**20
        if os.uname().sysname == "Linux":
            limits |= {"RLIMIT_AS": settings.memory_mb * 2**20, "RLIMIT_STACK": 2**26}  # for deep recursion
        if self._wrapper.counts_processes:  # the sandbox's first process counts, if it is the same user's
            limits["RLIMIT_NPROC"] = settings.processes + (self._wrapper.user is None)
        return limits

    def _attend(self, guests: list["_Guest"], timeout: float) -> Ending:
        limit = _Attendant(guests, self.settings).wait(timeout)
        for guest in guests:
            # No program can signal the process that we started, which is outside its namespace.
            if isinstance(self._wrapper, Bubblewrap) and (code := guest.process.poll() or 0) < 0:
                raise SandboxFault(f"The sandbox was ended from outside, by {signal.Signals(-code).name}.")
            guest.kill()
        for guest in guests:
            if not guest.is_ready:
                said = guest.stderr.decode(errors="replace").strip().splitlines() or ["it gave no reason"]
                raise SandboxFault(f"The sandbox did not start: {said[-1].rstrip('.'):.300}.")
        first = guests[0]
        stdout, stderr = (each.decode(errors="replace") for each in (first.stdout, first.stderr.partition(READY)[2]))
        return Ending(first.process.returncode, stdout, stderr, limit)


class _Guest:
    def __init__(
        self, process: subprocess.Popen[bytes], first_inside: int | None, inbox: IO[bytes], job: bytes
    ) -> None:
        self.process, self.inbox, self.unsent = process, inbox, memoryview(b"%*d%b" % (SIZE_DIGITS, len(job), job))
        self.stdout, self.stderr = bytearray(), bytearray()
        self._first_inside, self._is_killed = first_inside, False

    @property
    def is_ready(self) -> bool:
        return READY in self.stderr

    def kill(self) -> None:
        if not self._is_killed:
            with suppress(ProcessLookupError, PermissionError):
                if self._first_inside is None:
                    os.killpg(self.process.pid, signal.SIGKILL)
                elif self.process.poll() is None:  # bubblewrap then reaps it, and ends
                    os.kill(self._first_inside, signal.SIGKILL)
            self.process.wait()
        self._is_killed = True


class _Attendant:
    """Sends the jobs, one after the other, and gathers what is printed until the first guest ends."""

    def __init__(self, guests: list[_Guest], settings: SandboxSettings) -> None:
        self._guests, self._unserved = guests, list(guests)
        self._most_bytes = settings.output_mb * 2**20
        self._meter = Meter(settings, [guest.process.pid for guest in guests])
        self._selector = selectors.PollSelector()
        self._selector.register(guests[0].inbox, selectors.EVENT_WRITE)
        for guest in guests:
            for stream, kept in ((guest.process.stdout, guest.stdout), (guest.process.stderr, guest.stderr)):
                if stream:
                    self._selector.register(stream, selectors.EVENT_READ, kept)

    def wait(self, timeout: float) -> Limit | None:
        first, next_look, started_at = self._guests[0], time.monotonic() + BETWEEN_LOOKS, None
        while True:
            has_ended = first.process.poll() is not None
            has_news = self._exchange(0 if has_ended else max(next_look - time.monotonic(), 0))
            if any(len(guest.stdout) + len(guest.stderr) > self._most_bytes for guest in self._guests):
                return "output"
            if has_ended and not has_news:
                return None
            if started_at is None and all(guest.is_ready for guest in self._guests):
                started_at = self._meter.seconds
            if time.monotonic() >= next_look:
                if limit := self._meter.look():
                    return limit
                if self._meter.seconds > (_START_SECONDS if started_at is None else started_at + timeout):
                    return "time"
                next_look = time.monotonic() + BETWEEN_LOOKS

    def _exchange(self, seconds: float) -> bool:
        first = self._guests[0].process
        if seconds and not any(key.fileobj is first.stderr for key in self._selector.get_map().values()):
            seconds = min(seconds, 0.002)  # it is ending, and no event will say when it has
        events = self._selector.select(seconds)
        for key, _ in events:
            if key.data is None:
                self._send()
            elif chunk := os.read(key.fd, 2**16):
                key.data.extend(chunk)
            else:
                self._selector.unregister(key.fileobj)
        return bool(events)

    def _send(self) -> None:
        """No more than a pipe that is ready surely takes. It cannot be made non-blocking, since a guest shares it."""
        guest = self._unserved[0]
        try:
            guest.unsent = guest.unsent[os.write(guest.inbox.fileno(), guest.unsent[:PIPE_BUF]) :]
        except BrokenPipeError:
            guest.unsent = guest.unsent[:0]
        if not guest.unsent:
            self._selector.unregister(self._unserved.pop(0).inbox)
            guest.inbox.close()
            for following in self._unserved[:1]:
                self._selector.register(following.inbox, selectors.EVENT_WRITE)
