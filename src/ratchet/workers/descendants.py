"""Ends all that a command has started, including what has left its process group.

A process is the command's if it has the command's mark in its environment, or if its parent or the leader of its
session is the command's. No other is touched. A reaper runs this as a program when the command's owner has died.
"""

import os
import signal
import sys
from contextlib import suppress

import psutil

MARK = "RATCHET_TETHER"
"""The variable that holds a command's random mark."""
SPARED = "spared"
"""The mark of a reaper, which has its own cleaning up to do, and then ends by itself."""


def kill_all(session: int, mark: str) -> list[psutil.Process]:
    """Each is suspended when it is found, so that it can neither start another nor orphan one by dying."""
    found: set[psutil.Process] = set()
    try:
        while new := _find(session, mark) - found:
            found |= new
            _send(new, signal.SIGSTOP)
    finally:
        _send(found, signal.SIGKILL)
    return list(found)


def _find(session: int, mark: str) -> set[psutil.Process]:
    others: dict[psutil.Process, set[int]] = {}  # with the ids of each one's parent and session leader
    found: set[psutil.Process] = set()
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process, its_mark = psutil.Process(pid), None
            with suppress(psutil.AccessDenied):
                its_mark = process.environ().get(MARK)
            if its_mark == mark:
                found.add(process)
            elif its_mark != SPARED:
                others[process] = {process.ppid(), os.getsid(pid)}
    ours = {session, *(each.pid for each in found)}
    while new := {each for each, above in others.items() if above & ours} - found:
        found |= new
        ours.update(each.pid for each in new)
    return found


def _send(processes: set[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.Error):  # psutil sees to it that the id has not passed to another process
            process.send_signal(number)


if __name__ == "__main__":
    kill_all(int(sys.argv[1]), sys.argv[2])
