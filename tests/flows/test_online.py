"""Small iterations between checkpoints, and the buffer of surplus groups."""

from dataclasses import replace
from pathlib import Path

import pytest

from ratchet import InputError, RatchetError, open_run, run_recipe
from ratchet.roles.trainer import SamplingTrainer
from ratchet.store.journal import Journal
from ratchet.store.location import open_store
from tests.support.data import ONLINE, write_rows
from tests.support.runs import stop_after_each_commit, stops, weights

pytestmark = pytest.mark.usefixtures("bare")


def entries(kind, name="demo"):
    return [entry for entry in Journal(open_store("runs") / name).entries if entry.kind == kind]


def result(run):
    return weights(run), run.table("examples"), run.table("steps")


def keys(groups):
    return [(group.iteration, group.draw) for group in groups]


@pytest.mark.parametrize("lora", ["false", "true"], ids=["own-model", "handed-over"])
@pytest.mark.slow
def test_the_sampler_gets_each_update_and_the_store_only_checkpoints(cli, recipe, lora):
    overrides = [*ONLINE, "select.refill=null", "iterations=4", f"train.lora={lora}", "train.learning_rate=1e-3"]
    assert "no checkpoint" in cli("run", recipe, *(f"--set={each}" for each in overrides)).out
    run = open_run("demo")
    for each in run.status()["iterations"]:
        assert [each[key] is not None for key in ("weights", "eval", "accepted")] == [each["index"] > 2] * 3
        assert set(run.table("samples", each["index"])["weights_from"].to_pylist()) == {each["index"] - 1}
        figures = each["stages"]["train"]["figures"]
        assert figures["sampler_gap"] < 1e-5 and (figures["kl"] > 1e-7 or each["index"] == 1)
    assert {path.parts[3] for path in Path("runs").rglob("*.safetensors")} == {"0003", "0004"}


def test_useless_groups_are_replaced_and_surplus_ones_are_served_first(recipe):
    run = run_recipe(recipe, overrides=[*ONLINE, "data.prompts_per_iteration=3"])
    batches, buffer = entries("batched"), []
    for batch, iteration in zip(batches, run.status()["iterations"], strict=True):
        fresh = dict.fromkeys(
            (batch.iteration, draw) for draw in run.table("examples", batch.iteration)["draw"].to_pylist()
        )
        assert keys([*batch.groups, *batch.waiting]) == [*buffer, *fresh]
        assert (len(batch.groups), iteration["stages"]["train"]["rows"]) == (3, 12)
        last_wave = len(run.table("prompts", batch.iteration)) - 3
        assert len(buffer) + sum(draw < last_wave for _, draw in fresh) < 3, "a wave too many"
        buffer = keys(batch.waiting)
    assert any(batch.waiting for batch in batches[:-1])
    assert max(len(run.table("prompts", batch.iteration)) for batch in batches) > 3
    # A group that waited was sampled by older weights, and the loss knows.
    assert max(run.table("steps")["sampler_gap"].to_pylist()) > 1e-3


def test_a_full_buffer_needs_no_sampling_and_old_groups_are_dropped_and_counted(recipe):
    run = run_recipe(recipe, overrides=[*ONLINE, "data.prompts_per_iteration=24", "select.refill.max_age=1"])
    stages = [each["stages"] for each in run.status()["iterations"]]
    assert [each["generate"]["rows"] for each in stages] == [96, 0, 96, 0, 96]
    assert {stage["state"] for stage in stages[1].values()} == {"complete", "skipped"}
    assert stages[1]["train"]["buffer"] == {
        "groups": 3,
        "from_buffer": 3,
        "waiting": 0,
        "dropped": {"too_old": stages[0]["select"]["rows"] - 24},
    }


def test_the_budget_ends_the_drawing(cli, recipe):
    overrides = [*ONLINE, "iterations=1", "data.prompts_per_iteration=4", "select.refill={groups: 10, max_prompts: 10}"]
    assert "raise select.refill.max_prompts" in cli("run", recipe, *(f"--set={each}" for each in overrides)).err
    assert [len(shard.draws) for shard in entries("shard") if shard.table == "prompts"] == [4, 4, 2]


