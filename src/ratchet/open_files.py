"""Each request in flight holds a socket, and most systems let a process open only 1,024 files unless it asks."""

import logging
import resource
from contextlib import suppress

import psutil

log = logging.getLogger(__name__)

_SPARE = 128
"""For the files that are opened beside the connections."""


def connections_that_fit(each: int, setting: str, servers: int = 1) -> int:
    """Raise this process's limit to allow `each` connections to every server. Returns how many it allows."""
    in_use = psutil.Process().num_fds() + _SPARE
    wanted = in_use + 2 * each * servers  # a request may also be reading an image, or looking up a name
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return each
    with suppress(ValueError, OSError):  # macOS has a ceiling below its hard limit
        raised = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    room = max((soft - in_use) // servers, 1)
    if room < each:
        log.warning(
            "This process may open only %d files, so %s is lowered from %d to %d. "
            "To keep it, raise the hard limit (ulimit -n) to %d.",
            *(soft, setting, each, room, wanted),
        )
    return min(room, each)
