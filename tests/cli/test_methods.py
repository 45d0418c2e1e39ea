"""Pairs, advantages and conditional prompts as plain files."""

import csv
import json
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from ratchet import InputError
from ratchet.blend.filter import wanted_rows
from ratchet.files.examples import read_examples
from ratchet.recipe.sources import Source
from tests.support import models
from tests.support.data import read_rows, write_rows

pytestmark = pytest.mark.usefixtures("inline")

SHORT = "--set=generate.max_new_tokens=6"


@pytest.mark.parametrize(
    ("options", "rows", "groups"),
    [
        (["best_of_n", "--set=select.min_reward=1"], 55 + 208, 55 + 208),
        (["conditional"], 1600, 400),
        (["pairs"], 208, 208),
        (["pairs", "--set=select.pairing=random"], 208, 208),
        (["pairs", "--set=select.pairing=all"], 691, 208),
        (["groups"], 4 * 208, 208),
    ],
)
@pytest.mark.slow
def test_selection_gives_the_published_counts_of_graded_gsm8k(cli, outside_data, options, rows, groups):
    graded = read_rows(outside_data / "gsm8k/graded.jsonl")
    write_rows("in.jsonl", [row | {"reward": float(row["is_correct"])} for row in graded])
    cli("select", "in.jsonl", "-o", "out.jsonl", "--method", *options)
    found = read_rows("out.jsonl")
    assert (len(found), len({row["prompt_id"] for row in found})) == (rows, groups)
    right = {(row["prompt_id"], row["response"]): row["is_correct"] for row in graded}
    for row in found if "pairs" in options else ():
        assert right[row["prompt_id"], row["chosen"]] and not right[row["prompt_id"], row["rejected"]]


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
@pytest.mark.parametrize(("method", "loss"), [("pairs", "dpo"), ("groups", "grpo")])
@pytest.mark.slow
def test_the_single_stages_chain_with_the_loss_that_fits_the_file(cli, tiny_model, method, loss, ending):
    write_rows("in.jsonl", [{"prompt": f"Pick {number}", "answer": "2"} for number in range(100, 124)])
    samples, scores, kept = (f"{name}.{ending}" for name in ("samples", "scores", "kept"))
    cli("generate", "in.jsonl", "--model", tiny_model, "-o", samples, SHORT, "--set=generate.temperature=0.8")
    cli("score", samples, "--reward", r"regex:^2$", "-o", scores)
    cli("select", scores, "--method", method, "-o", kept)
    shown = cli("train", kept, "--model", tiny_model, "-o", "new", "--set=train={learning_rate: 1e-3, batch_size: 4}")
    assert f"the {loss} loss" in shown.err
    measured = cli("evaluate", "in.jsonl", "--model", "new", "--reward", r"regex:^2$", "--json", SHORT)
    assert json.loads(measured.out)["reward"] == 1


def test_grpo_takes_the_temperature_of_a_files_logprobs_from_the_file(cli, tiny_model):
    write_rows("in.jsonl", [{"prompt": "Pick 100", "advantage": 1}])
    cli("generate", "in.jsonl", "--model", tiny_model, "-o", "s.parquet", SHORT, "--set=generate.temperature=3")
    write_rows("s.jsonl", [row | {"advantage": 1} for row in pq.read_table("s.parquet").to_pylist()])
    # Where the trainer's log-probs are the sampler's, every weight is 1 and the loss is minus the advantage.
    assert "loss of -1.0000" in cli("train", "s.jsonl", "--model", tiny_model, "-o", "out").out


def test_a_pair_keeps_the_chosen_rows_columns_and_place(cli):
    table = [("P", "a", 0, "length"), ("Q", "b", 3, "stop"), ("Q", "c", 2, "stop"), ("P", "d", 1, "stop")]
    names = ["question", "Response", "reward", "finish_reason"]
    write_rows("in.jsonl", [dict(zip(names, row, strict=True), mine=row[1]) for row in table])
    assert cli("select", "in.jsonl", "--method", "pairs", "-o", "out.jsonl").out.startswith("2 rows")
    first, second = read_rows("out.jsonl")
    assert (first["chosen"], first["rejected"]) == ("b", "c")
    assert second == {
        "question": "P",
        "mine": "d",
        "prompt_id": "in:3",
        "prompt": "P",
        "chosen": "d",
        "chosen_reward": 1,
        "chosen_finish_reason": "stop",
        "rejected": "a",
        "rejected_reward": 0,
        "rejected_finish_reason": "length",
    }


