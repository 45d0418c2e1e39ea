"""Branching a run from one of its stages."""

import shutil
from pathlib import Path

import pytest

from ratchet import InputError, RatchetError, open_run, rerun, run_recipe
from ratchet.roles.trainer import SamplingTrainer
from ratchet.store.journal import Journal
from ratchet.store.location import open_store
from tests.support.data import ONLINE, read_rows, snapshot, write_rows
from tests.support.runs import weights

pytestmark = pytest.mark.usefixtures("bare")

OWN_TABLES = {
    "blend": {"prompts", "samples", "scores", "examples", "eval_samples", "eval_scores"},
    "score": {"scores", "examples", "eval_samples", "eval_scores"},
    "train": {"eval_samples", "eval_scores"},
    "evaluate": {"eval_samples", "eval_scores"},
}


@pytest.fixture
def parent(recipe):
    return run_recipe(recipe)


def own_tables(name):
    entries = Journal(open_store("runs") / name).entries
    return {(entry.iteration, entry.table) for entry in entries if entry.kind == "shard"}


def test_a_rerun_refers_to_all_before_its_stage_and_leaves_its_parent_alone(cli, parent):
    before = snapshot("runs/demo")
    for stage, tables in OWN_TABLES.items():
        shown = cli("rerun", "demo", "--from", f"2:{stage}", "--name", stage)
        assert f"Branched from demo at 2:{stage}" in shown.out
        assert stage == "evaluate" or "with a fresh optimizer" in shown.err
        assert own_tables(stage) == {(2, table) for table in tables}
        assert [path.name for path in Path("runs", stage, "iterations").iterdir()] == ["0002"]
        assert open_run(stage).table("examples") == parent.table("examples")
    assert snapshot("runs/demo") == before
    assert weights(open_run("evaluate")) == weights(parent)
    assert weights(open_run("blend")) == weights(open_run("train"))
    assert open_run("train").table("steps", 2)["step"][0].as_py() == 1  # the optimizer is fresh

    grandchild = rerun("train", "3", name="third", overrides=["iterations=3"])
    assert (grandchild.export("out"), weights(grandchild)[:2]) == (1, weights(open_run("train")))
    assert Path("out/model.safetensors").read_bytes() in before.values()
    shown = cli("lineage", "third", "--iteration", 3).out
    assert shown.count("inherited") == 2 and "from train at 3:blend" in shown
    assert len(grandchild.source_rows(3)) == len(set(grandchild.table("examples")["prompt_id"].to_pylist()))
    grandchild.report("both.html", parent)
    assert "3:blend" in Path("both.html").read_text()


@pytest.mark.slow
def test_from_the_first_iteration_a_rerun_is_the_run_that_its_recipe_would_give(recipe, store_url, monkeypatch):
    dpo = ["select={method: pairs}", "train.loss=dpo"]
    run_recipe(recipe, store=store_url, overrides=["iterations=1"])
    expected = weights(run_recipe(recipe, name="expected", overrides=dpo))
    with monkeypatch.context() as patch, pytest.raises(RatchetError, match="Stopped"):
        patch.setattr(SamplingTrainer, "sample", lambda *_: (_ for _ in ()).throw(RatchetError("Stopped.")))
        rerun("demo", "1:select", name="dpo", store=store_url, overrides=[*dpo, "iterations=2"])
    assert open_run("dpo", store_url).status()["iterations"][0]["weights"] == expected[0]
    assert weights(rerun("demo", "1:select", name="dpo", store=store_url)) == expected


def test_under_another_reward_the_start_and_the_best_are_scored_again_and_not_sampled(parent):
    run = rerun("demo", "2:score", name="ones", overrides=["score.rewards=[{kind: regex, pattern: '^1$'}]"])
    status = run.status()
    assert (status["baseline"]["reward"], status["iterations"][0]["eval"]["reward"], status["best"]) == (1, 0, 0)
    assert status["iterations"][1]["gate"]["against"] == 0
    assert {each for each in own_tables("ones") if each[0] < 2} == {(0, "eval_scores"), (1, "eval_scores")}
    again = rerun("ones", "2:evaluate", name="again").status()
    assert [again[key] for key in ("baseline", "best", "head")] == [status[key] for key in ("baseline", "best", "head")]
    with pytest.raises(InputError, match="Rerun 'demo' instead"):
        rerun("ones", "1:train", name="earlier")


@pytest.mark.slow
def test_other_sources_are_read_from_their_start_and_other_held_out_prompts_are_answered(parent):
    write_rows("more.jsonl", [{"prompt": f"Pick {number}", "answer": "2"} for number in range(400, 430)])
    overrides = ["data.sources.1=more.jsonl", "evaluate.sources=[test.jsonl]", "iterations=3"]
    run = rerun("demo", "3:blend", name="more", overrides=overrides)
    assert sorted(run.table("prompts", 3)["source"].to_pylist()) == ["more"] * 6 + ["train"] * 6
    assert [len(run.table("eval_scores", iteration)) for iteration in range(4)] == [6, 6, 12, 6]


