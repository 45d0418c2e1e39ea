import base64
import re
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import pytest

from ratchet.report import charts
from ratchet.store.entries import Snapshot
from ratchet.store.tables import to_parquet
from tests.report.stored import improving, store_run

MARKUP = '<script>alert(1)</script><img src="//host/x"> $\\x$ {{ 7 * 7 }} \x1b[31m\u202e'
SPELT_OUT = MARKUP.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")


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


def test_a_report_has_the_figures_shows_markup_as_text_and_loads_nothing(cli):
    def held_out(iteration, number):
        right = 0 < number < 2 + 2 * iteration if iteration else number < 2
        cut_off = {"finish_reason": "length"} if not iteration and number > 5 else {}
        return {"reward": float(right), "response": f"{MARKUP} {'<' * 200_000} end of {iteration}", **cut_off}

    def sampled(iteration, number, k):
        return improving(iteration, number, k) if number else {"reward": 0.0}

    store_run(held_out=held_out, sampled=sampled, source=MARKUP, prompt=MARKUP, ending=("failed", f"Broke: {MARKUP}"))
    assert cli("report", "demo", "-o", "new/demo.html").out == "Wrote new/demo.html\n"
    page = Page("new/demo.html")
    for words in (
        "Held-out reward 0.250 → 0.875",
        "6 better than the starting model, 1 worse and 1 the same. In 2 of the better ones",
        "Trained on 276 96% Dropped: all answers to its prompt scored the same tied 12 4% Asked for 288",
        "train 3,000 33 90.0 s",
        "generate 5,760",
        f"The run failed Broke: {SPELT_OUT}",
        f"{SPELT_OUT}:0 · expected: 2 {SPELT_OUT} 0 Before · reward 1 · 20 tokens {SPELT_OUT}",
        "end of 0 After iteration 3 · reward 0",
    ):
        assert words in page.text
    assert not page.tags["script"] and not re.search("[\x1b\u202e]|/home/me|No warnings", page.text)
    assert page.tags["img"] == 8 and all(link.startswith(("#", "data:image/svg+xml")) for link in page.links)
    assert Path("new/demo.html").stat().st_size < 1_000_000


def test_runs_in_any_state_stand_side_by_side(cli):
    store_run("good", overrides=["train.learning_rate=0.5"], entropy=(1,))
    store_run("other-data", source="words", entropy=(1, None), ending=None)
    store_run("stuck", sampled=lambda *_: {"unscored": "crash"}, ending=("stalled", "There is nothing to train on."))
    store_run("empty", held_out=None, entropy=(), ending=("interrupted", None))
    cli("report", "good", "other-data", "stuck", "empty", "-o", "all.html")
    text = Page("all.html").text
    for words in (
        "train.learning_rate 0.5 1e-05 1e-05 1e-05",
        "differ between (good, stuck, empty) and (other-data).",
        "other-data is still running",
        "Not yet selected from 96 50%",
        "stuck: The run stalled",
        "stuck: Many answers are unscored",
        "empty was interrupted",
    ):
        assert words in text
    assert "train.batch_size" not in text and "good: Few" not in text

    cli("report", "empty", "-o", "empty.html")
    assert "Nothing has been evaluated yet" in Page("empty.html").text


def test_sources_unscored_checkpoints_and_the_steps_before_a_crash_are_shown(cli):
    def held_out(iteration, number):
        scored = {"reward": 1.0} if iteration and number % 2 else {"unscored": "crash"}
        return scored | {"source": "odd" if number % 2 else "even"}

    overrides = ["evaluate.pass_at=[1]", "evaluate.n=2", "evaluate.majority=true"]
    journal = store_run(overrides=overrides, held_out=held_out, entropy=(1, None), ending=None)
    steps = journal.folder.write("steps.parquet", to_parquet([{"loss": float("inf"), "tokens": 7}]))
    journal.append(Snapshot(iteration=2, steps=3, steps_file=steps, resume_state=[]), "writer")
    cli("report", "demo", "-o", "demo.html")
    text = Page("demo.html").text
    for words in ("pass@1 Majority", "odd start - (4 unscored)", "best 1.000", "train 1,007", "No held-out prompt has"):
        assert words in text
    cli("export", "demo", "--to", "out")
    assert "| Held-out: odd | This | 4 | 1.000 |" in Path("out/README.md").read_text()


def test_a_plot_does_not_grow_with_its_data():
    def size(image):
        return len(base64.b64decode(image.partition(",")[2]))

    values = [(index * 7919) % 1009 / 1009 for index in range(50_000)]
    assert size(charts.lines([charts.Line("red", range(50_000), values)], "step")) < 20_000
    assert size(charts.histogram([("red", Counter(values))], "reward")) < 20_000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("demo -o demo.yaml", "ends in .html"),
        ("demo -o runs/demo/journal/000001.json/a.html", "is not a folder"),
        ("demo demo -o a.html", "given twice"),
        ("demo dmeo -o a.html", "Did you mean 'demo'?"),
        ("demo 1 2 3 4 5 6 7 8 -o a.html", "room for 8 runs, not 9"),
    ],
)
def test_a_bad_request_is_refused_and_writes_nothing(cli, arguments, message):
    for name in ("demo", *filter(str.isdigit, arguments.split())):
        store_run(name, held_out=None, entropy=())
    assert message in cli("report", *arguments.split(), code=2).err
    assert [path.name for path in Path().iterdir()] == ["runs"]
