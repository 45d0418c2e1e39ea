"""Progress on standard error: a live bar in a terminal, an occasional plain line in a log file."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from datetime import timedelta

from rich.progress import BarColumn, Progress, TextColumn

from ratchet.terminal import console

SECONDS_BETWEEN_LINES = 15

log = logging.getLogger(__name__)
_listeners: list[Callable[[int], None]] = []
_own_listeners: ContextVar[list[Callable[[int], None]]] = ContextVar("listeners", default=_listeners)
watchers: list[Callable[[str, float], None]] = []
"""Each is told the label of what is being tracked, and the share of it that is done."""
pulses = 0
"""Signs of progress in this process so far."""
on_pulse: list[Callable[[], None]] = []


def pulse() -> None:
    """Show that work goes on where no row ends for a long time, as after each token. It is cheap."""
    global pulses
    pulses += 1
    for listener in on_pulse:
        listener()


def advance(rows: int = 1) -> None:
    """Report finished rows from anywhere, a worker included."""
    if listeners := _own_listeners.get():
        listeners[-1](rows)
    pulse()


@contextmanager
def listening(listener: Callable[[int], None]) -> Iterator[None]:
    (listeners := _own_listeners.get()).append(listener)
    try:
        yield
    finally:
        listeners.pop()


@contextmanager
def in_background() -> Iterator[None]:
    """For a thread that works beside the main one. Its rows are counted apart, and it leaves that one the live bar."""
    token = _own_listeners.set([])
    try:
        yield
    finally:
        _own_listeners.reset(token)


@contextmanager
def handed_on() -> Iterator[None]:
    """Around starting a thread, whose rows then go to the present listener, whichever this one listens with later."""
    token = _own_listeners.set(list(_own_listeners.get()))
    try:
        yield
    finally:
        _own_listeners.reset(token)


@contextmanager
def track(label: str, total: int | None, done: int = 0) -> Iterator[None]:
    """Show the rows that `advance` reports within this block. `done` were finished by an earlier attempt."""
    started = last_line = time.monotonic()
    rows, is_terminal = 0, console.is_terminal and _own_listeners.get() is _listeners
    columns = TextColumn(label, markup=False), BarColumn(), TextColumn("{task.description}")
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task("", total=total, completed=done)

    def show(more: int) -> None:
        nonlocal rows, last_line
        rows += more
        now = time.monotonic()
        if is_terminal:
            bar.update(task, advance=more, description=_pace(done, rows, total, now - started))
        elif now - last_line >= SECONDS_BETWEEN_LINES:
            log.info("%s  %s", label, _pace(done, rows, total, now - started))
            last_line = now
        if total:
            for watcher in list(watchers):
                watcher(label, min((done + rows) / total, 1.0))

    with bar if is_terminal else nullcontext(), listening(show):
        yield


def _pace(done: int, new: int, total: int | None, seconds: float) -> str:
    rate = new / max(seconds, 1e-6)
    pace = f"{done + new:,}{'' if total is None else f'/{total:,}'} rows, {rate:,.1f}/s"
    # The rows of a batch finish together, so the first few say little about the time left.
    if total is None or not new or new < min((total - done) / 5, 256):
        return pace
    return f"{pace}, {timedelta(seconds=round(max(total - done - new, 0) / rate))} left"


def tally(counts: Mapping[str, int]) -> str:
    """Counts by reason in words, the largest first: `12 cut_off, 3 duplicate`."""
    return ", ".join(f"{count:,} {reason}" for reason, count in sorted(counts.items(), key=lambda item: -item[1]))
