"""A run's own answers and tables, given back to the single stages."""

import json
from contextlib import nullcontext
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from ratchet import run_recipe
from tests.support import stand_in
from tests.support.data import read_rows, write_rows

TOOLS = [{"type": "function", "function": {"name": "add"}}]
METHODS = {
    "best_of_n": ["select={top_k: 2}"],
    "conditional": ["select={method: conditional}"],
    "pairs": ["select={method: pairs, pairing: all}", "train.loss=dpo"],
    "groups": ["select={method: groups}", "train.loss=grpo"],
}
LOSSES = {"pairs": "dpo", "groups": "grpo"}


def turns(number):
    return [{"role": role, "content": f"{role} {number}"} for role in ("user", "assistant", "user")]


def essence(samples):
    """What a trainer makes of them, whatever their numbers."""
    text = {(each.group, each.k): each.response for each in samples}
    return sorted(
        json.dumps([each.prompt, each.tools, each.response, each.advantage, [text[each.group, k] for k in each.beats]])
        for each in samples
    )


@pytest.fixture
def given(monkeypatch):
    """The loss and the samples of each time that a trainer is given some."""
    calls, begin = [], stand_in.Trainer.begin

    def note(trainer, samples, *arguments, **options):
        calls.append((trainer._settings.loss, list(samples)))
        return begin(trainer, samples, *arguments, **options)

    monkeypatch.setattr(stand_in.Trainer, "begin", note)
    monkeypatch.setattr("ratchet.offline.train.start_workers", lambda *given: nullcontext(stand_in.workers(*given)))
    return calls


@pytest.fixture
def run(stand_in_recipe, given):
    def start(method, *overrides):
        write_rows("train.jsonl", [{"messages": turns(n), "tools": TOOLS, "level": n} for n in range(5)])
        shared = ["iterations=1", "data.system=Be brief.", "data.prompts_per_iteration=7"]
        return run_recipe(stand_in_recipe, overrides=[*shared, *METHODS[method], *overrides])

    return start


@pytest.fixture
def export(cli):
    def write(*options):
        Path("rows.jsonl").write_text(cli("samples", "demo", "--json", *options).out)
        return read_rows("rows.jsonl")

    return write


@pytest.fixture
def train(cli):
    return lambda file, *options, code=0: cli("train", file, "--model=model", "-o", "out", *options, code=code)


@pytest.mark.parametrize("form", ["kept", "all, in another order", "examples"])
@pytest.mark.parametrize("method", METHODS)
def test_train_is_given_what_the_run_was(run, export, train, given, method, form):
    pq.write_table(run(method).table("examples"), "rows.parquet")
    write_rows("rows.jsonl", export("--kept") if form == "kept" else sorted(export(), key=lambda row: row["response"]))
    train("rows.parquet" if form == "examples" else "rows.jsonl")
    (_, in_the_run), (loss, again) = given
    assert (loss, essence(again)) == (LOSSES.get(method, "sft"), essence(in_the_run))
    assert again[0].messages[0] == {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    ("method", "row"), [("best_of_n", {"response": "a"}), ("pairs", {"chosen": "a", "rejected": "b"})]
)
def test_fixed_rows_are_trained_on_as_they_were(run, export, train, given, method, row):
    write_rows("fixed.jsonl", [{"prompt": "Q", **row}])
    run(method, "select.fixed=[fixed.jsonl]", "select.fixed_per_iteration=1")
    export("--split=fixed")
    train("rows.jsonl")
    loss, samples = given[-1]
    assert loss == LOSSES.get(method, "sft")
    assert [(each.response, each.beats) for each in samples] == (
        [("a", [1]), ("b", [])] if loss == "dpo" else [("a", [])]
    )


@pytest.mark.parametrize("method", ["conditional", "pairs"])
def test_so_it_is_where_the_prompts_are_plain_text(run, export, train, given, method):
    run(method, "data.system=null", "data.sources=[test.jsonl]")
    export()
    train("rows.jsonl")
    assert essence(given[1][1]) == essence(given[0][1])


@pytest.mark.parametrize("method", LOSSES)
def test_sft_imitates_only_the_better_answers(run, export, train, given, method):
    run(method)
    export()
    train("rows.jsonl", "--set=train.loss=sft")
    assert {each.response.split()[0] for each in given[-1][1]} == {"right"}


def test_sft_does_not_imitate_a_negative_advantage_in_any_file(stand_in_recipe, train, given):
    write_rows("rows.jsonl", [{"prompt": "Q", "response": text, "advantage": a} for text, a in [("a", 1), ("b", -1)]])
    assert "1 disadvantaged" in train("rows.jsonl", "--set=train.loss=sft").out
    assert [each.response for each in given[-1][1]] == ["a"]


