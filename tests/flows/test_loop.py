"""Whole runs on a tiny model, through the flow and a real Prefect server."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, pipeline

from ratchet import InputError, RatchetError, load_recipe, open_run, run_recipe
from ratchet.errors import TransientError
from ratchet.loop.driver import drive
from ratchet.roles.trainer import SamplingTrainer
from ratchet.store.disk import LocalStore
from ratchet.store.journal import Journal, TakenOver
from ratchet.store.location import open_store
from tests.support import models
from tests.support.data import ONLINE, read_rows, snapshot, write_rows
from tests.support.processes import wait_for
from tests.support.runs import stop_after_each_commit, stops, weights
from tests.support.service import ask_prefect

pytestmark = pytest.mark.usefixtures("prefect", "inline")

ALREADY_RIGHT = [{"prompt": f"Pick {number}", "answer": "1"} for number in range(200, 212)]


def entries(name="demo"):
    return Journal(open_store("runs") / name).entries


def python_reward(body):
    Path("reward.py").write_text(f"import os\ndef reward(prompt, response, answer):\n    {body}")
    return "score.rewards=[{kind: python, function: 'reward.py:reward'}]"


def test_a_run_improves_the_model_and_exports_it(cli, recipe, store_url):
    shown = cli("run", recipe, "--store", store_url, "--set", "evaluate.test=[test.jsonl]")
    assert "new best (+1.000, " in shown.out and "Next: ratchet export demo --to demo-best --store" in shown.out
    assert "iteration 1 generate" in shown.err and "\x1b" not in shown.err and "\r" not in shown.err

    status = json.loads(cli("status", "demo", "--json", "--store", store_url).out)
    assert [status[key] for key in ("run", "state", "best", "head")] == ["demo", "complete", 1, 2]
    assert (status["baseline"]["reward"], status["baseline"]["finished"]) == (0, 1)
    assert (status["test"]["baseline"]["reward"], status["test"]["best"]["reward"]) == (0, 1)
    for iteration in status["iterations"]:
        done = iteration["stages"]
        assert list(done) == ["blend", "generate", "score", "select", "train", "evaluate"]
        assert {stage["state"] for stage in done.values()} == {"complete"}
        assert done["select"]["rows"] + sum(done["select"]["dropped"].values()) == done["generate"]["rows"] == 48
    assert set(open_run("demo", store_url).table("test_scores")["iteration"].to_pylist()) == {0, 1}
    assert "complete" in cli("status", "--store", store_url).out
    assert "kept" in cli("status", "demo", "--store", store_url).out

    cli("export", "demo", "--to", "best", "--store", store_url)
    reply = pipeline("text-generation", "best", device="cpu")(
        [{"role": "user", "content": "Pick 777"}], do_sample=False
    )
    assert reply[0]["generated_text"][-1]["content"] == "2"
    assert "not an empty folder" in cli("export", "demo", "--to", "best", "--store", store_url, code=2).err
    assert "It has: 0, 1, 2" in cli("export", "demo", "--to", "x", "--iteration", 7, "--store", store_url, code=2).err
    assert "Did you mean 'demo'" in cli("status", "dmeo", "--store", store_url, code=2).err


def test_prefect_sees_a_task_for_each_stage(recipe, prefect):
    run_recipe(load_recipe(recipe), name="seen", overrides=["iterations=1"])
    query = {"flow_runs": {"name": {"any_": ["seen"]}}, "task_runs": {"state": {"type": {"any_": ["COMPLETED"]}}}}
    names = ["blend", "generate", "score", "select", "train", "evaluate"]
    expected = {"iteration 0 evaluate", *(f"iteration 1 {stage}" for stage in names)}
    tasks = f"{prefect}/task_runs/filter"
    wait_for(lambda: {each["name"] for each in ask_prefect("POST", tasks, query).json()} == expected)


@pytest.mark.usefixtures("bare")
def test_the_journal_names_every_file_and_only_heads_resume_state_stays(recipe):
    run_recipe(recipe)
    named = set()
    for entry in entries():
        assert all(number < entry.number for number in getattr(entry, "inputs", ()))
        if entry.kind == "shard":
            assert pq.read_table(f"runs/demo/{entry.file.key}").num_rows == entry.rows
            named |= {file.key for file in (entry.file, entry.dropped_file) if file}
        if entry.kind == "trained":
            named |= {file.key for file in [*entry.model, entry.steps_file]}
    named |= {file.key for file in [entry for entry in entries() if entry.kind == "state_stored"][-1].resume_state}
    assert {str(path.relative_to("runs/demo")) for path in snapshot("runs/demo/iterations")} == named


@pytest.mark.usefixtures("bare")
def test_a_ruinous_candidate_is_rejected_and_export_gives_the_starting_model(cli, recipe, tiny_model):
    write_rows("valid.jsonl", ALREADY_RIGHT)
    assert "rejected" in cli("run", recipe, "--set", "train.learning_rate=1").out
    run = open_run("demo")
    status = run.status()
    assert [status[key] for key in ("state", "best", "head")] == ["complete", 0, 0]
    assert [iteration["accepted"] for iteration in status["iterations"]] == [False, False]
    run.export("out")
    assert Path("out/model.safetensors").read_bytes() == (tiny_model / "model.safetensors").read_bytes()

    # The second iteration took fresh prompts, and sampled from head and not from the ruins.
    assert len(set(run.table("prompts")["prompt_id"].to_pylist())) == 24
    untrained = run_recipe(recipe, name="untrained", overrides=["train.learning_rate=0"])
    assert run.table("samples", 2)["logprobs"] == untrained.table("samples", 2)["logprobs"]


@pytest.mark.usefixtures("bare")
def test_a_candidate_whose_answers_break_the_reward_is_rejected(recipe):
    # Training teaches the answer 2, which the starting model's greedy answers never are.
    breaks_on_two = python_reward("return 1 / (int(response) - 2)").replace("score.", "evaluate.")
    status = run_recipe(recipe, overrides=[breaks_on_two, "iterations=1"]).status()
    assert (status["state"], status["head"], status["iterations"][0]["gate"]["more_unscored"]) == ("complete", 0, True)


@pytest.mark.usefixtures("bare")
def test_a_reward_that_goes_down_does_not_cost_a_good_candidate(recipe):
    down = "os.path.exists('runs/demo/iterations/0001/train') and not os.path.exists('mended')"
    overrides = [python_reward(f"return None if {down} else response == answer"), "iterations=1"]
    with pytest.raises(RatchetError, match="12 of 12 responses are unscored"):
        run_recipe(recipe, overrides=overrides)
    Path("mended").touch()
    assert run_recipe(recipe, overrides=overrides).status()["best"] == 1


@pytest.mark.usefixtures("bare")
def test_patience_stops_a_run_and_more_of_it_goes_on(recipe):
    for patience, iterations in [(1, 2), (2, 3)]:
        status = run_recipe(recipe, overrides=["iterations=9", f"evaluate.patience={patience}"]).status()
        assert (status["state"], status["best"], len(status["iterations"])) == ("stopped", 1, iterations)


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ("generate.max_new_tokens=1", "Raise generate.max_new_tokens"),
        ("select.min_reward=2", "Lower select.min_reward"),
    ],
)
@pytest.mark.usefixtures("bare")
def test_with_nothing_to_train_on_a_run_stalls_and_names_the_setting(cli, recipe, change, advice):
    assert advice in cli("run", recipe, "--set", change, "--set", "iterations=50", code=1).err.splitlines()[-1]
    status = open_run("demo").status()
    assert status["state"] == "stalled"
    assert [(each["accepted"], each["weights"], each["eval"]) for each in status["iterations"]] == [(None,) * 3] * 3
    assert "nothing to train on" in cli("status", "demo").out


@pytest.mark.slow
@pytest.mark.parametrize("gate", ["not_worse", "improve"])
@pytest.mark.usefixtures("bare")
def test_stopped_after_any_commit_a_run_ends_as_an_unbroken_one_and_redoes_nothing(recipe, monkeypatch, gate):
    options = {"overrides": ["iterations=3", f"evaluate.gate={gate}", "generate.shard_size=32", "train.warmup_steps=4"]}
    unbroken = run_recipe(recipe, name="unbroken", **options)
    asked = stop_after_each_commit(monkeypatch)
    for _ in stops("unbroken"):
        with pytest.raises(RatchetError, match="Stopped"):
            run_recipe(recipe, **options)
    resumed = run_recipe(recipe, **options)
    assert weights(resumed) == weights(unbroken)
    assert resumed.table("examples") == unbroken.table("examples")
    assert set(asked.values()) == {1}
    assert len(list(Path("runs/demo").rglob("part-*.safetensors"))) == 1


@pytest.mark.usefixtures("bare")
def test_a_finished_run_is_left_alone_and_more_iterations_continue_it(recipe):
    run_recipe(recipe, overrides=["iterations=1"])
    before = snapshot("runs")
    run_recipe(recipe, overrides=["iterations=1"])
    assert snapshot("runs") == before
    Path("moved").mkdir()
    write_rows("moved/train.jsonl", read_rows("train.jsonl"))
    continued = run_recipe(recipe, overrides=["data.sources.0.path=moved/train.jsonl"])
    assert weights(continued) == weights(run_recipe(recipe, name="unbroken"))


@pytest.mark.usefixtures("bare")
def test_a_change_that_shapes_results_is_refused_and_nothing_is_overwritten(recipe, tiny_model):
    shutil.copytree(tiny_model, "model")
    base = ["iterations=1", "model=./model", python_reward("return response == answer")]
    run_recipe(recipe, overrides=base)
    Path("model/results.json").write_text("{}")
    run_recipe(recipe, overrides=base)
    before = snapshot("runs")

    def refused(message, *overrides):
        with pytest.raises(InputError, match=message):
            run_recipe(recipe, overrides=[*base, "iterations=2", *overrides])
        assert snapshot("runs") == before

    refused("train.learning_rate: was 0.003, is now 0.5", "train.learning_rate=0.5")
    refused("model: was .*, is now .*other", f"model={models.save(models.random_model(), Path('other'))}")
    python_reward("return 1")
    refused("score.rewards.0: .*reward.py:reward has been edited")
    write_rows("train.jsonl", read_rows("train.jsonl")[1:])
    refused("data.sources.0: .*train.jsonl has been edited")
    models.save(models.random_model(), Path("model"))
    refused("model: .*model has been edited")
    with pytest.raises(InputError, match="no longer the model"):
        open_run("demo").export("out", iteration=0)


def test_a_reward_that_never_worked_can_be_mended_in_the_same_run(recipe):
    with pytest.raises(RatchetError, match=r"12 of 12 responses are unscored.*NameError.*line 3"):
        run_recipe(recipe, overrides=[python_reward("return respons == answer")])
    assert open_run("demo").status()["state"] == "failed"
    assert run_recipe(recipe, overrides=[python_reward("return response == answer")]).status()["best"] == 1


@pytest.mark.usefixtures("bare")
def test_rows_that_failed_while_a_reward_was_down_are_scored_on_resuming(recipe, monkeypatch):
    overrides = [python_reward("return None if 'DOWN' in os.environ and 'Pick 1' in prompt else response == answer")]
    with monkeypatch.context() as patch, pytest.raises(RatchetError, match=r"48 of 48 .*score\.max_unscored"):
        patch.setenv("DOWN", "1")
        run_recipe(recipe, overrides=overrides)
    assert run_recipe(recipe, overrides=[*overrides, "generate.shard_size=4"]).table("scores")["reward"].null_count == 0


@pytest.mark.parametrize("damaged", [0, 1, 2])
@pytest.mark.usefixtures("bare")
@pytest.mark.slow
def test_training_resumes_from_the_newest_snapshot_that_is_whole(cli, recipe, monkeypatch, damaged):
    options = ["--set=iterations=1", "--set=train.batch_size=1", "--set=train.snapshot_minutes=0"]
    cli("run", recipe, *options[:2], "--name=unbroken")
    step, taken = SamplingTrainer.step, []

    def fail_once_at_the_fifth(trainer, index):
        taken.append(index)
        if len(taken) == 5:
            raise RatchetError("Stopped.")
        return step(trainer, index)

    monkeypatch.setattr(SamplingTrainer, "step", fail_once_at_the_fifth)
    cli("run", recipe, *options, code=1)
    kept = [entry for entry in entries() if entry.kind == "snapshot"][-2:]
    assert {str(path.relative_to("runs/demo")) for path in Path("runs/demo").rglob("part-*")} == {
        entry.resume_state[0].key for entry in kept
    }
    for entry in kept[2 - damaged :]:
        Path("runs/demo", entry.resume_state[0].key).write_bytes(b"damaged")
    assert cli("run", recipe, *options).err.count("is damaged") == damaged
    assert taken[5] == [4, 3, 0][damaged]
    assert weights(open_run("demo")) == weights(open_run("unbroken"))
    assert len(list(Path("runs/demo").rglob("part-*"))) == 1


@pytest.mark.usefixtures("bare")
@pytest.mark.slow
def test_lora_exports_a_merged_model_with_its_adapter_and_resumes_exactly(recipe, tiny_model):
    overrides = ["train.lora.rank=4", "train.learning_rate=0.01"]
    run_recipe(recipe, overrides=[*overrides, "iterations=1"])
    run = run_recipe(recipe, overrides=overrides)
    assert weights(run) == weights(run_recipe(recipe, name="unbroken", overrides=overrides))
    run.export("out", iteration=2)
    merged, start = (AutoModelForCausalLM.from_pretrained(folder) for folder in ("out", tiny_model))
    ids = torch.arange(20)[None]
    assert torch.equal(merged.lm_head.weight, start.lm_head.weight)
    assert not torch.allclose(merged(ids).logits, start(ids).logits, atol=0.01)
    adapted = PeftModel.from_pretrained(start, "out/adapter")
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits, atol=1e-4, rtol=1e-4)
    with pytest.raises(InputError, match=r"train\.lora"):
        run_recipe(recipe)


@pytest.mark.parametrize("fault", ["upload", "commit"])
@pytest.mark.slow
def test_a_transient_fault_is_retried_without_a_duplicate_or_another_result(recipe, monkeypatch, fault):
    expected, faults = run_recipe(recipe, name="unbroken"), []
    method = {"upload": "_upload", "commit": "create"}[fault]
    original = getattr(LocalStore, method)

    def fail_once_after_writing(store, *arguments):
        result = original(store, *arguments)
        if not faults and (fault == "upload" or b'"table": "samples"' in arguments[1]):
            faults.append(fault)
            raise TransientError("The connection was reset.")
        return result

    monkeypatch.setattr(LocalStore, method, fail_once_after_writing)
    run = run_recipe(recipe)
    assert faults and weights(run) == weights(expected) and run.table("samples") == expected.table("samples")


@pytest.mark.slow
def test_lost_updates_are_made_again_for_a_retried_stage_and_for_a_separate_sampler(recipe, monkeypatch):
    overrides = [*ONLINE, "train.lora=true", "train.learning_rate=3e-3", "iterations=3", "select.refill=null"]
    unbroken, append = run_recipe(recipe, name="unbroken", overrides=overrides), Journal.append
    faults = {(2, "updated"): TransientError("The trainer was killed."), (3, "shard"): RatchetError("Stopped.")}

    def fail_before_committing(journal, entry, writer):
        if fault := faults.pop((getattr(entry, "iteration", 0), entry.kind), None):
            raise fault
        append(journal, entry, writer)

    monkeypatch.setattr(Journal, "append", fail_before_committing)
    with pytest.raises(RatchetError, match="Stopped"):
        run_recipe(recipe, overrides=overrides)
    assert weights(run_recipe(recipe, overrides=overrides)) == weights(unbroken) and not faults


def test_a_live_writer_is_respected_and_one_that_seems_dead_is_fenced_off(recipe, monkeypatch):
    with pytest.raises(TakenOver), drive(load_recipe(recipe), None, None) as first:
        assert open_run("demo").status()["state"] == "running"
        with pytest.raises(InputError, match="is being written by process"):
            run_recipe(recipe)
        monkeypatch.setattr("ratchet.store.heartbeat.SECONDS_UNTIL_DEAD", 0)
        assert open_run("demo").status()["state"] == "interrupted"
        run_recipe(recipe)
        first.evaluate(0)
    assert [entry.kind for entry in entries() if entry.writer_id == first.run.writer.id] == ["opened"]
    assert open_run("demo").status()["state"] == "complete"


@pytest.mark.usefixtures("bare")
def test_overlapping_and_overlong_prompts_are_counted(cli, recipe):
    extra = [{"prompt": "Pick 200", "answer": "2"}, {"prompt": "x" * 300, "answer": "2"}]
    write_rows("train.jsonl", [*read_rows("train.jsonl")[:11], *extra])
    assert "also evaluation prompts" in cli("run", recipe, "--set", "iterations=1").err
    status = open_run("demo").status()
    assert status["sources"]["data.sources.0"] == {"rows": 12, "dropped": {"in_evaluation": 1}}
    generate = status["iterations"][0]["stages"]["generate"]
    assert (generate["rows"], generate["dropped"]) == (44, {"prompt_too_long": 4})
