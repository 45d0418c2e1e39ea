"""What a reader finds in a report or a model card."""

from collections import Counter
from html.parser import HTMLParser
from pathlib import Path
from tempfile import mkdtemp
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

from ratchet import open_run
from ratchet.history.state import State
from ratchet.tasks import artifacts
from ratchet.tasks.artifacts import publish


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.parts = Counter(), [], []
        self.feed(Path(path).read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self.parts).split())

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.parts.append(data)


def report(*names):
    """The page's text. Plots would take most of the time."""
    first, *others = (open_run(each) if isinstance(each, str) else each for each in names)
    with patch.multiple("ratchet.report.charts", **dict.fromkeys(["reward", "lines", "histogram"], _no_plot)):
        first.report("page.html", *others)
    return Page("page.html").text


def card(name, iteration=None):
    folder = Path(mkdtemp(dir="."), "model")
    open_run(name).export(folder, iteration)
    return (folder / "README.md").read_text()


def published(journal, iteration, stage="evaluate"):
    """A mock with the calls that Prefect would get. Events are those of its `emit`."""
    prefect, state = MagicMock(), State().apply(journal.entries)
    driver = SimpleNamespace(recipe=SimpleNamespace(name="demo"), state=state, folder=journal.folder)
    with (
        patch.multiple(artifacts, artifacts=prefect, emit_event=prefect.emit),
        patch("ratchet.report.charts.reward", _no_plot),
    ):
        publish(driver, iteration, stage)
    return prefect


def _no_plot(*_, **__):
    return "plot"
