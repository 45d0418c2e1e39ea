"""This machine's memory, or that of the container that this process is in."""

from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_VERSIONS = [("memory.max", "memory.stat", "anon"), ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss")]


def total_bytes() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _containers())])


def available_bytes() -> int:
    """Cached files count as free, since the system gives them up."""
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _containers())])


def _containers() -> list[tuple[int, int]]:
    found = []
    for limit, statistics, used in _VERSIONS:
        with suppress(OSError, ValueError, KeyError):  # there is no such file, or the limit is "max"
            counts = dict(line.split() for line in (_CGROUP / statistics).read_text().splitlines())
            found.append((int((_CGROUP / limit).read_text()), int(counts[used])))
    return found
