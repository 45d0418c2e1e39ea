"""Processes and folders that cannot outlive this process, even if it is killed with SIGKILL.

A shell waits on a pipe that only this process holds open, and cleans up when the pipe closes. Unlike a thread in the
child, it works while the child is stuck in C code; unlike PR_SET_PDEATHSIG, it reaches grandchildren and runs on macOS.
"""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil


def _when_we_end(script: str, argument: str) -> subprocess.Popen[bytes]:
    # In a subshell, because a Ray actor kills its own children as it ends, and leaves theirs.
    # Slurm sends SIGTERM to every process of a job, before there is anything to clean up.
    command = ["/bin/sh", "-c", f"trap '' TERM; (read _; {script}); exit", "ratchet-tether", argument]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True)


class TetheredProcess:
    """A command in a process group of its own, so that Ctrl-C reaches only us and `stop` reaches all of it."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options)
        self._tether = _when_we_end('kill -s KILL -- "-$1"', str(self.process.pid))

    def kill(self) -> None:
        """Without waiting, and from any thread."""
        if self._tether.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def stop(self) -> None:
        if self._tether.returncode is None:
            family = []
            with suppress(psutil.Error):
                family = (
                    psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else []
                )
            self.kill()
            self._tether.communicate()
            self.process.wait()
            # A GPU's memory is free only when the last of them has gone.
            deadline = time.monotonic() + 10
            while any(map(is_running, family)) and time.monotonic() < deadline:
                time.sleep(0.01)


def is_running(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def scratch_folder(parent: str | None = None) -> Iterator[Path]:
    """A temporary folder, by default under TMPDIR."""
    folder = tempfile.mkdtemp(prefix="ratchet-", dir=parent)
    # The second try is for a worker that added a file in the moment before it died.
    tether = _when_we_end('rm -rf -- "$1" || rm -rf -- "$1"', folder)
    try:
        yield Path(folder)
    finally:
        tether.communicate()
