"""Watches running programs from outside, for the limits that the kernel keeps only for one process at a time."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Literal

import psutil

from ratchet.recipe.sandbox import SandboxSettings

Limit = Literal["time", "memory", "processes", "output"]

BETWEEN_LOOKS = 0.2
PATIENCE = 20
"""A program that is kept waiting for a processor ends after this many times its time limit."""
_OF_THE_WRAPPER = 2
"""bubblewrap's process, and the sandbox's first."""
_WAITS_FOR_THE_MACHINE = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)


class Meter:
    """A program is charged for its processor time and its sleep, and not for the time that others take from it.

    Two that talk to each other are charged apart, and neither for waiting while the other works.
    """

    def __init__(self, settings: SandboxSettings, pids: Sequence[int]) -> None:
        self._settings = settings
        self._used, self._charged = dict.fromkeys(pids, 0.0), dict.fromkeys(pids, 0.0)

    @property
    def seconds(self) -> float:
        return max(self._charged.values())

    def look(self) -> Limit | None:
        """Adds to `seconds`, by looks and not by the clock, so that a job that was suspended loses nothing."""
        used, awake, passed = dict.fromkeys(self._used, 0.0), set(), None
        for pid in used:
            memory = threads = 0
            for process in _family(pid):
                with suppress(psutil.Error), process.oneshot():
                    used[pid] += sum(process.cpu_times()[:4])
                    memory += process.memory_info().rss
                    threads += process.num_threads()
                    if pid not in awake and any(each.status() in _WAITS_FOR_THE_MACHINE for each in _threads(process)):
                        awake.add(pid)
            passed = passed or self._passed(memory, threads)
        for pid, before in self._used.items():
            waited = BETWEEN_LOOKS * (pid in awake) / PATIENCE if awake else BETWEEN_LOOKS
            self._charged[pid] += max(used[pid] - before, waited)
            self._used[pid] = max(used[pid], before)
        return passed

    def _passed(self, memory: int, threads: int) -> Limit | None:
        if memory > self._settings.memory_mb * 2**20:
            return "memory"
        return "processes" if threads > self._settings.processes + _OF_THE_WRAPPER else None


def _family(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    return []


def _threads(process: psutil.Process) -> Iterable[psutil.Process]:
    """On Linux a process's status is that of its first thread, and each thread can be asked as a process."""
    return (psutil.Process(thread.id) for thread in process.threads()) if psutil.LINUX else [process]
