import json
import shutil
from pathlib import Path

import pytest

from ratchet import load_recipe, open_run
from tests.support import starting
from tests.support.data import write_rows


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return starting.all_rounder(tmp_path_factory.mktemp("all-rounder"))


def rows_of(kind):
    return write_rows("rows.jsonl", map(starting.KINDS[kind], range(8)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", starting.KINDS)
def test_the_recipe_runs_with_no_edit(cli, bare, model, kind):
    if kind == "code" and not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed")
    said = cli("init", rows_of(kind), "--model", model).out
    assert Path("job.yaml").read_text() in said
    assert "6 rows to train on and 2 for the gate" in said
    assert "is ignored" not in said
    cli("run", "job.yaml")
    status = open_run("job", "runs").status()
    assert status["state"] == "complete"
    assert any(each["weights"] for each in status["iterations"][1:])


@pytest.mark.slow
def test_a_recipe_in_another_folder_finds_its_files_and_a_base_model_gets_plain_text(cli, inline, model):
    base = starting.without_a_template(shutil.copytree(model, Path("base")))
    Path("recipes").mkdir()
    Path("schema.json").write_text('{"type": "object"}')
    cli(
        "init",
        rows_of("json"),
        "--model",
        base,
        "--reward",
        "json:schema.json",
        "-o",
        "recipes/a.yaml",
        "--set",
        "seed=7",
    )
    assert "schema: ../schema.json" in Path("recipes/a.yaml").read_text()
    recipe = load_recipe("recipes/a.yaml")
    assert (recipe.model, recipe.data.sources[0].path) == (str(base.absolute()), str(Path("rows.jsonl").absolute()))
    assert (recipe.seed, recipe.generate.stop) == (7, ["\nQuestion:"])


def test_nothing_is_overwritten_and_a_refusal_writes_nothing(cli):
    Path("job.yaml").write_text("mine")
    assert "never overwrites" in cli("init", rows_of("numbers"), code=2).err
    assert Path("job.yaml").read_text() == "mine"
    write_rows("rows.jsonl", [{"q": "1 + 1?", "a": 2}])
    assert "--set data.sources.0.columns" in cli("init", "rows.jsonl", "-o", "new.yaml", code=2).err
    assert not Path("new.yaml").exists()


def tried(cli, model, kind, settings, *flags):
    rows_of(kind)
    recipe = {"model": str(model), "data": {"sources": ["rows.jsonl"]}, "generate": {"max_new_tokens": 4}}
    if settings.get("generate", {}).get("by") != "data":
        recipe |= {"score": {"rewards": [{"kind": "math"}]}, "select": {"min_reward": 1}}
    Path("job.yaml").write_text(json.dumps(recipe | settings))
    said = cli("check", "job.yaml", "--try", 4, *flags).out
    assert not Path("runs").exists()
    return json.loads(said) if "--json" in flags else said


def pattern(text):
    return {"score": {"rewards": [{"kind": "regex", "pattern": text}]}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings", "verdict", "may_fail"),
    [
        ("numbers", {"select": {"method": "groups"}, "train": {"loss": "grpo"}}, "learns", False),
        ("numbers", pattern("never"), "all_wrong", True),
        ("numbers", pattern("."), "all_right", False),
        ("numbers", {"generate": {"max_new_tokens": 1}}, "cut_off", True),
        ("numbers", {"phases": [{"name": "a"}, {"name": "b"}]}, "learns", False),
        ("pairs", {"generate": {"by": "data"}, "train": {"loss": "dpo"}}, "learns", False),
    ],
)
def test_a_trial_says_whether_there_is_anything_to_learn(cli, inline, model, kind, settings, verdict, may_fail):
    found = tried(cli, model, kind, settings, "--json")
    assert (found["try"]["verdict"], found["may_fail"]) == (verdict, may_fail)
    assert len(found["try"]["samples"]) == (8 if kind == "pairs" else 16)
    assert found["try"]["projected_seconds"].keys() >= {"train", "evaluate"}


@pytest.mark.slow
@pytest.mark.parametrize("how", [{"generate": {"by": "teacher", "max_new_tokens": 4}}, {"train": {"loss": "distill"}}])
def test_a_trial_asks_the_teacher(cli, inline, model, how):
    found = tried(cli, model, "numbers", {"teacher": {"model": str(model)}, **how}, "--json")["try"]
    assert (found["verdict"], "train" in found["projected_seconds"]) == ("learns", True)


@pytest.mark.slow
def test_a_trial_shows_responses_and_scales_their_time_to_the_run(cli, inline, model, monkeypatch):
    ticks = iter(range(10**6))  # each thing that is timed takes a second
    monkeypatch.setattr("ratchet.preflight.rehearsal.time", type("Clock", (), {"monotonic": lambda: next(ticks)}))
    said = tried(cli, model, "numbers", {"iterations": 2}, "--set", "data.prompts_per_iteration=20")
    assert all(part in said for part in ("reference  2", "  1  2\n", "  0  Paris\n", "Of 16 responses to 4 prompts"))
    assert "generate 10.0 s" in said
