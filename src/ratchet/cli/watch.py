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
from ratchet.store.entries import ENDED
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
    told = set(_finished_stages(status))
    is_drawn = console.is_terminal and sys.stdout.isatty()
    while status["state"] == "running":
        sys.stdout.flush()
        doing = Text(progress_line(status), no_wrap=True, overflow="ellipsis")
        with Live(doing, console=console, transient=True, auto_refresh=False) if is_drawn else nullcontext():
            status = next(statuses)
        for place, text in _finished_stages(status).items():
            if place not in told:
                line(f"{time.strftime('%H:%M:%S')}  {text}")
            told.add(place)
    line()
    show(status)


def progress_line(status: Status) -> str:
    """The earliest work that is not done. Later stages may have begun, but they wait for it."""
    for phase, run in _runs(status):
        if run["state"] in ENDED:
            continue
        if not (run["baseline"] or run["iterations"]):
            return f"{phase}starting model: evaluating"
        for each in run["iterations"]:
            for name, stage in each["stages"].items():
                place = f"{phase}iteration {each['index']} {name}"
                if stage["state"] == "partial" and name != "evaluate":
                    return one_line(f"{place}, so far: {words.stage_line(each, name)}")
                if stage["state"] in ("partial", "pending"):
                    return f"{place}: under way"
    return ""


def _runs(status: Status) -> Iterator[tuple[str, Status]]:
    """Those that have begun, each with what its lines start with."""
    for run in status.get("phases", [status]):
        if "iterations" in run:
            yield f"{run['phase']}: " if "phase" in run else "", run


def _finished_stages(status: Status) -> dict[tuple[str, int, str], str]:
    found = {}
    for phase, run in _runs(status):
        if run["baseline"]:
            found[phase, 0, "evaluate"] = f"{phase}starting model: {words.figures_line(run['baseline'])}"
        for each in run["iterations"]:
            for name, stage in each["stages"].items():
                if stage["state"] == "complete" or (stage["state"] == "skipped" and name != "evaluate"):
                    text = f"{phase}iteration {each['index']} {name}: {words.stage_line(each, name)}"
                    found[phase, each["index"], name] = one_line(text)
    return found
