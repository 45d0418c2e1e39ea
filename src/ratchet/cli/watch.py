"""`ratchet status --watch`: the status, a line for each stage as it ends, and the status at the end."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext

from rich.live import Live
from rich.text import Text

from ratchet.cli.show import line
from ratchet.report import words
from ratchet.report.status import Status
from ratchet.report.text import one_line
from ratchet.terminal import console


def as_json(statuses: Iterator[Status]) -> None:
    for status in statuses:
        print(json.dumps(status), flush=True)


def as_text(statuses: Iterator[Status], show: Callable[[Status], None]) -> None:
    """Nothing is redrawn but one line of progress, and that only on a terminal."""
    show(status := next(statuses))
    if status["state"] != "running":
        return
    line("\nWatching. Ctrl-C stops only this command.")
    told = set(_stages(status, "complete", "skipped"))
    is_drawn = console.is_terminal and sys.stdout.isatty()
    while status["state"] == "running":
        sys.stdout.flush()
        doing = Text(list(_stages(status, "partial").values() or [""])[-1], no_wrap=True, overflow="ellipsis")
        with Live(doing, console=console, transient=True, auto_refresh=False) if is_drawn else nullcontext():
            status = next(statuses)
        for place, text in _stages(status, "complete", "skipped").items():
            if place not in told:
                line(f"{time.strftime('%H:%M:%S')}  {text}")
            told.add(place)
    line()
    show(status)


def _stages(status: Status, *states: str) -> dict[tuple[str, int, str], str]:
    """A line for each that is in one of these states."""
    found = {}
    for run in (each for each in status.get("phases", [status]) if "iterations" in each):
        phase = f"{run['phase']}: " if "phase" in run else ""
        if run["baseline"] and "complete" in states:
            found[phase, 0, "evaluate"] = f"{phase}starting model: {words.figures_line(run['baseline'])}"
        for each in run["iterations"]:
            for name, stage in each["stages"].items():
                if stage["state"] in states and (stage["state"], name) != ("skipped", "evaluate"):
                    text = f"{phase}iteration {each['index']} {name}: {words.stage_line(each, name)}"
                    found[phase, each["index"], name] = one_line(text)
    return found
