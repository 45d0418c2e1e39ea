"""Watching real processes."""

import os
import socket
import time

import pytest

from ratchet.workers.lifetime import is_running


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def running(processes):
    return [process for process in processes if is_running(process)]


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


def unavailable(reason):
    """In CI a missing service is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def workers(parent):
    return [child for child in running(parent.children()) if "ratchet.workers.child" in child.cmdline()]