def test_what_cannot_be_trained_on_as_the_run_did_is_refused(run, export, train, given):
    finished = run("pairs")

    def refusal(rows, *options):
        return train(write_rows("rows.jsonl", rows), *options, code=2).err

    kept = export("--kept")
    assert "dropped" in refusal(export("--dropped"))
    assert "lost_its_pair" in refusal(export("--kept", "--min-reward=1"))
    assert "ratchet select" in refusal(export("--split=eval"))
    assert "no advantages" in refusal(kept, "--set=train.loss=grpo")
    assert "twice" in refusal(kept + kept)
    assert "other rows" in refusal([{"prompt": "Q", "response": "A"}, *kept])
    assert "several methods" in refusal([*kept, kept[0] | {"draw": 99, "beats": [], "beaten_by": [], "advantage": 1}])
    assert "hashes" in refusal([row | {"images": ["0" * 64]} for row in kept])
    for table in ("samples", "scores"):
        pq.write_table(finished.table(table), "rows.parquet")
        assert "ratchet select" in train("rows.parquet", code=2).err
    assert len(given) == 1


def test_an_export_that_may_have_lost_its_conditions_is_refused(run, export, train):
    run("conditional")
    rows = [{name: cell for name, cell in row.items() if name != "conditioned_prompt"} for row in export("--kept")]
    assert "ratchet samples" in train(write_rows("rows.jsonl", rows), code=2).err


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
@pytest.mark.slow
def test_select_and_train_redo_what_a_run_of_another_method_would(cli, run, export, train, given, method, ending):
    run("conditional" if method == "pairs" else "pairs")
    export()
    Path("runs").rename("before")
    pq.write_table(run(method).table("scores"), "rows.parquet")
    cli("select", f"rows.{ending}", "-o", "kept.jsonl", f"--set={METHODS[method][0]}")
    for row in (rows := read_rows("kept.jsonl")):  # the stand-in's ids spell nothing
        row.pop("token_ids", None)
    train(write_rows("kept.jsonl", rows))
    assert (given[-1][0], essence(given[-1][1])) == (LOSSES.get(method, "sft"), essence(given[-2][1]))


def test_score_shows_a_reward_what_the_run_did(cli, run, export):
    run("pairs")
    rows = [row | {"final_answer": "2"} for row in export()]
    write_rows("rows.jsonl", [*rows, rows[0] | {"outcome": "dropped", "response": None}])
    Path("r.py").write_text("def value(messages, row, answer): return None if answer else len(messages) + row['level']")
    assert "1 never_sampled" in cli("score", "rows.jsonl", "--reward=python:r.py:value", "-o", "out.jsonl").out
    for before, after in zip(rows, read_rows("out.jsonl"), strict=True):
        assert after == before | {"reward": 4 + before["row"]["level"], "rewards": after["rewards"]}


def test_new_answers_have_the_whole_prompt_and_none_of_the_old_decisions(cli, run, export, train, given, tiny_model):
    run("pairs")
    export("--limit=4")
    few = "--set=generate={n: 1, max_new_tokens: 2}"
    cli("generate", "rows.jsonl", "--model", tiny_model, "-o", "new.jsonl", few)
    train("new.jsonl", "--set=select.keep_cut_off=true")
    loss, samples = given[-1]
    assert (loss, [(len(each.messages), each.tools) for each in samples]) == ("sft", [(4, TOOLS)] * 4)


def test_the_rejected_answers_of_a_run_do_not_become_fixed_examples(run, export, given):
    run("pairs")
    export()
    Path("runs").rename("before")
    run("best_of_n", "select.fixed=[rows.jsonl]", "select.fixed_per_iteration=30")
    assert {each.response.split()[0] for each in given[-1][1] if each.weights_from is None} == {"right"}


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_the_examples_of_an_iteration_give_its_weights_again(bare, cli, recipe, tiny_model, method):
    from safetensors.torch import load_file

    same = ["--set=train.learning_rate=3e-3", "--set=train.batch_size=64", "--set=generate.temperature=0.8"]
    overrides = [*(each.removeprefix("--set=") for each in same), *METHODS[method], "iterations=1", "data.system=Hi"]
    finished = run_recipe(recipe, overrides=[*overrides, "select.keep_cut_off=true"])
    finished.export("run", iteration=1)
    pq.write_table(finished.table("examples"), "rows.parquet")
    cli("train", "rows.parquet", "--model", tiny_model, "-o", "again", *same)
    start, ours, theirs = (load_file(f"{folder}/model.safetensors") for folder in (tiny_model, "again", "run"))
    moved = sum((theirs[name] - start[name]).abs().sum() for name in start)
    assert sum((theirs[name] - ours[name]).abs().sum() for name in start) < moved / 100
