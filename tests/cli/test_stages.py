import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.support.data import read_rows, write_rows
from tests.support.vision import noise

pytestmark = pytest.mark.usefixtures("inline")


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
@pytest.mark.slow
def test_the_single_stages_chain_into_a_better_model(cli, tiny_model, ending):
    rows = [{"question": f"Pick {number}", "answer": "2", "mine": {"n": number}} for number in range(100, 124)]
    write_rows("in.jsonl", rows)
    prompts, samples, scores, kept = (f"{name}.{ending}" for name in ("prompts", "samples", "scores", "kept"))
    short = ["--set", "generate.max_new_tokens=6"]
    cli("blend", "in.jsonl", "-o", prompts)
    assert cli("generate", prompts, "--model", tiny_model, "-o", samples, *short).out.startswith("96 rows")
    cli("score", samples, "--reward", "math", "-o", scores)
    cli("select", scores, "--method", "best_of_n", "-o", kept, "--set", "select.min_reward=1")
    cli("train", kept, "--model", tiny_model, "-o", "new", "--set", "train={learning_rate: 3e-3, batch_size: 2}")

    found = read_rows(scores) if ending == "jsonl" else pq.read_table(scores).to_pylist()
    assert [(row["prompt_id"], row["mine"]) for row in found[::4]] == [
        (f"in:{n}", r["mine"]) for n, r in enumerate(rows)
    ]
    assert found[0].keys() >= {"prompt", "answer", "source", "response", "finish_reason", "num_tokens", "rewards"}
    assert ("token_ids" in found[0]) == ("logprobs" in found[0]) == (ending == "parquet")
    for model, reward in [(tiny_model, 0), ("new", 1)]:
        assert json.loads(cli("evaluate", "in.jsonl", "--model", model, "--json", *short).out)["reward"] == reward
    several = ["--set", "evaluate.pass_at=[1, 4]", "--set", "evaluate.majority=true"]
    assert "pass@4" in cli("evaluate", "in.jsonl", "--model", "new", *short, *several).out


def test_blend_gives_every_row_once_or_mixes_by_weight(cli):
    write_rows("a.jsonl", [{"prompt": f"A{number}", "source": "mine"} for number in range(2)])
    Path("b.csv").write_text("prompt\n" + "".join(f"B{number}\n" for number in range(6)))
    assert cli("blend", "a.jsonl", "b.csv", "-o", "out.jsonl").err.count("'source' is replaced") == 1
    assert [row["prompt"] for row in read_rows("out.jsonl")] == ["A0", "A1", "B0", "B1", "B2", "B3", "B4", "B5"]
    cli("blend", "a.jsonl", "b.csv", "-o", "out.jsonl", "--weight", 3, "--weight", 1)
    assert Counter(row["source"] for row in read_rows("out.jsonl")) == {"a": 6, "b": 2}


@pytest.mark.parametrize(("ids", "expected"), [([None] * 4, ["b", "c"]), ([0, 1, 2, 0], ["b", "c", "d"])])
def test_select_groups_by_prompt_id_or_else_by_prompt_and_keeps_input_order(cli, ids, expected):
    table = zip(ids, "PQPP", "abcd", [0.1, 0.2, 0.9, 0.4], strict=True)
    write_rows(
        "in.jsonl", [dict(zip(["prompt_id", "prompt", "response", "reward"], row, strict=True)) for row in table]
    )
    assert "not_top_k" in cli("select", "in.jsonl", "-o", "out.jsonl").out
    assert [row["response"] for row in read_rows("out.jsonl")] == expected


def test_the_same_text_with_another_image_is_another_group(cli):
    for name, seed in {"a.png": 0, "copy-of-a.png": 0, "b.png": 1}.items():
        Path(name).write_bytes(noise(seed))
    table = zip(["a.png", "b.png", "copy-of-a.png", None], "abcd", [0.1, 0.2, 0.9, 0.4], strict=True)
    write_rows("in.jsonl", [{"prompt": "Q", "image": i, "response": text, "reward": r} for i, text, r in table])
    cli("select", "in.jsonl", "-o", "out.jsonl")
    assert [row["response"] for row in read_rows("out.jsonl")] == ["b", "c", "d"]


@pytest.mark.parametrize("failed", [None, float("nan"), "nan", float("-inf")])
def test_a_failed_score_in_a_file_is_neither_chosen_nor_rejected(cli, failed):
    rewards = {"a": 0.9, "b": failed, "c": 0.4}
    write_rows("in.jsonl", [{"prompt": "Q", "response": text, "reward": reward} for text, reward in rewards.items()])
    assert "1 unscored" in cli("select", "in.jsonl", "--method", "pairs", "-o", "out.jsonl").out
    assert [(row["chosen"], row["rejected"]) for row in read_rows("out.jsonl")] == [("a", "c")]


def test_score_averages_what_it_could_score_and_fails_if_that_is_too_little(cli):
    Path("r.py").write_text("def value(response): return float(response)")
    write_rows("in.jsonl", [{"prompt": "Q", "response": text} for text in ("0.9", "oops", "0.4")])
    assert "Mean reward 0.6500" in cli("score", "in.jsonl", "--reward", "python:r.py:value", "-o", "out.jsonl").out
    assert [row["reward"] for row in read_rows("out.jsonl")] == [0.9, None, 0.4]
    strict = ["--reward", "python:r.py:value", "--set", "score.max_unscored=0.1"]
    assert "1 of 3 responses are unscored" in cli("score", "in.jsonl", *strict, "-o", "new.jsonl", code=1).err
    assert not Path("new.jsonl").exists()


def test_a_new_response_does_not_inherit_the_old_ones_reward(cli, tiny_model):
    write_rows("in.jsonl", [{"prompt": "Pick 100", "response": "9", "reward": 1, "token_ids": [9]}])
    cli("generate", "in.jsonl", "--model", tiny_model, "-o", "out.jsonl", "--set", "generate.max_new_tokens=4")
    assert {(row["reward"], row["token_ids"]) for row in read_rows("out.jsonl")} == {(None, None)}


def test_train_takes_plain_rows_and_leaves_out_cut_off_ones(cli, tiny_model):
    write_rows(
        "in.jsonl", [{"prompt": "Q", "response": "A"}, {"prompt": "Q", "response": "B", "finish_reason": "length"}]
    )
    assert (
        "1 row trained into out; dropped 1 cut_off" in cli("train", "in.jsonl", "--model", tiny_model, "-o", "out").out
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("blend in.jsonl -o out.csv", "ends in .jsonl or .parquet"),
        ("blend in.jsonl -o in.jsonl", "also an input"),
        ("blend in.jsonl -o out.jsonl --weight 1 --weight 2", "one --weight for each"),
        ("score in.jsonl -o out.jsonl", "needs reference answers"),
        ("score in.jsonl -o out.jsonl --reward mth", "Did you mean 'math'"),
        ("select in.jsonl -o out.jsonl", "no 'reward' column"),
        ("train in.jsonl --model m -o .", "not an empty folder"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(cli, tmp_path, arguments, message):
    rows = read_rows(write_rows("in.jsonl", [{"prompt": "Q", "response": "A"}]))
    assert message in cli(*arguments.split(), code=2).err
    assert [read_rows(path) for path in tmp_path.iterdir()] == [rows]


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "ratchet", "--help"]
    imported = {
        line.split()[-1] for line in subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    }
    assert "typer" in imported
    assert not imported & {"prefect", "torch", "pyarrow", "pydantic", "fsspec", "numpy"}
