"""Workers' processes that start before they are needed, so that they import torch while Prefect starts."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ratchet.workers.processes import LocalProcesses

_waiting: dict[str, tuple[object, LocalProcesses]] = {}


@contextmanager
def started(role: str, module: str, ranks: int, environment: Mapping[str, str]) -> Iterator[None]:
    """They import `module` and wait. Unless `launch` has taken them, they end with this block."""
    own = _waiting[role] = _conditions(ranks, environment), LocalProcesses(ranks, environment, module)
    try:
        yield
    finally:
        if _waiting.get(role) is own:
            _waiting.pop(role)[1].stop()


def launch(role: str, ranks: int, environment: Mapping[str, str]) -> LocalProcesses:
    """Those that wait for the role, if they are just as new ones would be."""
    if found := _waiting.pop(role, None):
        conditions, processes = found
        if conditions == _conditions(ranks, environment):
            return processes
        processes.stop()
    return LocalProcesses(ranks, environment)


def _conditions(ranks: int, environment: Mapping[str, str]) -> object:
    return ranks, {**os.environ, **environment}, Path.cwd()
