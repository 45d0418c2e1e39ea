"""Each role's busy and waiting time, from the workers' calls to `status` and the report."""

import json
from datetime import UTC, datetime

import pytest

from ratchet import open_run
from ratchet.history.busy import timeline
from ratchet.history.state import State
from ratchet.report.timeline import images, shares
from ratchet.runtime.busy import BusyLog
from ratchet.store.entries import PRUNER, Closed, Opened, Pruned, Skipped, Span, Writer
from tests.support.workers import InlineWorker


def state_of(*entries):
    """From each entry's writer, time, kind and spans."""
    made = []
    for number, (writer, time, kind, *spans) in enumerate(entries, 1):
        own = {
            Opened: {"version": "1", "writer": Writer(id=writer, host="h", pid=1), "recipe": {}, "fingerprints": {}},
            Skipped: {"iteration": number, "reason": "none"},
            Closed: {"state": "complete"},
        }.get(kind, {})
        when = datetime.fromtimestamp(time, UTC)
        made.append(kind(number=number, writer_id=writer, time=when, spans=[Span(*each) for each in spans], **own))
    return State().apply(made)


def test_roles_that_overlap_each_count_in_full_and_workers_of_one_role_count_once():
    found = timeline(
        state_of(
            ("a", 100, Opened, ("trainer", "reset", 80, 101)),
            ("a", 110, Skipped, ("sampler", "sample", 104, 108), ("trainer", "step", 102, 110)),
            ("a", 120, Closed, ("sampler", "load", 101, 102), ("sampler", "sample", 102, 114)),
        )
    )
    assert found.seconds == 20
    figures = {role: (lane.model_seconds, lane.other_seconds) for role, lane in found.lanes.items()}
    assert figures == {"sampler": (12, 1), "trainer": (8, 1)}


def test_time_between_writers_does_not_count_nor_a_prunes_nor_that_of_a_writer_without_spans():
    found = timeline(
        state_of(
            ("released", 0, Opened),
            ("released", 50, Closed),
            ("killed", 100, Opened),
            ("killed", 110, Skipped, ("trainer", "sample", 102, 108)),
            (PRUNER, 500, Pruned),
            ("last", 1000, Opened),
            ("last", 1010, Closed, ("trainer", "sample", 1001, 1003), ("trainer", "step", 1003, 1010)),
        )
    )
    assert (found.seconds, found.resumes, found.iterations) == (20, [10], {4: 10})
    assert found.lanes["sampler"].model == [(2, 8), (11, 13)] and found.lanes["trainer"].calls == [(13, 20)]


def test_calls_in_quick_succession_are_one_span_and_each_is_taken_once():
    log = BusyLog()
    for start, end in [(1, 2), (2.001, 3), (5, 6), (0, 0.5)]:
        log.add("trainer", "step", start, end)
    assert [span[2:] for span in log.take()] == [(1, 3), (5, 6), (0, 0.5)]
    assert log.take() == []


def test_a_long_run_is_drawn_as_shares_of_time_with_its_end_enlarged():
    assert shares([(0.5, 1.25), (1.5, 1.75)], [0, 1, 2, 3]) == pytest.approx([0.5, 0.5, 0])
    steps = [("a", 2 * at + 2, Skipped, ("trainer", "step", 2 * at, 2 * at + 1)) for at in range(2000)]
    drawn = images(state_of(("a", 0, Opened), *steps), "#0b6bb5")
    assert list(drawn) == ["The whole run", "The last 8 iterations"]
    assert max(len(each.widest) for each in drawn.values()) < 60_000


def test_a_run_shows_its_own_time_and_one_without_spans_shows_none(stand_in_recipe, cli, monkeypatch):
    cli("run", stand_in_recipe, "--name", "old", "--set", "iterations=1")
    assert open_run("old").status()["busy"] is None and "waiting" not in cli("status", "old").out

    call = InlineWorker.call

    def timed(worker, method, *arguments, **keywords):
        now = datetime.now(UTC).timestamp()
        worker.role._launcher.busy.add(type(worker.role).__name__.lower(), method, now - 0.002, now)
        return call(worker, method, *arguments, **keywords)

    monkeypatch.setattr(InlineWorker, "call", timed)
    cli("run", stand_in_recipe, "--name", "new", "--set", "iterations=1")
    status = json.loads(cli("status", "new", "--json").out)
    assert list(status["busy"]) == ["sampler", "trainer"]
    for role, seconds in status["time"]["roles"].items():
        assert sum(seconds.values()) == pytest.approx(status["time"]["seconds"], abs=0.003)
        assert 0 < status["busy"][role] == pytest.approx(seconds["model"] / status["time"]["seconds"], abs=0.05)
    assert "waiting" in cli("status", "new").out
    cli("rerun", "new", "--from", "1:evaluate", "--name", "branch")
    assert list(open_run("branch").status()["busy"]) == ["sampler"]
