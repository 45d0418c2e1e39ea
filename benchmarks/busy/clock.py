"""An event loop whose time passes as Ratchet computes, and jumps ahead when Ratchet only waits.

A plain time scale would magnify the driver's own work, and a busy machine would stretch it. Here a second of CPU time
costs one second, as if all of Ratchet's processes had a single core between them. It needs Linux.
"""

import asyncio
import os
import selectors
import time
from contextlib import suppress
from io import FileIO

import psutil

_GLANCE = 0.01


class Clock(selectors.DefaultSelector):
    def __init__(self):
        super().__init__()
        self.now = self.computed = 0.0
        self.flow = None
        self.requests_to_store = 0
        """Time stands still for them, since their latency is modelled."""
        self._counts, self._used, self._listed = {}, {}, 0.0

    def select(self, timeout=None):
        due = None if timeout is None else self.now + timeout
        wait = 0 if timeout == 0 else _GLANCE / 20
        while True:
            events, has_computed = super().select(wait), self._add_cpu_time()
            if events or (due is not None and self.now >= due):
                return events
            is_idle = not (due is None or has_computed or self.requests_to_store or self._any_runs())
            if is_idle and not self._add_cpu_time():  # or one may have woken another that was already looked at
                events = super().select(0)
                self.now = self.now if events else due
                return events
            wait = _GLANCE if has_computed else _GLANCE / 5

    def _add_cpu_time(self):
        if self.flow and time.monotonic() - self._listed > 2:
            self._list_processes()
        has_computed = False
        for pid, counts in self._counts.items():
            with suppress(OSError):
                used = time.clock_gettime(~pid << 3 | 2)  # as clock_getcpuclockid gives it
                more, self._used[pid] = used - self._used.get(pid, 0), used
                has_computed |= more > 0
                self.now += more * counts
                self.computed += more * counts
        return has_computed

    def _list_processes(self):
        """Prefect's server and the ranks after the first work beside the rest, so they are waited for at no cost."""
        self._counts, self._listed = {self.flow: True}, time.monotonic()
        with suppress(psutil.Error):
            for child in psutil.Process(self.flow).children():
                with suppress(psutil.Error):
                    if child.name().startswith("python"):
                        is_beside = "uvicorn" in child.cmdline() or child.environ().get("RANK", "0") != "0"
                        self._counts[child.pid] = not is_beside

    def _any_runs(self):
        for pid in self._counts:
            with suppress(OSError):
                for thread in list(os.scandir(f"/proc/{pid}/task")):
                    with suppress(OSError), FileIO(f"{thread.path}/stat") as file:
                        if file.read(64).rpartition(b") ")[2][:1] in (b"R", b"D"):
                            return True
        return False


class Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.clock = Clock()
        super().__init__(self.clock)

    def time(self):
        return self.clock.now
