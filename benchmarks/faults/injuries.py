"""The faults. Each is given the run, and returns how to inflict it now, or None if its victim is not there."""

import errno
import random
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from benchmarks.faults.subject import Subject

SECONDS_OF_OUTAGE = 60

Strike = Callable[[], object]


def _victims(subject: Subject, who: str) -> list[psutil.Process]:
    if who == "flow":
        return list(subject.flows)
    if who == "prefect" and not subject.scenario.own_server:
        server = subject.site.prefect.process
        return [psutil.Process(server.pid)] if server.poll() is None else []
    found = []
    for process in subject.family():
        with suppress(psutil.Error):
            command = " ".join(process.cmdline())
            if "ratchet.workers.child" in command:
                is_heavy = "libtorch" in Path(f"/proc/{process.pid}/maps").read_text()
                role = "sampler" if process.children() else "trainer" if is_heavy else "reward"
            else:
                role = "prefect" if "ratchet.flows.application" in command else "vllm" if _is_vllm(command) else None
            found += [process] if role == who and process.status() != psutil.STATUS_STOPPED else []
    return found


def _is_vllm(command: str) -> bool:
    """Its HTTP server, its engine or that one's worker."""
    return "vllm serve" in command or command.startswith("VLLM::")


def _signalled(sent: signal.Signals, who: str, subject: Subject, chance: random.Random) -> Strike | None:
    victims = _victims(subject, who)
    return partial(chance.choice(victims).send_signal, sent) if victims else None


def _outage(fault: str, subject: Subject, chance: random.Random) -> Strike | None:
    def strike() -> None:
        subject.proxy.set(fault)
        timer = threading.Timer(SECONDS_OF_OUTAGE, subject.proxy.set, [None])
        timer.daemon = True
        timer.start()

    return None if subject.proxy.fault else strike


def _full_disk(subject: Subject, chance: random.Random) -> Strike | None:
    [flow] = subject.flows
    filler = Path(f"/proc/{flow.pid}/root{subject.scratch}/filler")

    def strike() -> None:
        try:
            with filler.open("wb", buffering=0) as file:
                for _ in range(100):  # more than the small disk holds
                    file.write(bytes(2**20))
        except (FileNotFoundError, ProcessLookupError):  # it is ending, from the fault before
            raise psutil.NoSuchProcess(flow.pid) from None
        except OSError as error:
            if error.errno == errno.ENOSPC:
                return
            raise
        raise RuntimeError("The scratch disk did not fill up.")

    # A disk that is full from the start is passed over by tempfile, which takes the next folder on its list.
    return strike if any(filler.parent.glob("ratchet-*")) and not filler.exists() else None


WORKERS = ["trainer", "reward", "vllm"]
FAULTS: dict[str, Callable[[Subject, random.Random], Strike | None]] = {
    **{f"kill {who}": partial(_signalled, signal.SIGKILL, who) for who in ["flow", "prefect", *WORKERS]},
    **{f"freeze {who}": partial(_signalled, signal.SIGSTOP, who) for who in WORKERS},
    **{f"s3 {fault}": partial(_outage, fault) for fault in ["unreachable", "slow", "503"]},
    "fill scratch": _full_disk,
}
