"""Every summary gives the gain over the starting model, and none suggests an export against the figures."""

import json
from pathlib import Path

import pytest

from ratchet import open_run
from ratchet.cli import show
from ratchet.history.state import State
from tests.report.reading import card, published, report
from tests.report.stored import mostly_right, passing, store_run


def ending(capfd):
    """What `ratchet run` prints last."""
    show.run(status := open_run("demo").status())
    show.next_step(status, "my runs")
    return capfd.readouterr().out


@pytest.mark.parametrize(
    ("tested", "told"),
    [
        (None, "+0.750 (95% interval +0.429 to +1.071) on 8 held-out prompts."),
        (mostly_right, "+0.875 (95% interval +0.630 to +1.120) on 8 test prompts."),
    ],
)
def test_every_summary_has_the_paired_gain_on_test_data_if_there_is_some(cli, capfd, tested, told):
    journal = store_run(tested=tested)
    last_lines, artifact = ending(capfd), published(journal, 3).create_table_artifact.call_args.args[2]
    for text in (last_lines, cli("status", "demo").out, report("demo"), card("demo"), artifact):
        assert f"The gain over the starting model is {told}" in text
    assert "export demo --to demo-best --store 'my runs'" in last_lines.partition("Next: ")[2]
    gain = json.loads(cli("status", "demo", "--json").out)["gain"]
    assert gain == open_run("demo").status()["gain"] and gain["eval"]["mean"] == 0.75
    assert "is +0.250 (95% interval -0.071 to +0.571) on 8 held-out prompts, which is within" in card("demo", 1)


@pytest.mark.parametrize(
    "tested",
    [
        lambda iteration, number: passing(-iteration, number),
        passing,
        lambda iteration, _: {"unscored": "crash"} if iteration else {"reward": 0.0},
    ],
    ids=["it fell", "it rose within noise", "it has no score"],
)
def test_a_gain_that_the_test_does_not_confirm_is_not_followed_by_next_export(capfd, tested):
    store_run(held_out=mostly_right, tested=tested, entropy=(1,))
    last_lines = ending(capfd)
    assert "Next:" not in last_lines and "To export best all the same" in last_lines
    for text in (last_lines, card("demo"), report("demo")):
        assert "The test data does not confirm" in text


def test_a_run_whose_best_is_its_start_suggests_no_export(capfd):
    store_run(held_out=lambda _, number: passing(0, number), tested=passing, entropy=(1,))
    last_lines = ending(capfd)
    assert "No checkpoint has replaced the starting model" in last_lines
    assert "Next:" not in last_lines and "confirm" not in last_lines and "The gain" not in last_lines


def test_a_damaged_table_costs_only_the_gain_and_the_list_of_runs_reads_none(cli, monkeypatch):
    journal = store_run()
    Path(journal.folder.locate(State().apply(journal.entries).shards(3, "eval_scores")[0].file.key)).write_text("x")
    for text in (cli("status", "demo").out, card("demo"), report("demo")):
        assert "is unknown: its stored scores are damaged" in text
    monkeypatch.delattr("ratchet.report.paired.read_columns")
    assert json.loads(cli("status", "--json").out)[0]["best"] == 3


def test_a_steady_fall_on_a_source_is_told_although_its_rewards_differ_far_more(cli):
    def slipping(iteration, number):
        return {"source": "chat", "reward": number - 0.5 * iteration} if number < 12 else {"reward": 2.0 * iteration}

    store_run(held_out=slipping, size=24, entropy=(1,))
    for text in (cli("status", "demo").out, card("demo"), report("demo")):
        assert "reward on the source 'chat' fell from 5.500 to 5.000" in text
