"""Each reward and sub-score has its own mean, wherever a run's figures are shown."""

import json

import pytest

from ratchet import open_run
from ratchet.history.state import State
from ratchet.report.status import iteration_status
from ratchet.store.entries import Evaluated, Shard
from ratchet.track.points import History
from tests.report.reading import report
from tests.report.stored import store_run

TWO = ["score.rewards.1={kind: regex, pattern: x, name: <b>tidy}"]


def sampled(iteration, number, k):
    """The second reward fails on one answer in four, and scores one of the others 0."""
    right, tidy = float(k < iteration), [1.0, 1.0, 0.0, None][k]
    total = {"unscored": "error"} if tidy is None else {"reward": right + tidy}
    return total | {"rewards": {"math": right, "<b>tidy": tidy}}


def held_out(iteration, number):
    return {"reward": float(number < iteration), "rewards": {"math": float(number < iteration), "<b>tidy": 0.0}}


def as_released(entry):
    if isinstance(entry, Shard):
        entry.counts = {key: count for key, count in entry.counts.items() if "/" not in key}
    if isinstance(entry, Evaluated):
        entry.evaluation.rewards.clear()
    return entry


def test_status_the_trackers_and_the_report_have_each_mean(cli):
    journal = store_run(overrides=TWO, sampled=sampled, held_out=held_out, entropy=(1, 1))
    last = json.loads(cli("status", "demo", "--json").out)["iterations"][-1]
    assert last["stages"]["score"]["rewards"] == {"math": 0.5, "<b>tidy": pytest.approx(2 / 3)}
    assert last["eval"]["rewards"] == last["eval"]["sources"]["sums"]["rewards"] == {"math": 0.25, "<b>tidy": 0}
    lines = {" ".join(line.split()) for line in cli("status", "demo").out.splitlines()}
    assert {"sampled in iteration math <b>tidy", "1 0.250 0.667", "2 0.500 0.667", "2 0.250 0.000"} <= lines
    history = History(journal.folder)
    history.catch_up(journal.entries)
    for name, curve in {"score/rewards/math": [0.25, 0.5], "eval/rewards/math": [0, 0.125, 0.25]}.items():
        assert [point.values[name] for point in history.points if name in point.values] == curve
    assert "math Latest: held out 0.250, sampled 0.500. <b>tidy Latest: held out 0.000, sampled 0.667." in report(
        "demo"
    )


def test_the_report_of_an_older_run_reads_the_means_from_its_tables():
    store_run(overrides=TWO, sampled=sampled, held_out=held_out, entropy=(1,))
    run = open_run("demo")
    for entry in run._state.numbered.values():
        as_released(entry)
    assert run.status()["iterations"][0]["stages"]["score"]["rewards"] is None
    assert "math Latest: held out 0.125, sampled 0.250." in report(run)


def test_the_sum_in_an_older_journal_gives_a_lone_rewards_mean():
    def halved(iteration, number, k):
        return {"reward": 0.5 * (k < 3), "rewards": {"math": float(k < 3)}}

    journal = store_run(overrides=["score.rewards.0.weight=0.5"], sampled=halved, entropy=(1,))
    state = State().apply(list(map(as_released, journal.entries)))
    assert iteration_status(state, 1)["stages"]["score"]["rewards"] == {"math": 0.75}
    assert "Scores by name" not in report("demo")
