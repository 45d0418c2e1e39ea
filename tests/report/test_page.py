import base64
import re
from collections import Counter
from pathlib import Path

import pytest

from ratchet.history.state import State
from ratchet.report import charts
from ratchet.store.entries import Closed, Fingerprint, Snapshot
from ratchet.store.tables import to_parquet
from tests.report.reading import Page, report
from tests.report.stored import improving, mostly_right, store_run

MARKUP = '<script>alert(1)</script><img src="//host/x"> $\\x$ {{ 7 * 7 }} \x1b[31m\u202e'
SPELT_OUT = MARKUP.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")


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
        "Trained on 276 96% Dropped: all responses to its prompt scored the same tied 12 4% Asked for 288",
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
    store_run("other-data", prompt="Name", entropy=(1, None), ending=None)
    store_run("stuck", sampled=lambda *_: {"unscored": "crash"}, ending=("stalled", "There is nothing to train on."))
    store_run("empty", held_out=None, entropy=(), ending=("interrupted", None))
    cli("report", "good", "other-data", "stuck", "empty", "-o", "all.html")
    text = Page("all.html").text
    for words in (
        "good complete train.learning_rate 0.5",
        "stuck stalled train.learning_rate 1e-05 (default)",
        "What differs good other-data stuck empty held-out prompts 8 prompts",
        "other-data is still running",
        "Not yet selected from 96 50%",
        "stuck: The run stalled",
        "stuck: Many responses are unscored",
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


@pytest.mark.parametrize("scale", [1e-7, -1e-7, 1e-4, 1, 1e9])
def test_each_tick_of_a_plot_gives_its_whole_value(scale):
    image = charts.lines([charts.Line("red", [1, 2], [scale, 3 * scale])], "step")
    drawing = base64.b64decode(image.partition(",")[2]).decode().partition('id="matplotlib.axis_2"')[2]
    ticks = [float(text.replace("\N{MINUS SIGN}", "-")) for text in re.findall(r">([^<>]+)</text>", drawing)]
    assert max(ticks, key=abs) == pytest.approx(3 * scale)


def test_of_several_answers_those_are_shown_that_differ_as_the_heading_says():
    rewards = [([0, 0, 0], [0, 1, 1]), ([1, 1, 1], [1, 0, 1]), ([0, 1, 0], [1, 0, 0])]

    def held_out(iteration, number):
        return [{"reward": float(each), "response": ["WRONG", "RIGHT"][each]} for each in rewards[number][iteration]]

    store_run(overrides=["evaluate.n=3"], held_out=held_out, size=3, entropy=(1,))
    shown = re.findall(r"Better ·|Worse ·|The same ·|WRONG|RIGHT", report("demo"))
    assert shown == ["Better ·", "WRONG", "RIGHT", "Worse ·", "RIGHT", "WRONG", "The same ·", "WRONG", "WRONG"]


@pytest.mark.parametrize("table", ["samples", "eval_samples", "test_samples"])
def test_scoring_that_broke_off_is_not_listed_as_sound(table):
    journal = store_run(held_out=mostly_right, entropy=(1,), ending=None)
    [answers] = State().apply(journal.entries).shards(1, "samples")
    journal.append(answers.model_copy(update={"table": table, "start": 24, "stop": 48}), "writer")
    assert "Scoring did not finish" not in report("demo"), "it is still running"
    journal.append(Closed(state="failed", message="The judge is down."), "writer")
    text = report("demo")
    assert "Scoring did not finish 96 responses" in text and "every response got a score" not in text


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("/home/me/My Work/r.py:f raised KeyError.", "r.py:f raised KeyError."),
        ('File "/opt/my env/lib/json.py", line 3 (/tmp/x1/log)', 'File "json.py", line 3 (log)'),
        ("No room in file:///mnt/runs/demo/, or ~/cache/hub.", "No room in demo/, or hub."),
        ("https://host/v1/chat and s3://b/runs/x gave 1/2/3 </a></b>", None),
    ],
)
def test_a_failure_is_told_without_local_paths(message, shown):
    known = {"score.rewards.0": Fingerprint(location="/home/me/My Work/r.py:f", digest="0")}
    store_run(entropy=(), ending=("failed", message), fingerprints=known)
    assert f"The run failed {shown or message}" in report("demo")


def test_an_interrupted_run_says_why():
    store_run(entropy=(), ending=("interrupted", "It was told to stop."))
    assert "It was told to stop." in report("demo")
