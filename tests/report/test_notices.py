"""A page says what it knows, advises what can help, and prints commands that work."""

import shlex
from pathlib import Path

import pytest

from ratchet import RatchetError, open_run, run_recipe
from ratchet.report.commands import command
from ratchet.report.text import directed
from ratchet.store.entries import Fingerprint
from tests.report.reading import report
from tests.report.stored import store_run
from tests.report.test_checks import warnings


def right(*counts):
    return lambda iteration, number: {"reward": float(number < counts[iteration])}


@pytest.mark.parametrize(
    ("counts", "told"),
    [
        ((7, 0, 0, 0), "Each scored clearly worse. Lower train.learning_rate, which is 1e-05."),
        ((4, 4, 4, 4), "Each scored about the same. Raise iterations or train.learning_rate."),
        ((7, 0, 7, 0), "2 scored clearly worse, and 1 scored about the same. Lower train.learning_rate"),
        ((8, 8, 8, 8), "has the top reward on every held-out prompt already"),
        ((0, 0, 0, 0), "Every held-out response has the lowest reward"),
    ],
)
def test_when_no_checkpoint_is_better_the_notice_says_how_they_did(counts, told):
    [warning] = warnings(held_out=right(*counts))
    assert told in warning and "If they" not in warning


@pytest.mark.parametrize(
    ("least", "score", "told"),
    [
        (5, 1, "select.min_reward: it is 5, and the rewards cannot add up to more than 1."),
        (1, 0.5, "select.min_reward: it is 1, and no response scored above 0.5."),
        (1, 0, "Every response scored 0. Use easier prompts"),
    ],
)
def test_more_sampling_is_not_advised_where_no_response_reaches_min_reward(least, score, told):
    overrides = ["select.method=best_of_n", "train.loss=sft", f"select.min_reward={least}"]
    [warning] = warnings(overrides=overrides, sampled=lambda _, __, k: {"reward": float(score * (k < 2))})
    assert told in warning and "generate.n" not in warning


def test_a_run_that_stalls_on_min_reward_says_what_is_within_reach(stand_in_recipe):
    with pytest.raises(RatchetError, match="it is 5, and the rewards cannot add up to more than 1") as stalled:
        run_recipe(stand_in_recipe, overrides=["select.min_reward=5", "iterations=9"])
    assert "generate.n" not in str(stalled.value)


def test_a_pages_commands_name_the_store_and_work(cli):
    store_run(store="my runs", sampled=lambda _, number, k: {"unscored": "crash"} if k == 3 else {"reward": k % 2})
    report(open_run("demo", "my runs"))
    html = Path("page.html").read_text().replace("&#39;", "'")
    commands = [each.partition("<")[0] for each in html.split(">ratchet ")[1:]]
    assert len(commands) == 5 and all(each.endswith(" --store 'my runs'") for each in commands)
    for each in commands:
        cli(*shlex.split(each.replace("REASON", "unscored")))


def test_a_store_is_named_with_no_more_of_its_path_than_is_needed(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", "/home/me")
    stores = [f"{tmp_path}/runs", "/home/me/a b", "/mnt/runs", "s3://b/runs"]
    options = [command(each, "status").removeprefix("ratchet status") for each in stores]
    assert options == ["", " --store ~/'a b'", " --store /mnt/runs", " --store s3://b/runs"]
    monkeypatch.setenv("RATCHET_STORE", "elsewhere")
    assert command(stores[0], "status") == "ratchet status --store runs"


def test_a_comparison_begins_with_its_verdict_and_the_settings_that_somebody_chose():
    edited = {"data.sources.0": Fingerprint(location="/home/me/sums.jsonl", digest="e" * 64, rows=100)}
    rewards = "score.rewards=[{kind: math}, {kind: length, limit: 9}]"
    store_run("plain", ["evaluate.rewards=[{kind: math}]"], held_out=right(2, 3), entropy=(1,))
    overrides = ["evaluate.rewards=[{kind: math}]", "train.learning_rate=0.5", rewards]
    store_run("other", overrides, held_out=right(2, 4), entropy=(1,), fingerprints=edited)
    top = report("plain", "other").partition("Each checkpoint answers")[0]
    assert "No winner: other leads, but is not proven better than plain." in top
    for row in ("train.learning_rate 1e-05 (default) 0.5", "score.rewards.1.kind - length", "data.sources.0 (content)"):
        assert row in top
    assert "score.rewards.1.weight" not in top


def test_each_line_runs_the_way_that_most_of_its_words_do():
    text = "1.\n<think> שלום עולם\n2 + 2\nThe word שלום means peace\n\nمحمد"
    assert directed(text) == [
        ("rtl", "1.\n<think> שלום עולם\n2 + 2"),
        ("ltr", "The word שלום means peace\n"),
        ("rtl", "محمد"),
    ]
