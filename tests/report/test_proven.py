"""What the gate found is shown wherever its verdicts are, and partial figures are marked and never ranked."""

import shlex
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest

from ratchet import open_run, run_recipe
from ratchet.history.state import State
from ratchet.report import charts
from ratchet.report.overview import Overview
from ratchet.store.journal import Journal
from ratchet.store.location import open_store
from ratchet.tasks import reporting
from ratchet.track.points import History
from tests.report.reading import card, published, report
from tests.support import stand_in
from tests.support.data import write_rows

CHAT = "<b>chat"
START, LEADS, WORSE, FORGETS = (0.5, 1.0), (0.53, 1.0), (0.1, 0.98), (0.9, 0.9)
"""The shares of right responses on the task and on chat."""


@pytest.fixture
def run(stand_in_recipe, monkeypatch):
    for name, count in {"task": 200, "chat": 50}.items():
        write_rows(f"{name}.jsonl", [{"prompt": f"{name} {number}", "answer": "2"} for number in range(count)])

    def run(*checkpoints, overrides=()):
        def scored(each):
            share = [START, *checkpoints][each.weights_from][each.source == CHAT]
            number = int(each.question.split()[1]) * (2 if each.source == CHAT else 1)
            reward = float(each.source == "train" or number % 100 < round(100 * share))
            return replace(each, reward=reward, rewards={"right": reward, "wrong": 1 - reward})

        monkeypatch.setattr(stand_in.Scorer, "score", lambda _, samples, __: list(map(scored, samples)))
        settings = [
            f"evaluate.sources=[task.jsonl, {{path: chat.jsonl, name: '{CHAT}'}}]",
            f"evaluate.guards=[{{source: '{CHAT}', max_drop: 0.05}}]",
            "evaluate.gate=proven",
            f"iterations={len(checkpoints)}",
            "generate.shard_size=256",
        ]
        run_recipe(stand_in_recipe, overrides=[*settings, *overrides])
        return Journal(open_store("runs") / "demo")

    return run


def test_a_lead_that_is_not_proven_is_shown_as_that_with_a_command_that_exports_it(run, cli):
    journal = run(LEADS, WORSE)
    terminal, page, prefect = cli("status", "demo", "--store", "runs").out, report("demo"), published(journal, 1)
    more = open_run("demo").status()["iterations"][0]["gate"]["more_prompts"]
    told = (
        "Iteration 1 has the highest held-out reward, but its gain over the starting model (+0.024) is not proven. "
        f"About {more:,} more held-out prompts would settle it."
    )
    artifact, default = prefect.create_markdown_artifact.call_args.args[0], cli("export", "demo", "--to", "best").out
    for text in (terminal, page, artifact, default):
        assert told in text and "export demo --iteration 1 --to demo-1" in text
    assert "leads (+0.024, not proven)" in terminal and "iteration 1 leads, not proven" in cli("status").out
    assert "No checkpoint is proven better" in page and "iteration 1 (which leads, but is not proven)" in page
    assert prefect.emit.call_args.kwargs["payload"]["proven"] is False
    cli(*shlex.split(terminal.partition("To export it: ")[2])[1:])
    exported = Path("demo-1/README.md").read_text()
    assert told in exported and "This is not the run's best model" in exported


def test_partial_figures_are_marked_and_never_ranked(run, cli):
    journal = run(WORSE)
    state, status = State().apply(journal.entries), open_run("demo").status()
    reward = f"{status['iterations'][0]['eval']['reward']:.3f}"
    terminal, page, exported = cli("status", "demo").out, report("demo"), card("demo", 1).replace("\\~", "~")
    for text in (terminal, page, exported):
        assert f"{reward}~" in text and "~ Partial" in text and "stopped after 64 prompts" in text
        assert "fell from" not in text and "The gain over the starting model" not in text
    assert "No checkpoint has been scored in full" in page
    assert f"partial reward {reward}" in reporting._result(state, 1, "evaluate")
    assert published(journal, 1).create_table_artifact.call_args.args[0][1]["reward"] == f"{reward} (partial)"

    history = History(journal.folder)
    history.catch_up(journal.entries)
    [point] = [each.values for each in history.points if "gate/partial" in each.values]
    assert "partial/eval/reward" in point and not {"eval/reward", "gate/gain"} & point.keys()

    overview = Overview(status, state, journal.folder)
    assert list(overview.named["eval"]) == [0]
    with patch.object(charts, "_image", lambda axes: axes):
        heights = {y for line in charts.reward([overview], [[0, 1]], "iteration").lines for y in line.get_ydata()}
    assert heights == {0, status["baseline"]["reward"]}


def test_a_guards_rejection_names_its_source_and_a_drop_that_it_allows_is_no_warning(run, cli):
    journal = run((0.8, 0.96), FORGETS)
    terminal, page, prefect = cli("status", "demo").out, report("demo"), published(journal, 2)
    table = prefect.create_table_artifact.call_args.args[0][2]["gate"]
    for text in (terminal, page, card("demo", 2).replace("\\", ""), table):
        assert f"'{CHAT}' fell by 0.100, over its limit of 0.05" in text and "rejected by a guard" in text
    assert CHAT not in prefect.create_markdown_artifact.call_args.args[0], "Markdown there renders HTML"
    assert "The last checkpoint broke a guard" in page and "A source got worse" not in page
    assert "Best: iteration 1. Its gain over the starting model (+0.232) is proven." in terminal
    assert "Warning" not in terminal


def test_clipping_is_said_once(run, cli):
    Path("r.py").write_text("def reward(response): return 0")
    run(LEADS, WORSE, overrides=["score.rewards=[{kind: python, function: 'r.py:reward'}]"])
    for text in (cli("status", "demo").out, report("demo"), card("demo", 1)):
        assert text.count("clips each prompt's difference at 1.5") == 1
