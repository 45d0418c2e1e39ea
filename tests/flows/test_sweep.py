"""A sweep gives what separate runs would, with less work, and one value's trouble does not touch the others."""

import json
from pathlib import Path

import pytest

from ratchet import open_run, run_recipe
from ratchet.recipe.sweep import points_of, split_values
from tests.support import stand_in
from tests.support.data import snapshot

RATES = "train.learning_rate=1e-3,2e-3"
REFILL = ["select={method: groups, refill: {groups: 3}}", "train.loss=grpo", "data.prompts_per_iteration=2"]
PHASES = ["phases=[{name: warm, iterations: 1}, {name: rl, iterations: 2}]"]


@pytest.fixture
def sweep(stand_in_recipe, cli):
    def run(*over, settings=(), code=0, as_json=True):
        arguments = [*(f"--over={each}" for each in over), *(f"--set={each}" for each in settings)]
        result = cli("sweep", stand_in_recipe, *arguments, *["--json"] * as_json, code=code)
        return json.loads(result.out) if as_json and code < 2 else result

    return run


def results(name):
    """Of each phase: its weights, figures and verdicts."""
    status = open_run(name).status()
    return [
        (run["baseline"], run["best"], [(each["weights"], each["eval"], each["gate"]) for each in run["iterations"]])
        for run in status.get("phases", [status])
    ]


def start_of(name):
    parent = open_run(name).status()["parent"]
    return parent and (parent.get("start") or f"{parent['iteration']}:{parent['stage']}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("over", "settings", "starts"),
    [
        ([RATES], [], ["1:train"]),
        (["evaluate.gate=off,improve"], [], ["1:train"]),
        (["evaluate.n=1,2"], [], ["1:train"]),
        (["select.top_k=1,2"], [], ["1:select"]),
        (["score.rewards.0.weight=1,2"], [], ["1:score"]),
        (["generate.n=4,6"], [], ["1:generate"]),
        pytest.param(["data.prompts_per_iteration=3,4"], [], ["1:blend"], id="draws"),
        pytest.param(["seed=0,1"], [], [None], id="seed"),
        (["generate.max_new_tokens=6,8"], [], [None]),
        (["generate.batch_size=2,4"], [], [None]),
        pytest.param(["evaluate.sources=[valid.jsonl],[test.jsonl]"], [], [None], id="held out"),
        (["select.refill.groups=2,4"], REFILL, ["1:blend"]),
        pytest.param([RATES], ["generate.ahead=1", "iterations=3"], ["1:train"], id="ahead"),
        ([RATES], REFILL, ["1:train"]),
        (["train.batch_size=1,2"], ["generate={by: data}", "score.rewards=[]"], ["1:blend"]),
        (["select.top_k=1,2", RATES], [], ["1:train", "1:select", "1:train"]),
        ([RATES], PHASES, ["warm:1:train"]),
        ([f"phases.rl.{RATES}"], PHASES, ["rl:1:train"]),
        (["phases.rl.generate.max_new_tokens=6,8"], PHASES, ["rl"]),
        (["phases.rl.evaluate.sources=[valid.jsonl],[test.jsonl]"], PHASES, [None]),
    ],
)
def test_values_share_what_they_can_and_end_as_separate_runs_do(sweep, stand_in_recipe, over, settings, starts):
    _, *rows = sweep(*over, settings=settings)["runs"]
    assert [start_of(row["run"]) for row in rows] == starts
    own = [f"{key}={value}" for key, value in rows[-1]["values"].items()]
    run_recipe(stand_in_recipe, name="alone", overrides=[*settings, *own])
    assert results(rows[-1]["run"]) == results("alone")


@pytest.mark.slow
@pytest.mark.parametrize("settings", [[], PHASES])
def test_it_resumes_and_takes_a_value_that_is_added_later(sweep, monkeypatch, settings):
    step = stand_in.Trainer.step

    def interrupted(self, index):
        if self._settings.learning_rate == 2e-3:
            raise KeyboardInterrupt
        return step(self, index)

    with monkeypatch.context() as patch:
        patch.setattr(stand_in.Trainer, "step", interrupted)
        assert "run the same command" in sweep(RATES, settings=settings, code=130).err
    found = sweep("train.learning_rate=5e-4,2e-3,1e-3", settings=settings)
    assert [row["state"] for row in found["runs"]] == ["complete"] * 3
    assert start_of("demo-train.learning_rate-5e-4").endswith("1:train")
    before = snapshot("runs")
    assert sweep("train.learning_rate=5e-4,2e-3,1e-3", settings=settings) == found
    assert snapshot("runs") == before


def test_a_value_that_fails_is_left_out_and_the_others_are_ranked(sweep):
    shown = sweep("select.min_reward=5,1,0", settings=["iterations=1"], code=1, as_json=False).out
    assert "Left out: select.min_reward=5, the run demo-select.min_reward-5. There is nothing to train on." in shown
    assert shown.count("complete") == 2 and "leads" in shown and "No winner: select.min_reward=" in shown


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ("train.learning_rate=1e-3,fast", "With train.learning_rate=fast: train.learning_rate cannot be 'fast'"),
        ("data.sources=[train.jsonl],[lost.jsonl]", "With data.sources=[lost.jsonl]: "),
        ("train.loss=sft,dpo", "With train.loss=dpo: "),
        ("train.learning_rate=1e-3,0.001", "give the same recipe"),
        ("train.dpo.beta=0.1,0.2", "train.dpo.beta is ignored"),
        ("train.learning_rate=1e-3", "two values or more"),
        ("train.learning_rate=1e-3,,2e-3", "an empty value"),
        ("train.learning_rate", "--over takes KEY=A,B,C"),
    ],
)
def test_every_value_is_checked_before_any_work(sweep, over, message):
    assert message in sweep(over, code=2).err
    assert not Path("runs").exists()


def test_values_that_change_the_evaluation_get_a_warning_first_and_no_winner(sweep):
    shown = sweep("generate.max_new_tokens=6,8", settings=["iterations=1"], as_json=False)
    assert shown.err.index("stop now and set evaluate.max_new_tokens") < shown.err.index("Starting")
    assert "No winner: the runs were not evaluated alike" in shown.out


def test_commas_within_brackets_and_quotes_separate_nothing():
    given = """{a: 1, b: "],"}, [x, y],"one, two",it's, 'p,q',null"""
    assert split_values(given) == ['{a: 1, b: "],"}', "[x, y]", '"one, two"', "it's", "'p,q'", "null"]


def test_values_that_look_alike_in_a_name_get_different_runs():
    values = ["a b", "a-b", "a/b", "A-b", "é", "x" * 200, "x" * 201]
    names = [point.run_name("job").lower() for point in points_of([f"data.system={','.join(values)}"])]
    assert len(set(names)) == len(values) and max(map(len, names)) <= 68