def test_conditional_rows_hold_their_reward_and_generate_asks_for_the_target(cli, tiny_model):
    write_rows(
        "in.jsonl", [{"prompt": "Q", "response": text, "reward": reward} for text, reward in [("a", 7), ("b", 3)]]
    )
    cli("select", "in.jsonl", "--method", "conditional", "-o", "out.jsonl", "--set=score.normalize=true")
    assert [row["prompt"] for row in read_rows("out.jsonl")] == ["Q <rm_score>: 0.71", "Q <rm_score>: -0.71"]
    asking = "--set=select={method: conditional, target_reward: 5}"
    cli("generate", "in.jsonl", "--model", tiny_model, "-o", "new.parquet", SHORT, asking)
    row = pq.read_table("new.parquet").to_pylist()[0]
    assert row["prompt"] == "Q" and "Q <rm_score>: 5.00<end>" in models.tokenizer().decode(row["prompt_token_ids"])


def test_score_normalizes_over_the_file_and_keeps_the_raw_scores(cli):
    Path("r.py").write_text("def value(response): return float(response)")
    write_rows("in.jsonl", [{"prompt": "Q", "response": text} for text in ("1", "oops", "2", "3")])
    cli("score", "in.jsonl", "--reward", "python:r.py:value", "-o", "out.jsonl", "--set=score.normalize=true")
    found = [(row["reward"], row["rewards"]["python"]) for row in read_rows("out.jsonl")]
    assert found == [(-1, 1), (None, None), (0, 2), (1, 3)]


def test_train_takes_conversations_and_drops_a_pair_of_one_answer(cli, tiny_model):
    def chat(reply):
        return [{"role": "user", "content": "Q"}, {"role": "assistant", "content": reply}]

    write_rows("sft.jsonl", [{"messages": chat("A")}])
    assert cli("train", "sft.jsonl", "--model", tiny_model, "-o", "sft").out.startswith("1 row")
    write_rows("dpo.jsonl", [{"prompt": "Q", "chosen": chat("A"), "rejected": chat(other)} for other in "ABC"])
    shown = cli("train", "dpo.jsonl", "--model", tiny_model, "-o", "dpo").out
    assert shown.startswith("2 rows") and "dropped 1 tied" in shown and "loss of 0.6931" in shown


@pytest.mark.parametrize(("loss", "message"), [("dpo", "no 'chosen' column"), ("grpo", "--method groups")])
def test_a_loss_that_the_file_does_not_fit_is_refused(cli, loss, message):
    write_rows("in.jsonl", [{"prompt": "Q", "response": "A"}])
    assert message in cli("train", "in.jsonl", "--model", "m", "-o", "out", f"--set=train.loss={loss}", code=2).err


def test_stale_columns_never_decide_the_loss(cli, tiny_model):
    old = {"prompt": "Q", "response": "A", "reward": 1}
    write_rows("both.jsonl", [old | {"chosen": "x", "rejected": "y"}])
    assert "both responses and pairs" in cli("train", "both.jsonl", "--model", "m", "-o", "out", code=2).err
    cli("select", write_rows("in.jsonl", [old | {"Advantage": -1}]), "-o", "kept.jsonl")
    assert read_rows("kept.jsonl") == [old | {"Advantage": None}]
    write_rows("gaps.jsonl", [old | {"advantage": advantage} for advantage in (None, -1)])
    assert "dropped 1 no_advantage" in cli("train", "gaps.jsonl", "--model", tiny_model, "-o", "out").out


def test_conversations_in_a_csv_file_are_read_and_one_with_other_turns_is_refused():
    def pair(*turns):
        chat = [{"role": ["user", "assistant"][place % 2], "content": text} for place, text in enumerate(turns)]
        with Path("in.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["Prompt", "Chosen", "Rejected"], ["Q", json.dumps(chat), "bad"]])
        source = Source(path=str(Path("in.csv").absolute()))
        return [each.response for each in read_examples(wanted_rows(source, Counter()), source, "pairs", Counter())]

    assert pair("Q", "good") == ["good", "bad"]
    with pytest.raises(InputError, match="line 2: the conversation in 'chosen' does not begin with the prompt"):
        pair("Q", "fine", "And then?", "good")


def test_answers_to_different_prompts_under_one_id_are_not_compared(cli):
    write_rows(
        "in.jsonl", [{"prompt_id": 0, "prompt": text, "response": text, "reward": len(text)} for text in ("a", "bb")]
    )
    assert (
        "different prompts have the prompt_id '0'"
        in cli("select", "in.jsonl", "--method", "pairs", "-o", "o.jsonl", code=2).err
    )
