"""`generate.by: data`, with real tiny models."""

import json
import re
from collections import Counter

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

import ratchet
from ratchet import InputError, RatchetError
from ratchet.store.journal import Journal
from tests.support import models
from tests.support.data import write_rows
from tests.support.runs import weights

pytestmark = pytest.mark.usefixtures("bare")

PAIRS = ["data.sources=[pairs.jsonl]", "evaluate.sources=[valid-pairs.jsonl]", "train.loss=dpo"]
REWARD = r"score.rewards=[{kind: regex, pattern: '^2$'}]"


@pytest.fixture
def recipe(tmp_path, tiny_model):
    """The model mostly answers 1, and the rows say 2."""
    for name, numbers in {"train": range(100, 122), "valid": range(200, 212), "test": range(300, 306)}.items():
        write_rows(tmp_path / f"{name}.jsonl", [{"prompt": f"Pick {each}", "response": "2"} for each in numbers])
        pairs = [{"prompt": f"Pick {each}", "chosen": "2", "rejected": "1"} for each in numbers]
        write_rows(tmp_path / f"{name}-pairs.jsonl".removeprefix("train-"), pairs)
    content = {
        "model": str(tiny_model),
        "device": "cpu",
        "data": {"sources": ["train.jsonl"], "rows_per_iteration": 12},
        "generate": {"by": "data"},
        "train": {"learning_rate": 1e-3, "batch_size": 4},
        "evaluate": {"sources": ["valid.jsonl"]},
    }
    (tmp_path / "sft.yaml").write_text(yaml.safe_dump(content))
    return tmp_path / "sft.yaml"


def run(recipe, *overrides, name="sft"):
    return ratchet.run_recipe(recipe, overrides=overrides, name=name)


def direct_loss(folder, numbers):
    model, words, losses = AutoModelForCausalLM.from_pretrained(folder), models.tokenizer(), []
    for number in numbers:
        ids = torch.tensor([words(f"<s><turn>u:Pick {number}<end><turn>a:2<end>", add_special_tokens=False).input_ids])
        labels = torch.cat([torch.full_like(ids[:, :-2], -100), ids[:, -2:]], dim=1)
        losses.append(model(input_ids=ids, labels=labels).loss.item())
    return sum(losses) / len(losses)


@pytest.mark.slow
def test_the_held_out_loss_is_that_of_the_exported_model_and_no_display_calls_it_a_reward(
    recipe, tiny_model, tmp_path, cli, monkeypatch
):
    monkeypatch.delattr("ratchet.roles.build.sampler")
    monkeypatch.delattr("ratchet.roles.build.sampling_trainer")
    done = run(recipe, "evaluate.test=[test.jsonl]")
    status = done.status()
    done.export("best")
    best = status["iterations"][status["best"] - 1]["eval"]
    assert (status["state"], status["measure"], status["planned_iterations"]) == ("complete", "loss", 2)
    assert status["baseline"]["loss"] == pytest.approx(direct_loss(tiny_model, range(200, 212)), abs=1e-5)
    assert best["loss"] == pytest.approx(direct_loss("best", range(200, 212)), abs=1e-5)
    assert status["gain"]["eval"]["mean"] == pytest.approx(status["baseline"]["loss"] - best["loss"])
    assert best["loss"] < status["baseline"]["loss"] and best["reward"] is None
    assert status["test"]["best"]["loss"] < status["test"]["baseline"]["loss"]

    done.report("page.html")
    page = re.sub(r"<[^>]*>", " ", (tmp_path / "page.html").read_text())
    shown = [cli("status").out, cli("status", "sft").out, cli("samples", "sft", "--split", "eval").out]
    for text in [*shown, page, (tmp_path / "best/README.md").read_text()]:
        assert "loss" in text and not re.search(r"\breward\b", text, re.IGNORECASE), text
    assert done.samples(kept=True).read_all()["trained_in"].to_pylist() == [1] * 12 + [2] * 10
    assert done.lineage()["sources"][0]["rows_used"] == 22