def test_a_users_function_orders_the_groups(recipe):
    overrides = [*ONLINE, "iterations=2", "data.prompts_per_iteration=24", "select.refill.order=order.py:highest"]
    Path("order.py").write_text("def highest(prompt, rewards): return prompt")
    with pytest.raises(InputError, match=r"order\.py:highest gave no number for train:"):
        run_recipe(recipe, overrides=overrides)
    Path("order.py").write_text("def highest(prompt, rewards): return int(prompt[5:])")
    examples = run_recipe(recipe, overrides=overrides).table("examples").to_pylist()
    highest = sorted({(row["prompt"], row["draw"]) for row in examples}, reverse=True)
    assert [group.draw for batch in entries("batched") for group in batch.groups] == [draw for _, draw in highest[:6]]


def test_an_iteration_that_is_mostly_cut_off_leaves_the_buffer_as_it_was(recipe, monkeypatch):
    sample = SamplingTrainer.sample

    def cut_off_in_the_third(policy, *arguments):
        for outcome in sample(policy, *arguments):
            cut = [
                replace(each, finish_reason="length") if each.iteration == 3 and each.k else each
                for each in outcome.kept
            ]
            yield replace(outcome, kept=cut)

    monkeypatch.setattr(SamplingTrainer, "sample", cut_off_in_the_third)
    more = ["select.max_cut_off=0.5", "select.refill={groups: 4, max_age: 9}", "iterations=4", "checkpoint_every=4"]
    run = run_recipe(recipe, overrides=[*ONLINE, *more, "data.prompts_per_iteration=16"])
    _, before, skipped, after = entries("batched")
    assert before.waiting and before.waiting == skipped.waiting == after.groups[: len(before.waiting)]
    assert (skipped.groups, skipped.dropped) == ([], {"mostly_cut_off": len(run.table("examples", 3))})


def test_a_rejection_undoes_all_updates_since_head_and_drops_what_they_sampled(recipe):
    write_rows("valid.jsonl", [{"prompt": f"Pick {number}", "answer": "1"} for number in range(200, 212)])
    overrides = ["data.prompts_per_iteration=24", "select.refill.max_age=1", "evaluate.gate=improve", "iterations=4"]
    run = run_recipe(recipe, overrides=[*ONLINE, *overrides])
    third, fourth = entries("batched")[2:]
    assert {group.weights_from for group in third.waiting} == {2}
    assert fourth.dropped == {"rejected_weights": sum(group.rows for group in third.waiting)}
    assert {group.weights_from for group in fourth.groups} == {0}
    [step] = run.table("steps", 4).to_pylist()
    assert step["step"] == 1 and step["kl"] < 1e-9 and step["sampler_gap"] < 1e-5


def test_updates_are_saved_and_gated_before_a_run_stalls(recipe):
    Path("r.py").write_text("import glob\ndef r(response): return response == '2' or bool(glob.glob('runs/*/*/0002'))")
    reward = "score.rewards=[{kind: python, function: 'r.py:r'}]"
    with pytest.raises(RatchetError, match=r"nothing to train on.*tied"):
        run_recipe(recipe, overrides=[*ONLINE, reward, "select.refill=null", "checkpoint_every=9", "stall_after=2"])
    run = open_run("demo")
    assert [each["accepted"] for each in run.status()["iterations"]] == [None, None, True]
    assert run.table("steps")["iteration"].to_pylist() == [1] * entries("trained")[0].steps


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        ["train.batch_size=8", "train.snapshot_minutes=0", "train.reference=previous", "select.fixed=[fixed.jsonl]"],
        ["select.method=pairs", "train.loss=dpo", "train.restart=true", "select.accumulate=true", "iterations=3"],
    ],
    ids=["grpo", "dpo"],
)
def test_stopped_after_any_commit_an_online_run_ends_as_an_unbroken_one(recipe, monkeypatch, more):
    write_rows("fixed.jsonl", [{"prompt": f"Pick {number}", "response": "2"} for number in range(500, 509)])
    overrides = [*ONLINE, "iterations=4", "generate.shard_size=64", *more]
    unbroken = run_recipe(recipe, name="unbroken", overrides=overrides)
    asked = stop_after_each_commit(monkeypatch)
    for _ in stops("unbroken"):
        with pytest.raises(RatchetError, match="Stopped"):
            run_recipe(recipe, overrides=overrides)
    assert result(run_recipe(recipe, overrides=overrides)) == result(unbroken)
    assert any(batch.waiting for batch in entries("batched")[:-1])
    assert set(asked.values()) == {1}
