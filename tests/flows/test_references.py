"""`run:NAME` as a model and as a source."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from ratchet import InputError, open_run, rerun, run_recipe
from ratchet.history import pins
from ratchet.history.pruning import prune
from ratchet.loop import driver
from ratchet.report.verify import verify
from ratchet.store.location import open_store
from tests.support.data import read_rows
from tests.support.runs import weights
from tests.support.stand_in import BEST_THIRD_OF_FIVE


@pytest.fixture
def first(stand_in_recipe):
    """The run `demo`, whose best is the third of five checkpoints."""
    run_recipe(stand_in_recipe, overrides=BEST_THIRD_OF_FIVE)
    return stand_in_recipe


def start_of(run):
    return run.lineage()["model"]["digest"]


@pytest.mark.slow
def test_a_reference_is_resolved_once(stand_in_recipe):
    before = run_recipe(stand_in_recipe, overrides=[*BEST_THIRD_OF_FIVE, "iterations=2"]).status()["best"]
    run_recipe(stand_in_recipe, name="next", overrides=["model=run:demo", "iterations=1"])
    demo = run_recipe(stand_in_recipe, overrides=BEST_THIRD_OF_FIVE)
    assert before != demo.status()["best"] == 3
    resumed = run_recipe(stand_in_recipe, name="next", overrides=["model=run:demo", "iterations=2"])
    assert resumed.status()["references"] == [
        {"location": "run:demo", "use": "model", "run": "demo", "iteration": before}
    ]
    assert rerun("next", "2", name="branch").status()["references"] == resumed.status()["references"]
    assert start_of(run_recipe(stand_in_recipe, name="new", overrides=["model=run:demo"])) == weights(demo)[2]


@pytest.mark.slow
def test_pruning_and_retention_keep_what_another_run_names(first, cli):
    run_recipe(first, name="next", overrides=["model=run:demo@2", "iterations=1"])
    assert "iteration 2: the run next" in cli("prune", "demo").out
    run_recipe(first, overrides=[*BEST_THIRD_OF_FIVE, "iterations=6", "keep_checkpoints=0"])
    assert open_run("demo").export("kept", iteration=2) == 2
    with pytest.raises(InputError, match="iteration 1 of 'demo' has been pruned"):
        run_recipe(first, name="late", overrides=["model=run:demo@1"])
    shutil.rmtree("runs/next")
    assert 2 in prune(open_store(None), "demo", 0, dry_run=False).checkpoints


@pytest.mark.slow
def test_a_checkpoint_that_a_rerun_inherits_is_kept_in_its_own_run(first):
    rerun("demo", "5", name="branch")
    run_recipe(first, name="next", overrides=["model=run:branch@2", "iterations=1"])
    for name in ("branch", "demo"):
        prune(open_store(None), name, 0, dry_run=False)
    assert len(weights(run_recipe(first, name="next", overrides=["model=run:branch@2", "iterations=2"]))) == 2


def test_verify_checks_the_model_and_the_examples_that_a_run_names(first, cli):
    run_recipe(first, name="next", overrides=["model=run:demo@2", "select.fixed=[run:demo@1]", "iterations=1"])
    store = open_store(None)
    assert not verify(store, "next").faults
    [model], [examples], [unnamed] = (
        Path("runs/demo/iterations").glob(each)
        for each in ("0002/train/*/model/weights", "0001/select/examples/*", "0002/select/examples/*")
    )
    for path in (model, examples, unnamed):
        path.write_text("damaged")
    assert {fault.path for fault in verify(store, "next").faults} == {str(model.absolute()), str(examples.absolute())}
    shown = cli("verify", "next", code=1).out
    assert "the model that run:demo@2 stands for" in shown and "`ratchet repair demo`" in shown
    assert "`ratchet repair next`" not in shown
    shutil.rmtree("runs/demo")
    assert any("no run 'demo'" in fault.problem for fault in verify(store, "next").faults)


def test_a_run_that_loses_the_race_with_a_prune_is_told(first, monkeypatch):
    def prune_first(*arguments):
        prune(open_store(None), "demo", 0, dry_run=False)
        require_pinned(*arguments)

    require_pinned = pins.require_pinned
    monkeypatch.setattr(driver.pins, "require_pinned", prune_first)
    with pytest.raises(InputError, match="run:demo@2 was pruned while this run was starting"):
        run_recipe(first, name="next", overrides=["model=run:demo@2"])


@pytest.mark.slow
def test_lineage_crosses_runs(first, cli):
    run_recipe(first, name="second", overrides=["model=run:demo@2", "iterations=1"])
    third = run_recipe(first, name="third", overrides=["model=run:second@0", "iterations=1"])
    assert start_of(third) == weights(open_run("demo"))[1]
    earlier = third.lineage(1)["earlier_runs"]
    assert [(each["run"], each["iteration"], each["used_as"]) for each in earlier] == [
        ("demo", 2, ["the start of second"]),
        ("second", 0, ["the start of third"]),
    ]
    assert [each["iteration"] for each in earlier[0]["lineage"]["training"]] == [2, 1]
    assert set(third.source_rows(1)["run"].to_pylist()) == {"third", "demo"}
    assert "From the run demo, iteration 2: the start of second." in cli("lineage", "third").out
    third.export("start", iteration=0)
    assert Path("start/weights").read_text() == start_of(third)
    shutil.rmtree("runs/second")
    assert "no longer has that run" in cli("lineage", "third").out


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model=run:dem", "model is run:dem. There is no run 'dem' .* Did you mean 'demo'"),
        ("model=run:next", "this very run: a circle"),
        ("model=run:demo@9", "iteration 9 of 'demo' does not exist. That run has: 0, 1, 2, 3, 4, 5"),
        ("data.sources=[run:demo@9]", "has finished 5 iterations, and no iteration 9"),
        ("data.sources=[{path: run:demo, growing: true}]", "cannot be growing"),
        ("score.rewards=[{kind: model, model: run:demo}]", "has no trained reward head"),
    ],
)
def test_a_wrong_reference_is_refused_before_anything_is_written(first, override, message):
    with pytest.raises(InputError, match=message):
        run_recipe(first, name="next", overrides=[override])
    assert not Path("runs/next").exists()


@pytest.mark.slow
def test_a_source_is_the_kept_examples_and_stays_so_when_the_run_goes_on(first, cli):
    examples = open_run("demo").table("examples").to_pylist()
    cli("blend", "run:demo@2", "-o", "second.jsonl")
    second = [(row["prompt"], row["response"]) for row in examples if row["iteration"] == 2]
    assert sorted((row["prompt"], row["response"]) for row in read_rows("second.jsonl")) == sorted(second)
    overrides = ["select.fixed=[run:demo]", "iterations=1"]
    run_recipe(first, name="next", overrides=overrides)
    run_recipe(first, overrides=[*BEST_THIRD_OF_FIVE, "iterations=6"])
    status = run_recipe(first, name="next", overrides=[*overrides, "iterations=2"]).status()
    assert status["sources"]["select.fixed.0"]["rows"] == len(examples)


def test_a_run_that_made_pairs_gives_pairs(stand_in_recipe):
    dpo = ["select={method: pairs}", "train.loss=dpo", "iterations=1"]
    pairs = run_recipe(stand_in_recipe, overrides=dpo).status()["iterations"][0]["stages"]["select"]["pairs"]
    run = run_recipe(stand_in_recipe, name="next", overrides=[*dpo, "select.fixed=[run:demo]"])
    assert run.status()["sources"]["select.fixed.0"]["rows"] == pairs
    assert {(row["response"][:5], bool(row["beats"])) for row in run.table("fixed").to_pylist()} == {
        ("right", True),
        ("wrong", False),
    }


@pytest.mark.slow
def test_a_lora_runs_model_serves_as_its_export_does(recipe, store_url, bare, cli):
    lora = ["train.lora={rank: 4}", "iterations=1", "train.learning_rate=3e-2"]
    run_recipe(recipe, store=store_url, overrides=lora).export("exported", iteration=1)
    by_name, by_folder = (
        run_recipe(recipe, name=name, store=store_url, overrides=[*lora, f"model={model}", "select.min_reward=0"])
        for name, model in {"by-name": "run:demo@1", "by-folder": "exported"}.items()
    )
    assert weights(by_name) == weights(by_folder) != [None]
    assert "ready to run" in cli("check", recipe, "--set=model=run:demo@1", "--name=new", "--store", store_url).out

    for model, output in {"run:demo@1": "a", "exported": "b"}.items():
        cli("train", "run:demo", "--model", model, "-o", output, "--store", store_url)
    a, b = (load_file(f"{each}/model.safetensors") for each in "ab")
    assert all(a[name].equal(b[name]) for name in a)
    options = "--set=generate.max_new_tokens=4", "--reward=regex:2", "--json", "--store", store_url
    found = json.loads(cli("evaluate", "valid.jsonl", "--model=exported", "--against=run:demo@1", *options).out)
    assert found["reward"] == found["against"]["reward"]