def test_pairs_are_gated_by_the_share_ranked_rightly(recipe):
    status = run(recipe, *PAIRS, "evaluate.gate=proven").status()
    first = status["iterations"][0]
    assert (status["measure"], status["baseline"]["accuracy"], first["eval"]["accuracy"]) == ("accuracy", 0.5, 1)
    assert first["gate"]["gain"] == 0.5 and first["gate"]["clip"] is None
    assert first["stages"]["select"]["pairs"] == 12


def test_a_worse_checkpoint_is_not_best_and_training_goes_on_from_it(recipe, tmp_path):
    write_rows(tmp_path / "valid.jsonl", [{"prompt": f"Pick {each}", "response": "1"} for each in range(200, 212)])
    done = run(recipe)
    status = done.status()
    assert (status["best"], status["head"]) == (0, 2)
    assert all(each["gate"]["interval"][1] < 0 for each in status["iterations"])
    assert done.table("steps")["step"].to_pylist() == [1, 2, 3, 4, 5, 6]


def test_a_guard_limits_the_rise_in_loss_and_a_fall_can_be_proven(recipe, tmp_path, cli):
    write_rows(tmp_path / "valid.jsonl", [{"prompt": f"Pick {each}", "response": "2"} for each in range(200, 260)])
    write_rows(tmp_path / "old.jsonl", [{"prompt": f"Pick {each}", "response": "1"} for each in range(400, 403)])
    both = ["evaluate.sources=[valid.jsonl, old.jsonl]", "evaluate.gate=proven", "data.rows_per_iteration=22"]
    free = run(recipe, *both, name="free").status()
    guarded = run(recipe, *both, "evaluate.guards=[{source: old, max_drop: 0.01}]").status()
    assert (free["best"], free["iterations"][0]["gate"]["proven"], guarded["best"]) == (1, True, 0)
    assert "the loss on 'old' rose by" in cli("status", "sft").out


def test_rewards_filter_the_rows_and_the_model_is_sampled_to_evaluate_it(recipe, tmp_path):
    rows = [{"prompt": "Pick 100", "response": "2" if each % 2 else "3"} for each in range(22)]
    write_rows(tmp_path / "train.jsonl", rows)
    write_rows(tmp_path / "valid.jsonl", [{"prompt": f"Pick {each}"} for each in range(200, 212)])
    done = run(recipe, REWARD, "select.min_reward=1", "generate.max_new_tokens=4", "train.learning_rate=3e-3")
    status = done.status()
    assert Counter(done.table("examples")["response"].to_pylist()) == {"2": 11}
    assert done.samples(reason="below_min_reward").read_all()["response"].to_pylist() == ["3"] * 11
    assert (status["measure"], status["baseline"]["reward"]) == ("reward", 0)
    assert status["iterations"][-1]["eval"]["reward"] > 0.5


def test_a_reward_sees_a_conversations_last_reply_after_all_that_precedes_it(recipe, tmp_path):
    said = {"Pick 100": "1", "Again": "2"}
    turns = [
        {"role": role, "content": text}
        for each in said.items()
        for role, text in zip(("user", "assistant"), each, strict=True)
    ]
    write_rows(tmp_path / "train.jsonl", [{"messages": turns}])
    (tmp_path / "turns.py").write_text(
        "def score(prompt, response):\n    return float((prompt, response) == ('Again', '2'))"
    )
    done = run(recipe, "score.rewards=[{kind: python, function: turns.py:score}]", "generate.max_new_tokens=2")
    [example] = done.table("examples").to_pylist()
    assert (example["reward"], example["prompt"], len(json.loads(example["transcript"]))) == (1, "Pick 100", 3)


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [["train.schedule=cosine"], [*PAIRS, "train.lora={rank: 2}"]], ids=["sft", "dpo"])
def test_a_run_that_is_stopped_after_every_commit_ends_as_the_unbroken_one(recipe, monkeypatch, overrides):
    overrides = [*overrides, "train.epochs=2", "checkpoint_every=2", "train.batch_size=6", "train.snapshot_minutes=0"]
    unbroken, append = run(recipe, *overrides, name="unbroken"), Journal.append

    def stop_after_work(journal, entry, writer):
        append(journal, entry, writer)
        if entry.kind in ("snapshot", "updated", "trained") or getattr(entry, "table", "").startswith("eval"):
            raise RatchetError("Stopped.")

    monkeypatch.setattr(Journal, "append", stop_after_work)
    for stops in range(100):  # noqa: B007
        try:
            resumed = run(recipe, *overrides)
            break
        except RatchetError as error:
            assert str(error) == "Stopped."
    assert stops > 10 and weights(resumed) == weights(unbroken)
    figures = ([each["eval"] for each in done.status()["iterations"]] for done in (resumed, unbroken))
    assert next(figures) == next(figures)


