"""The first Python in a sandbox. It reads a job from its standard input, takes on the job's limits, and runs it.

Its text is passed to `python -c`, so it imports nothing of Ratchet's. Every program pays for what it does import.
"""

from __future__ import annotations

import json
import os
import resource
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

READY = b"\0ready\n"
"""Sent before a job runs. Without it, whatever went wrong was not the program's doing."""
SIZE_DIGITS = 16
"""A job's size in bytes comes before it."""


def read(size: int) -> bytearray:
    """And no more, since another sandbox may already have written behind it."""
    got = bytearray()
    while len(got) < size and (chunk := os.read(0, min(size - len(got), 2**16))):
        got += chunk
    return got


def reap() -> None:
    """The sandbox's first process waits for all others, and its end is theirs. Only its child returns.

    bubblewrap's own would be left as an orphan, and in a container without an init they would pile up.
    """
    if child := os.fork():
        while (ended := os.wait())[0] != child:
            pass
        code = os.waitstatus_to_exitcode(ended[1])
        os._exit(code if code >= 0 else 128 - code)


def confine(job: dict[str, Any]) -> None:
    if job["user"] is not None:  # the kernel does not count root's processes
        os.setgroups([])
        os.setgid(job["user"])
        os.setuid(job["user"])
    if "stdin" in job:  # a file, since programs ask for its size; and before the limit on the size of files
        with open("stdin", "w", encoding="utf-8", errors="replace", newline="") as file:  # noqa: PTH123
            file.write(job["stdin"])
        os.dup2(os.open("stdin", os.O_RDONLY), 0)
        sys.stdin = sys.__stdin__ = open(0, encoding="utf-8", closefd=False)  # type: ignore[misc]  # noqa: SIM115
    os.closerange(3, 2**16)  # whatever the wrapper has left open
    for name, most in job["limits"].items():
        hard = resource.getrlimit(getattr(resource, name))[1]
        most = most if hard == resource.RLIM_INFINITY else min(most, hard)
        resource.setrlimit(getattr(resource, name), (most, most))
    os.mkdir("work")  # noqa: PTH102
    os.chdir("work")
    os.environ.clear()
    os.environ.update(job["environment"], HOME=os.getcwd(), TMPDIR=os.getcwd())  # noqa: PTH109
    sys.path[:] = [path for path in sys.path if path] + job["path"]
    sys.argv[:] = ["program.py"]


def load(modules: dict[str, str]) -> Any:
    """Returns the last."""
    for name, source in modules.items():
        sys.modules[name] = module = type(sys)(name)
        exec(compile(source, name, "exec", dont_inherit=True), vars(module))
    return module


if __name__ == "__main__":
    if os.getpid() == 1:
        reap()
    job = json.loads(read(int(read(SIZE_DIGITS))))
    confine(job)
    main = load(job["modules"]).main
    os.write(2, READY)
    main(**job["arguments"])