@pytest.mark.slow
def test_a_growing_source_can_move_or_be_replaced_and_the_card_names_the_earlier_data(recipe):
    for name, first in {"old": 400, "new": 500}.items():
        Path(name).mkdir()
        write_rows(f"{name}/{name}.jsonl", [{"prompt": f"Pick {first + n}", "answer": "2"} for n in range(first // 50)])
    run_recipe(recipe, overrides=["data.sources=[{path: old, growing: true}]", "iterations=1"])
    for name, changes, lowest, distinct in [
        ("moved", ["path=new"], 500, 10),
        ("fixed", ["path=train.jsonl", "growing=false"], 100, 12),
    ]:
        overrides = [*(f"data.sources.0.{each}" for each in changes), "iterations=2"]
        run = rerun("demo", "2", name=name, overrides=overrides)
        drawn = set(run.table("prompts", 2)["prompt"].to_pylist())
        assert len(drawn) == distinct and {prompt[5] for prompt in drawn} == {str(lowest)[0]}
        assert run.lineage(2)["training"][0]["steps"] == len(run.table("steps", 2)) > 0
    run.export("out")
    assert "| Training, before the branch | " in Path("out/README.md").read_text()


@pytest.mark.slow
def test_a_lora_run_goes_on_from_its_adapter(recipe):
    parent = run_recipe(recipe, overrides=["train.lora=true", "train.learning_rate=0.01", "iterations=1"])
    still = rerun("demo", "2", name="still", overrides=["train.learning_rate=0", "iterations=2"])
    assert weights(still) == weights(parent) * 2


@pytest.mark.slow
def test_an_online_run_branches_only_where_it_has_a_checkpoint_and_keeps_its_buffer(recipe):
    parent = run_recipe(recipe, overrides=[*ONLINE, "data.prompts_per_iteration=24", "select.refill.max_age=9"])
    with pytest.raises(InputError, match=r"no checkpoint\. Start from iteration 4"):
        rerun("demo", "5:train", name="new")
    for name, change, kept in [("rate", "train.learning_rate=1e-5", 3), ("plain", "select.scale_advantages=false", 0)]:
        stage = rerun("demo", "4", name=name, overrides=[change, "iterations=4"]).status()["iterations"][3]["stages"]
        assert stage["train"]["buffer"]["from_buffer"] == kept
    assert open_run("plain").samples(reason="recipe_changed").read_all()
    assert weights(rerun("demo", "3:evaluate", name="gate", overrides=["iterations=3"])) == weights(parent)[:3]


def test_a_stalled_run_goes_on_with_other_settings(recipe):
    with pytest.raises(RatchetError, match="ratchet rerun"):
        run_recipe(recipe, overrides=["select.min_reward=2", "stall_after=1"])
    assert rerun("demo", "2", name="new", overrides=["select.min_reward=1"]).status()["best"] == 2


@pytest.mark.slow
def test_mistakes_are_refused_with_the_stage_to_start_from_and_nothing_is_written(cli, recipe, parent, tiny_model):
    before = snapshot("runs")
    shutil.copytree(tiny_model, "other")
    Path("other/vocab.txt").touch()
    write_rows("seen.jsonl", read_rows("train.jsonl")[:3])
    for arguments, message in {
        "demo --from 2:train --set generate.n=8 --set select.top_k=2": "generate.n: was 4, is now 8",
        "demo --from 2:train --set select.top_k=2": "start from 2:select.",
        "demo --from 2:select --set select.method=conditional": "start from 2:generate.",
        "demo --from 2:train --set train.lora=true": "start from 1:train.",
        "demo --from 1:blend --set model=./other": "keeps its parent's starting model",
        "demo --from 2:train --set train.loss=dpo": "dpo needs the method pairs",
        "demo --from 2:evaluate --set evaluate.test=[seen.jsonl]": "or start from 1:blend",
        "demo --from 3:blend": "--set iterations=3",
        "demo --from 4:blend": "Start from 3 or before",
        "demo --from 2:scoring": "Did you mean 'score'",
        "demo --from train": "such as 2:select",
        "dmeo --from 1": "Did you mean 'demo'",
    }.items():
        assert message in cli("rerun", *arguments.split(), "--name", "new", code=2).err
    assert "not this rerun" in cli("rerun", "demo", "--from", 1, "--name", "demo", code=2).err
    assert (
        "ratchet rerun demo --from 3:select --name demo-from-3 --set iterations=3 --set select.top_k=2"
        in cli("run", recipe, "--set", "select.top_k=2", code=2).err
    )
    write_rows("train.jsonl", read_rows("train.jsonl")[1:])
    assert "train.jsonl has been edited" in cli("rerun", "demo", "--from", "2:score", "--name", "new", code=2).err
    assert snapshot("runs") == before
