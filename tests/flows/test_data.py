"""Sources in a run: the hold-out, filters, and what a resume or a rerun makes of them."""

from pathlib import Path

import pytest

from ratchet import InputError, rerun, run_recipe
from ratchet.preflight import inputs
from tests.support.data import read_rows, write_rows

pytestmark = pytest.mark.usefixtures("bare")

HOLD_OUT = ["evaluate.sources=[]", "evaluate.hold_out=0.2", "data.prompts_per_iteration=24", "generate.n=1"]


def drawn(run, table="prompts", iteration=None):
    return set(run.table(table, iteration)["prompt"].to_pylist())


def test_check_says_how_each_source_was_read_and_what_is_held_out(cli, recipe):
    write_rows("a.jsonl", [{"instruction": "Pick", "input": n, "target": 2, "easy": n > 3} for n in range(1, 24)])
    overrides = ["data.sources=[{path: a.jsonl, where: {easy: true}}]", "evaluate.sources=[]", "iterations=1"]
    shown = " ".join(cli("check", recipe, *(f"--set={each}" for each in overrides)).out.split())
    assert "'a': prompt from instruction + input; answer from target. 3 prompts are filtered out." in shown
    assert "2 prompts are held out for evaluation." in shown
    assert "so 2 of the prompts of 'a' are held out for the gate" in shown and "also evaluation" not in shown
    assert "The one iteration samples" in shown and "The one checkpoint is evaluated on 2 responses" in shown
    asked = cli("check", recipe, *(f"--set={each}" for each in [*overrides, "evaluate.hold_out=0.1"])).out
    assert "2 prompts are held out for evaluation." in asked and "held out for the gate" not in asked


def test_with_no_evaluation_source_a_share_is_held_out_and_a_rerun_may_not_measure_on_what_was_drawn(cli, recipe):
    run = run_recipe(recipe, overrides=[*HOLD_OUT, "select.min_reward=0", "iterations=1"])
    held_out = drawn(run, "eval_scores")
    assert len(held_out) == 6 and held_out | drawn(run) == {row["prompt"] for row in read_rows("train.jsonl")}
    assert len(drawn(run)) == 24
    assert len(run.samples(split="eval", source="train").read_all()) == 12
    run.export("out")
    assert "| Held-out, for the gate | " in Path("out/README.md").read_text()
    refusal = cli("rerun", "demo", "--from", "1:evaluate", "--name", "x", "--set", "evaluate.hold_out=0.3", code=2)
    assert "which 'demo' has drawn for training" in refusal.err
    fewer = rerun("demo", "1:evaluate", name="fewer", overrides=["evaluate.hold_out=0.1"])
    assert len(fewer.table("eval_scores", 0)) == 3 and drawn(fewer, "eval_scores") < held_out


@pytest.mark.parametrize("source", ["{path: train.jsonl, limit: 1}", "{path: '*.jsonl', growing: true}"])
def test_a_source_with_nothing_to_hold_out_asks_for_evaluation_sources(cli, recipe, source):
    shown = cli("check", recipe, "--set", "evaluate.sources=[]", "--set", f"data.sources=[{source}]", code=2)
    assert "needs evaluate.sources" in shown.err


@pytest.mark.slow
def test_an_edited_filter_or_image_setting_is_refused_with_the_stage_to_rerun_from(cli, recipe):
    Path("own.py").write_text("def keep(row):\n    return True\n")
    arguments = ["run", recipe, "--set", "iterations=1", "--set", "train.lora=true"]
    with_filter = [*arguments, "--set", "data.sources.0.filter=own.py:keep"]
    cli(*with_filter)
    assert "--from 2:generate" in cli(*with_filter, "--set", "image_processor={size: 8}", code=2).err
    assert "--from 1:train" in cli(*with_filter, "--set", "train.freeze_vision=false", code=2).err
    again = ["rerun", "demo", "--name", "new", "--set", "iterations=2", "--set", "train.freeze_vision=false"]
    assert "start from 1:train" in cli(*again, "--from", "2:train", code=2).err
    cli(*again, "--from", "1:train")
    assert "data.sources.0.filter" in cli(*arguments, code=2).err
    Path("own.py").write_text("def keep(row):\n    return row['prompt'] < 'Pick 120'\n")
    assert "own.py:keep has been edited" in cli(*with_filter, code=2).err


@pytest.mark.slow
def test_a_rerun_of_a_growing_source_minds_only_the_held_out_prompts_that_were_drawn(recipe):
    def add(name, numbers):
        write_rows(name, [{"prompt": f"Pick {number}", "answer": "2"} for number in numbers])

    overrides = ["data.sources=[{path: 'new-*.jsonl', growing: true}]", "select.min_reward=0"]
    add("new-b.jsonl", [*range(100, 112), 200])
    run_recipe(recipe, overrides=[*overrides, "iterations=1"])
    add("new-a.jsonl", [*range(400, 412), 201])
    add("seen.jsonl", [100])
    with pytest.raises(InputError, match="drawn for training"):
        rerun("demo", "2", name="seen", overrides=["evaluate.sources=[seen.jsonl]", "iterations=2"])
    run = rerun("demo", "2", name="new", overrides=["evaluate.test=[test.jsonl]", "iterations=2"])
    assert drawn(run, iteration=2) == {f"Pick {number}" for number in range(400, 412)}
    assert drawn(rerun("new", "2:select", name="again")) == drawn(run)


@pytest.mark.slow
def test_a_run_from_before_layouts_were_recognised_keeps_its_prompts(recipe, monkeypatch):
    write_rows("train.jsonl", [row | {"system": "S", "image": "absent.png"} for row in read_rows("train.jsonl")])
    with monkeypatch.context() as patch:
        listed = inputs.sources_at
        patch.setattr(inputs, "sources_at", lambda *a, **kw: [each.read_by(0) for each in listed(*a, **kw)])
        run_recipe(recipe, overrides=["iterations=1"])
    for run in (run_recipe(recipe), rerun("demo", "2", name="new")):
        assert len(drawn(run, iteration=2)) == 12 and "system" not in str(drawn(run))
    with pytest.raises(InputError, match=r"absent\.png does not exist"):
        run_recipe(recipe, name="fresh")
