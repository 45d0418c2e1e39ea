"""Following a run while it is written. The writer is a finished run's journal, which is put back bit by bit."""

import json
import math
from pathlib import Path

import pytest

from ratchet import run_recipe
from ratchet.cli import watch
from ratchet.report import live
from ratchet.store import heartbeat
from ratchet.store.location import open_store
from ratchet.store.objects import Store

SMALL = ["data.prompts_per_iteration=4", "generate.shard_size=8"]
PHASES = "phases=[{name: warm, iterations: 1}, {name: rl, iterations: 1}]"


@pytest.fixture
def replay(monkeypatch):
    """Takes away all entries of these runs but the first. Each pause brings the next back, then calls `on_pause`."""

    def start(*runs, on_pause=lambda left: None):
        _, *paths = (path for run in runs for path in sorted(Path("runs", run, "journal").iterdir()))
        left = [(path, path.read_bytes()) for path in paths]
        for path in paths:
            path.unlink()

        def pause():
            path, content = left.pop(0)
            path.write_bytes(content)
            on_pause(left)

        monkeypatch.setattr(live, "pause", pause)
        monkeypatch.setattr(heartbeat, "SECONDS_UNTIL_DEAD", math.inf)

    return start


def places(printed):
    return [(row["iteration"], row["draw"], row["k"], row["reward"]) for row in map(json.loads, printed.splitlines())]


def test_watch_tells_of_each_stage_once_and_ends_with_the_run(stand_in_recipe, replay, cli):
    run_recipe(stand_in_recipe, overrides=SMALL)
    whole = cli("status", "demo", "--watch").out
    replay("demo")
    shown = cli("status", "demo", "--watch").out
    stages = [line[10:].partition(":")[0] for line in shown.splitlines() if line[8:19] == "  iteration"]
    names = ["blend", "generate", "score", "select", "train", "evaluate"]
    assert stages == [f"iteration {number} {name}" for number in (1, 2) for name in names]
    assert shown.startswith("Run demo: running") and shown.endswith(whole) and "\x1b" not in shown


def test_the_line_of_progress_names_the_earliest_work_that_is_not_done(stand_in_recipe, replay):
    run_recipe(stand_in_recipe, overrides=SMALL)
    replay("demo")
    lines = [watch.progress_line(each) for each in live.statuses(open_store("runs"), "demo")]
    assert lines[0] == "starting model: evaluating" and "iteration 1 train: under way" in lines
    assert any(each.startswith("iteration 1 generate, so far: 8 responses") for each in lines)


@pytest.mark.parametrize("command", [["status", "--watch"], ["samples", "--follow"]])
def test_a_run_that_is_not_there_may_still_be_starting(cli, tmp_path, command):
    assert "If it is starting" in cli(*command, "demo", "--store", tmp_path, code=2).err


def test_watch_goes_on_through_a_jobs_phases(stand_in_recipe, replay, cli):
    final = run_recipe(stand_in_recipe, overrides=[*SMALL, PHASES]).status()
    replay("demo.warm", "demo.rl")
    *earlier, last = map(json.loads, cli("status", "demo", "--watch", "--json").out.splitlines())
    assert {each["state"] for each in earlier} == {"running"}
    assert ["complete", "pending"] in [[phase["state"] for phase in each["phases"]] for each in earlier]
    assert last == final


def test_a_look_that_finds_nothing_new_lists_nothing_and_a_dead_writer_ends_the_watch(
    stand_in_recipe, replay, cli, monkeypatch
):
    run_recipe(stand_in_recipe, overrides=SMALL)
    replay("demo")
    requests, looks, read = [], [], Store.read

    def pause():
        looks.append(list(requests))
        requests.clear()
        if len(looks) == 3:
            monkeypatch.setattr(heartbeat, "SECONDS_UNTIL_DEAD", 0)

    monkeypatch.setattr(live, "pause", pause)
    monkeypatch.setattr(Store, "read", lambda self, keys: requests.extend(keys) or read(self, keys))
    assert "Run demo: interrupted" in cli("status", "demo", "--watch").out
    assert looks[1:] == [["journal/000002.json", "heartbeat"]] * 2


@pytest.mark.parametrize("filters", [[], ["--kept"], ["--split=eval"], ["--iteration=2"], ["--limit=3"]])
def test_follow_gives_each_response_once(stand_in_recipe, replay, cli, filters):
    run_recipe(stand_in_recipe, overrides=SMALL)
    whole = places(cli("samples", "demo", "--json", *filters).out)
    replay("demo")
    assert places(cli("samples", "demo", "--json", "--follow", *filters).out) == whole != []


def test_follow_shows_a_shard_as_soon_as_it_is_scored_and_ctrl_c_is_quiet(stand_in_recipe, replay, cli):
    def interrupt(left):
        if b'"examples"' in left[0][1]:
            raise KeyboardInterrupt

    run_recipe(stand_in_recipe, overrides=SMALL)
    replay("demo", on_pause=interrupt)
    assert "waiting for the selector" in cli("samples", "demo", "--follow", code=130).out