@pytest.mark.slow
def test_a_schedule_spans_all_passes_and_then_fixes_their_number(recipe):
    rates = run(recipe, "train.schedule=linear", "train.epochs=2").table("steps")["learning_rate"].to_pylist()
    assert rates == pytest.approx([1e-3 * (1 - step / 12) for step in range(12)])
    with pytest.raises(InputError, match=r"train\.epochs: was 2, is now 3"):
        run(recipe, "train.schedule=linear", "train.epochs=3")


def test_check_describes_the_run_and_names_the_settings_that_do_not_apply(recipe, cli):
    overrides = [
        "train.epochs=3",
        "iterations=7",
        "generate.temperature=0.5",
        "select.top_k=2",
        "evaluate.gate=improve",
    ]
    out = cli("check", recipe, *(word for each in overrides for word in ("--set", each))).out
    assert "22 rows for 3 epochs, which is at most 18 steps. That makes 6 iterations of up to 12 rows" in out
    ignored = set(re.findall(r"(\S+) is ignored", out))
    assert ignored == {"iterations", "generate.temperature", "select.top_k", "evaluate.gate"}
    assert "reward" not in out


@pytest.mark.parametrize(("turns", "first"), [("null", "⟦2<end>⟧"), ("last", "2<end>")])
def test_check_marks_the_tokens_that_get_loss(recipe, tmp_path, cli, turns, first):
    turn = [{"role": "user", "content": "Pick"}, {"role": "assistant", "content": "2"}]
    write_rows(tmp_path / "train.jsonl", [{"messages": turn}, {"messages": turn * 2}][turns == "last" :])
    out = cli("check", recipe, f"--set=train.turns={turns}").out
    assert f"  | <s><turn>u:Pick<end><turn>a:{first}<turn>u:Pick<end><turn>a:⟦2<end>⟧\n" in out


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.loss=grpo", "learns from the model's own samples"),
        ("select.accumulate=true", "Remove select.accumulate"),
        ("data.sources=[{path: ., growing: true}]", "cannot grow"),
        ("score.rewards=[{kind: length, start: 1, limit: 5}]", "no 'num_tokens' column"),
        ("train.loss=dpo", "chosen"),
        ("evaluate.sources=[prompts.jsonl]", "response"),
    ],
)
def test_what_cannot_work_is_refused(recipe, tmp_path, override, message):
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": "Pick 5"}))
    with pytest.raises(InputError, match=message):
        run(recipe, override)


def test_rows_with_only_a_reference_are_trained_on_it_and_check_says_so(recipe, tmp_path, cli):
    for name, first in {"train": 100, "valid": 200}.items():
        rows = [{"question": f"Pick {first + each}", "answer": "One more.\n#### 2"} for each in range(4)]
        write_rows(tmp_path / f"{name}.jsonl", rows)
    assert "'train': prompt from question; response from answer." in cli("check", recipe).out
    assert run(recipe).table("examples")["response"].to_pylist() == ["One more.\n#### 2"] * 4


def test_held_out_references_do_not_stand_in_for_responses_unless_the_training_rows_do(recipe, tmp_path):
    write_rows(tmp_path / "valid.jsonl", [{"prompt": "Pick 200", "answer": "2"}])
    with pytest.raises(InputError, match=r"valid\.jsonl, line 1 has no 'response' column"):
        run(recipe)


def test_check_says_that_a_runs_episodes_are_trained_on_whole(recipe, tmp_path, cli):
    turns = [{"role": role, "content": "2"} for role in ("assistant", "user", "assistant")]
    row = {"prompt": "Pick 1", "response": "2", "finish_reason": "stop", "transcript": turns}
    write_rows(tmp_path / "train.jsonl", [row])
    assert "train.turns is ignored" in cli("check", recipe, "--set=train.turns=last").out
