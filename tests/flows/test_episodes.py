"""Whole runs, and single stages, whose model takes several turns."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from ratchet import InputError, RatchetError, open_run, run_recipe
from ratchet.calls import to_rows
from ratchet.models.locate import locate_model
from ratchet.roles.sampler import Sampler
from ratchet.store.journal import Journal
from ratchet.store.location import open_store
from tests.support import models
from tests.support.data import draw, read_rows, settings, write_rows
from tests.support.episodes import PICKS, PLAYS_PICKS, gap_to_the_trainer, qwen_like, write_code, write_picks
from tests.support.processes import running, wait_for
from tests.support.runs import weights

pytestmark = pytest.mark.slow
SET = [f"--set={each}" for each in PLAYS_PICKS]
SHORT = "--set=generate.max_new_tokens=6"


@pytest.fixture
def recipe(recipe, monkeypatch):
    write_picks()
    monkeypatch.setenv("TROUBLE", "trouble.py")
    write_code("", "trouble.py")
    return recipe


def shards(table, store="runs"):
    entries = Journal(open_store(store) / "demo").entries
    return [entry for entry in entries if entry.kind == "shard" and entry.table == table]


@pytest.mark.parametrize(("thinks", "rows"), [(True, 1), (False, 3)], ids=["extended", "rewritten"])
def test_over_three_turns_under_qwen3s_template_the_trainer_has_the_samplers_logprobs(tmp_path, thinks, rows):
    write_code(PICKS, "picks.py")
    model = qwen_like(tmp_path / "model", initializer_range=0.2)
    recipe = settings(
        device="cpu",
        data={"chat_template_args": {"enable_thinking": thinks}},
        generate={"environment": "picks.py:Picks", "max_new_tokens": 6, "batch_size": 5},
    )
    sampler = Sampler(recipe, start := locate_model(str(model)), tmp_path, 1, False, False)
    sampler.load(start)
    [outcome] = sampler.sample([[draw(number=each, row={"again": each}) for each in range(4)]], recipe.generate, 0)
    sampler.close()
    assert {sample.turns for sample in outcome.kept} == {3}
    counts = [len(to_rows(each.prompt_token_ids, each.token_ids, each.calls)) for each in outcome.kept]
    assert counts.count(rows) > 12  # a random reply may close a thought, which the template then drops
    assert gap_to_the_trainer(model, sampler._chat, outcome.kept) < 1e-4


@pytest.mark.parametrize(
    "method",
    [
        [],
        ["select={method: pairs}", "train={loss: dpo, learning_rate: 3e-3, batch_size: 2}"],
        ["select={method: groups}", "train={loss: grpo, learning_rate: 1e-3, batch_size: 12, lora: true}"],
    ],
    ids=["sft", "dpo", "grpo"],
)
def test_a_run_trains_on_whole_episodes(bare, recipe, method):
    run = run_recipe(recipe, overrides=[*PLAYS_PICKS, "evaluate.gate=off", *method])
    scores = run.table("scores", 1).to_pylist()
    assert len(scores) == 48 and all(row["reward"] == row["environment_reward"] for row in scores)
    assert sum(shard.counts["turns"] for shard in shards("samples")) == 2 * 48 * 3
    trained = run.status()["iterations"][0]["stages"]["train"]
    assert trained["figures"].get("sampler_gap", 0) < 1e-4
    assert len(set(weights(run))) == 2
    if not method:
        before, after = (sum(run.table("scores", each)["reward"].to_pylist()) / 48 for each in (1, 2))
        assert after > before + 0.1


def test_a_broken_episode_is_unscored_and_an_outage_is_not_stored(bare, recipe):
    overrides = [*PLAYS_PICKS, "iterations=1", "score.rewards=[{kind: length, limit: 100}]", "select.min_reward=null"]
    write_code("assert again >= 200, 'Down'", "trouble.py")
    with pytest.raises(RatchetError, match=r"48 of 48 .* unscored \(48 environment_error\).*AssertionError: Down"):
        run_recipe(recipe, overrides=overrides)
    assert shards("eval_samples") and not shards("samples")
    write_code("import random; assert again >= 200 or random.random() > 0.2, 'Down'", "trouble.py")
    rows = run_recipe(recipe, overrides=overrides).table("scores").to_pylist()
    broken = [row for row in rows if row["finish_reason"] == "broken"]
    assert 0 < len(broken) < 24 and {(row["reward"], row["unscored"][:17]) for row in broken} == {
        (None, "environment_error")
    }

    Path("picks.py").write_text(PICKS + "# edited")
    with pytest.raises(InputError, match=r"generate.environment: .*picks.py:Picks has been edited"):
        run_recipe(recipe, overrides=[*overrides, "iterations=2"])


def test_killed_in_mid_episode_a_run_plays_nothing_committed_again_and_ends_as_the_unbroken_one(
    inline, prefect, recipe
):
    overrides = [*PLAYS_PICKS, "iterations=1", "generate.batch_size=1", "generate.shard_size=8"]
    overrides += ["select={method: groups}", "train={loss: grpo, learning_rate: 1e-3, batch_size: 12}"]
    unbroken = run_recipe(recipe, overrides=overrides, store="unbroken")
    agains = [row["again"] for row in map(json.loads, unbroken.table("prompts")["row"].to_pylist())]
    noting = "print(again, file=open('played', 'a'), flush=True)\n"
    hanging = "self.step = lambda reply: (pathlib.Path('waiting').touch(), time.sleep(600))"
    write_code(f"{noting}if again == {agains[7]}: {hanging}", "trouble.py")
    options = [f"--set={each}" for each in (*overrides, "generate.concurrency=12")]
    process = subprocess.Popen([sys.executable, "-m", "ratchet", "run", recipe, "--store=runs", *options])
    try:
        wait_for(lambda: process.poll() is not None or (Path("waiting").exists() and len(shards("samples")) == 3), 300)
        family = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.kill()
        process.wait()
    wait_for(lambda: not running(family))

    Path("played").unlink()
    write_code(noting, "trouble.py")
    resumed = run_recipe(recipe, overrides=overrides, store="runs")
    assert sorted(int(each) for each in Path("played").read_text().split() if int(each) < 200) == sorted(agains[6:] * 4)
    assert weights(resumed) == weights(unbroken) and resumed.table("scores") == unbroken.table("scores")


def test_repair_does_not_take_an_environments_text_for_the_prompt(bare, cli, recipe):
    Path("picks.py").write_text(PICKS.replace("read_text())", "read_text())\n        return '!'"))
    run = run_recipe(recipe, overrides=[*PLAYS_PICKS, "iterations=1", "data.prompts_per_iteration=2"])
    before = run.table("prompts")
    for path in Path("runs/demo/iterations").glob("*/blend/prompts/*"):
        path.unlink()
    assert "from the data" in " ".join(cli("repair", "demo").out.split())
    assert open_run("demo").table("prompts") == before


def test_check_plays_an_episode_without_weights(inline, cli, recipe):
    write_code("print('reset', again, file=open('played', 'a'))", "trouble.py")
    cli("check", recipe, *SET)
    assert Path("played").read_text() == "reset 200\n"
    write_code("self.step = lambda reply: int(reply)", "trouble.py")
    assert "step raised ValueError" in " ".join("".join(vars(cli("check", recipe, *SET)).values()).split())
    write_code("self.step = lambda reply: 1", "trouble.py")
    assert "step should return (observation, reward, done)" in " ".join(cli("check", recipe, *SET, code=2).err.split())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("select.method=conditional", "takes no episodes"),
        ("generate.environment=null", "needs generate.environment"),
        ("generate.tools=[calculator]", "write the tool as 'file.py:name', or as python"),
        ("data.format=plain", "Episodes need a chat template"),
    ],
)
def test_settings_that_do_not_fit_episodes_are_refused(inline, cli, recipe, override, message):
    assert message in " ".join(cli("check", recipe, *SET, f"--set={override}", code=2).err.split())


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_the_single_stages_hand_episodes_on(inline, cli, recipe, tiny_model, kind):
    write_code("assert again != 200, 'Down'", "trouble.py")
    write_code("def turns(transcript): return len(transcript)", "rewards.py")
    played = cli("generate", "valid.jsonl", "-o", f"played.{kind}", "--model", tiny_model, SET[0], SHORT)
    assert "4 of 24 responses are unscored (4 environment_error)" in " ".join(played.err.split())
    cli("score", f"played.{kind}", "-o", f"scored.{kind}", "--reward=environment", "--reward=python:rewards.py:turns")
    rows = read_rows("scored.jsonl") if kind == "jsonl" else pq.read_table("scored.parquet").to_pylist()
    assert [row["reward"] for row in rows] == [None] * 4 + [5 + row["environment_reward"] for row in rows[4:]]
    cli("select", f"scored.{kind}", "-o", f"kept.{kind}", "--method=groups")
    cli("train", f"kept.{kind}", "-o", "trained", "--model", tiny_model)


def test_demonstrations_are_shown_the_tools_as_episodes_are_and_the_export_has_the_format(bare, cli, recipe, tmp_path):
    write_code("""
        def now():
            "Tells the time."
    """)
    made = {"type": "function", "function": {"name": "now", "arguments": {}}}
    turns = [{"role": "assistant", "tool_calls": [made]}, {"role": "tool", "content": "<end>"}]
    turns.append({"role": "assistant", "content": "Late."})
    write_rows("train.jsonl", [{"messages": [{"role": "user", "content": f"{each}?"}, *turns]} for each in range(4)])
    write_rows("valid.jsonl", [{"messages": [{"role": "user", "content": "9?"}, *turns]}])
    model = models.save(models.random_model(max_position_embeddings=1024), tmp_path / "model")
    write_code(
        f"""
        model: {model}
        data: {{sources: [train.jsonl], rows_per_iteration: 4}}
        generate: {{by: data, tools: [code.py:now]}}
        train: {{learning_rate: 1.0e-2}}
        evaluate: {{sources: [valid.jsonl]}}
        """,
        "warm.yaml",
    )
    shown = "".join("".join(cli("check", "warm.yaml").out.split()).split("|"))
    assert '"description":"Tellsthetime."' in shown and "<tool_response><end></tool_response>" in shown
    cli("run", "warm.yaml")
    cli("export", "warm", "--to", "exported")
    words = AutoTokenizer.from_pretrained("exported")
    text = words.apply_chat_template([{"role": "user", "content": "?"}, *turns[:1]], tokenize=False)
    assert words.parse_response(text.partition("<turn>a:")[2], prefix="")["tool_calls"] == [made]
