"""Processes and folders that cannot outlive this process, even if it is killed with SIGKILL.

A shell waits on a pipe that only this process holds open, and cleans up when the pipe closes. Unlike a thread in the
child, it works while the child is stuck in C code; unlike PR_SET_PDEATHSIG, it reaches grandchildren and runs on macOS.
"""

import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from ratchet.workers import descendants

# The group is suspended at once, since Python takes a moment to start. The last step is for a Python that cannot.
_KILL = 'kill -s STOP -- "-$1"; "$3" -P -m ratchet.workers.descendants "$1" "$2"; kill -s KILL -- "-$1"'


def _when_we_end(script: str, *arguments: str) -> subprocess.Popen[bytes]:
    """The reaper: a shell that runs `script` when this process ends. A line on its input dismisses it."""
    # In a subshell, because a Ray actor kills its own children as it ends, and leaves theirs.
    # Slurm sends SIGTERM to every process of a job, before there is anything to clean up.
    return subprocess.Popen(
        ["/bin/sh", "-c", f"trap '' TERM; (read _ && exit; {script}); exit", "ratchet-reaper", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {descendants.MARK: descendants.SPARED},
        start_new_session=True,
    )


class OwnedProcess:
    """A command in a session of its own, so that Ctrl-C reaches only us. `stop` reaches all that it has started."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str] | None = None, **options: Any) -> None:
        self._mark = uuid.uuid4().hex
        env = {**(os.environ if env is None else env), descendants.MARK: self._mark}
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=env, start_new_session=True, **options)
        self._reaper = _when_we_end(_KILL, str(self.process.pid), self._mark, sys.executable)

    def kill(self) -> list[psutil.Process]:
        """Without waiting, and from any thread. Returns those that were killed."""
        return descendants.kill_all(self.process.pid, self._mark) if self._reaper.returncode is None else []

    def stop(self) -> None:
        if self._reaper.returncode is None:
            family = []  # with its own reapers, which are not killed
            with suppress(psutil.Error):
                family = (
                    psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else []
                )
            family += self.kill()
            self._reaper.communicate(b"\n")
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
    reaper = _when_we_end('rm -rf -- "$1" || rm -rf -- "$1"', folder)
    try:
        yield Path(folder)
    finally:
        reaper.communicate()
