"""`ratchet check` does not call a recipe ready that cannot run."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from ratchet import run_recipe
from ratchet.runtime.workers import Workers
from tests.support.data import read_rows, write_rows

pytestmark = pytest.mark.usefixtures("bare")

READY = "The recipe is ready to run.\n"
OWN_REWARD = "score.rewards=[{kind: python, function: 'r.py:value'}]"


@pytest.fixture
def check(cli, recipe, monkeypatch):
    """Without a model: what is tested here does not depend on one."""
    from ratchet.records import Preview
    from ratchet.runtime.pool import WorkerPool

    class Sampler:
        def preview(self, prompts, sampling):
            return Preview("", 1, len(prompts), 0, ["The template drops the tools."] * bool(prompts[0].tools))

    monkeypatch.setattr(WorkerPool, "sampler", SimpleNamespace(remote=Sampler()))
    monkeypatch.setattr(Workers, "prepare", lambda *_: None)
    write_rows("valid.jsonl", [{"prompt": f"Pick {number}", "answer": "2"} for number in range(200, 230)])
    return lambda *overrides, code=0: cli("check", recipe, *(f"--set={each}" for each in overrides), code=code)


@pytest.mark.parametrize("returned", ["'1'", "{'reward': 1}", "[1.0]", "(1, 'why')", "numpy.ones(2)"])
@pytest.mark.parametrize("override", [OWN_REWARD, OWN_REWARD.replace("score", "evaluate")])
def test_a_reward_that_returns_no_number_is_refused(check, returned, override):
    Path("r.py").write_text(f"import numpy\ndef value(response): return {returned}")
    assert "The reward 'python' should return a number" in check(override, code=2).err


@pytest.mark.parametrize(
    ("body", "said"), [("return row['tests']", "KeyError"), ("pass", "declined"), ("return float('nan')", "not_finite")]
)
def test_a_reward_that_fails_on_a_made_up_answer_is_a_warning(check, body, said):
    Path("r.py").write_text(f"def value(row): {body}")
    shown = check(OWN_REWARD).out
    assert said in shown
    assert not shown.endswith(READY)


def test_a_trl_function_is_tried_with_token_ids_and_refused_if_no_row_has_its_column(check):
    Path("r.py").write_text("def value(completion_ids, answer): return [{'score': len(completion_ids[0])}]")
    assert check(OWN_REWARD).out.endswith(READY)
    Path("r.py").write_text("def value(completions, solution): ...")
    assert "asks for 'solution', which is neither in args nor a column" in check(OWN_REWARD, code=2).err


def test_check_calls_a_reward_once_with_a_row_that_it_applies_to(check):
    Path("r.py").write_text("def value(row, response): return open('calls', 'a').write(row['tests'] + response)")
    write_rows("code.jsonl", [{"prompt": "Write it", "answer": "B", "tests": "A"}])
    rewards = "[{kind: math}, {kind: python, function: 'r.py:value', sources: code, only_if: math, floor: 0}]"
    assert check(f"score.rewards={rewards}", "data.sources.1=code.jsonl").out.endswith(READY)
    assert Path("calls").read_text() == "AB"


def test_a_run_calls_its_reward_on_real_answers_only(recipe):
    Path("r.py").write_text("def value(response): return open('calls', 'a').write('.')")
    run = run_recipe(recipe, overrides=[OWN_REWARD, "iterations=1", "data.prompts_per_iteration=1"])
    assert len(Path("calls").read_text()) == len(run.table("scores")) + len(run.table("eval_scores"))


def test_a_buffer_order_that_gives_no_number_is_found(check):
    Path("order.py").write_text("def first(rewards): return rewards")
    assert "gave no number" in check("select.refill={groups: 2, order: 'order.py:first'}").out


@pytest.mark.parametrize(
    "override",
    [
        "generate.n=1000000",
        "generate.adaptive.max_answers=1000000",
        "evaluate.n=1000000",
        "evaluate.pass_at=[1000000]",
        "data.prompts_per_iteration=1000000000",
        "select.refill.groups=1000000000",
        "select.fixed_per_iteration=1000000000",
        "train.epochs=1000000",
        "train.lora.rank=1000000",
        "train={backend: fsdp, processes: 1000}",
        "generate.vllm.replicas=1000",
        "score.rewards=[{kind: judge, model: m, url: 'http://127.0.0.1:1', votes: 1000000}]",
    ],
)
def test_a_size_that_cannot_work_is_refused_with_its_limit(check, override):
    assert "and the limit is" in check(override, code=2).err


def test_a_single_stage_refuses_such_a_size_too(cli):
    write_rows("in.jsonl", [{"prompt": "Q"}])
    refusal = cli("generate", "in.jsonl", "--model=./absent", "-o", "out.jsonl", "--set=generate.n=1000000", code=2).err
    assert "generate.n is 1,000,000, and the limit is 16,384" in refusal


def test_such_a_size_starts_no_run_and_locks_no_stored_run_out(cli, stand_in_recipe, monkeypatch):
    cli("run", stand_in_recipe, "--set=iterations=1")
    monkeypatch.setattr("ratchet.recipe.limits.ANSWERS_TO_A_PROMPT", 3)
    assert "the limit is 3" in cli("run", stand_in_recipe, "--name=new", code=2).err
    assert not Path("runs/new").exists()
    assert "Resuming" in cli("run", stand_in_recipe).err


def test_a_sound_recipe_has_no_warning(check):
    assert "Warning" not in check().out


def test_a_gate_on_a_handful_of_prompts_is_a_warning(check):
    assert "The gate decides on only 5 prompts" in check("evaluate.sources.0.limit=5").out
    assert "The gate decides on only 3 prompts" in check("evaluate.sources=[]").out
    write_rows("same.jsonl", [{"prompt": "Pick 200", "answer": "2"}] * 40)
    assert "The gate decides on only 1 prompt." in check("evaluate.sources=[same.jsonl]").out


def test_a_test_prompt_that_the_gate_sees_is_a_warning(check):
    write_rows("test.jsonl", [{"prompt": prompt, "answer": "2"} for prompt in ("Pick  200", "Pick 300")])
    assert "1 of the test prompts of 'test' are also in evaluate.sources" in check("evaluate.test=[test.jsonl]").out


def test_overlap_is_listed_and_still_trained_on(check, cli, recipe):
    write_rows("near.jsonl", [{"prompt": f"PICK {number}!", "answer": "2"} for number in range(200, 205)])
    write_rows("fixed.jsonl", [{"prompt": "pick 229", "response": "2"}])
    settings = "--set=data.sources=[near.jsonl]", "--set=select.fixed=[fixed.jsonl]"
    shown = cli("check", recipe, *settings, "--overlap=pairs.jsonl").out
    assert "Overlap of gate and train prompts: 6 pairs (the same text: 6)." in shown
    assert "  - valid:0  Pick 200\n    near:0   PICK 200!\n" in shown
    assert "6 of the gate prompts of 'valid' are also in the training data, or nearly so." in shown
    assert "left out" not in shown
    assert shown.endswith(READY)
    rows = read_rows("pairs.jsonl")
    assert [row["other_prompt_id"] for row in rows] == [*(f"near:{index}" for index in range(5)), "fixed:0"]
    assert "is also an input" in cli("check", recipe, *settings, "--overlap=fixed.jsonl", code=2).err


@pytest.mark.parametrize(
    "overrides", [["select.min_reward=2"], ["select={method: pairs, min_margin: 1.5}", "train.loss=dpo"]]
)
def test_a_threshold_that_no_reward_can_reach_is_a_warning(check, overrides):
    shown = check(*overrides).out
    assert "no response will be kept" in shown
    assert not shown.endswith(READY)


def test_what_a_preview_warns_of_is_shown_once(check):
    for name in "ab":
        write_rows(f"{name}.jsonl", [{"prompt": name, "answer": "2", "tools": [{"name": "add"}]}])
    assert check("data.sources=[a.jsonl, b.jsonl]").out.count("The template drops the tools.") == 1


def test_it_says_how_small_a_gain_the_held_out_prompts_can_show(check):
    write_rows("many.jsonl", [{"prompt": f"Pick {number}", "answer": "2"} for number in range(1000, 3000)])
    shown = check("evaluate.sources=[many.jsonl]", "evaluate.gate=proven", "iterations=10").out
    first, last = map(
        float, re.search(r"about ([\d.]+) can be proven at the first checkpoint, and ([\d.]+)", shown).groups()
    )
    assert 0.03 < first < 0.05 < last < 0.06 and "Any lead" not in shown
    assert "Any lead makes a new best" in check().out


def test_a_guard_must_name_a_source_of_the_gate(check):
    assert "A guard names 'train'" in check("evaluate.guards=[{source: train, max_drop: 0}]", code=2).err


def test_a_proven_gate_is_warned_of_prompts_that_repeat(check):
    write_rows("twice.jsonl", [{"prompt": f"Pick {500 + number % 40}", "answer": "2"} for number in range(80)])
    assert "40 of the gate's prompts repeat" in check("evaluate.sources=[twice.jsonl]", "evaluate.gate=proven").out
