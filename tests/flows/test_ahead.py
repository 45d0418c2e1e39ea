"""A run that samples ahead, with real workers and Prefect. tests/loop/test_ahead.py has the loop's logic."""

import pytest

from ratchet import run_recipe
from tests.support.episodes import PLAYS_PICKS, write_code, write_picks
from tests.support.processes import wait_for
from tests.support.service import ask_prefect

GRPO = ["select={method: groups}", "train={loss: grpo, learning_rate: 1e-3, batch_size: 48, lora: true}"]


@pytest.mark.slow
def test_episodes_are_played_by_lagging_adapters_and_prefect_sees_each_stage(recipe, prefect, monkeypatch):
    write_picks()
    monkeypatch.setenv("TROUBLE", "trouble.py")
    write_code("", "trouble.py")
    monkeypatch.setattr("ratchet.tasks.artifacts.publish", lambda *_: None)
    lag = ["generate.ahead=1", "iterations=3", "checkpoint_every=3"]
    run = run_recipe(recipe, name="lagging", overrides=[*PLAYS_PICKS, *GRPO, *lag])
    assert [set(run.table("samples", each)["weights_from"].to_pylist()) for each in (1, 2, 3)] == [{0}, {0}, {1}]
    gaps = [each["stages"]["train"]["figures"]["sampler_gap"] for each in run.status()["iterations"]]
    assert gaps[0] < 1e-4 < min(gaps[1:]), "the trainer is one update ahead of the log-probs"

    query = {"flow_runs": {"name": {"any_": ["lagging"]}}, "task_runs": {"state": {"type": {"any_": ["COMPLETED"]}}}}
    stages = ["share_weights", "blend", "generate", "score", "select", "train", "evaluate"]
    expected, tasks = {f"iteration 3 {stage}" for stage in stages}, f"{prefect}/task_runs/filter"
    wait_for(lambda: {each["name"] for each in ask_prefect("POST", tasks, query).json()} >= expected)
