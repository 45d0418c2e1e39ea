"""`ratchet train`: conversations, its log, validation, and going on after it was stopped."""

import json
import re
import signal
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from ratchet.errors import Preempted
from ratchet.offline.train import train_file
from ratchet.roles.trainer import Trainer
from tests.support import models
from tests.support.data import flip_a_bit, read_rows, settings, write_rows
from tests.support.processes import wait_for

pytestmark = pytest.mark.usefixtures("inline")

SMALL = "train={batch_size: 2, epochs: 2, learning_rate: 1e-3, schedule: cosine, warmup_steps: 1}"


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]}


CHATS = [chat(f"Pick {number}", "2", "Again", "3") for number in range(100, 106)]
PAIRS = [{"prompt": f"Pick {number}", "chosen": "2", "rejected": "1"} for number in range(100, 106)]


@pytest.fixture
def train(cli, tiny_model):
    def run(*options, rows=CHATS, output="out", code=0):
        return cli("train", write_rows("in.jsonl", rows), "--model", tiny_model, "-o", output, *options, code=code)

    return run


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def loss_of(folder, *parts):
    """The mean loss a token of every second part of a text."""
    ids = [models.tokenizer().encode(each, add_special_tokens=False) for each in parts]
    labels = [id if place % 2 else -100 for place, each in enumerate(ids) for id in each]
    inputs = torch.tensor([[id for each in ids for id in each]])
    return AutoModelForCausalLM.from_pretrained(folder)(inputs, labels=torch.tensor([labels])).loss.item()


def test_only_the_last_turn_gets_loss_unless_all_are_asked_for_and_a_notice_says_so(train, tiny_model):
    parts = ["<s><turn>u:Pick 100<end><turn>a:", "2<end>", "<turn>u:Again<end><turn>a:", "3<end>"]
    last, every = loss_of(tiny_model, "".join(parts[:3]), parts[3]), loss_of(tiny_model, *parts)
    for turns, expected in [(None, last), ("last", last), ("all", every)]:
        shown = train(*[f"--set=train.turns={turns}"] * bool(turns), rows=CHATS[:1], output=str(turns))
        assert shown.out.endswith(f"Steps: 1, with a mean loss of {expected:.4f}.\n")
        assert ("which leaves out 1 more. Set train.turns to all" in shown.err) == (turns is None)


def test_steps_are_logged_with_the_held_out_loss_after_each_epoch(train):
    write_rows("valid.jsonl", [chat("Pick 200", "2")])
    shown, steps = train("--set", SMALL, "--validation", "valid.jsonl"), read_rows("out/steps.jsonl")
    assert [step["step"] for step in steps if "validation_loss" in step] == [3, 6]
    assert steps[-1]["validation_loss"] == pytest.approx(
        expected := loss_of("out", "<s><turn>u:Pick 200<end><turn>a:", "2<end>"), abs=1e-5
    )
    assert f"Validation loss: {expected:.4f}. Steps: 6, with a mean loss of" in shown.out
    assert re.findall(r"step (\d)/6", shown.err) == list("0123456")
    assert f"loss {steps[4]['loss']:.4g}" in shown.err and steps[-1]["learning_rate"] < 1e-4
    train("--set", SMALL, output="without")
    assert weights("out") == weights("without")


@pytest.mark.parametrize("loss", ["dpo", "reward"])
def test_pairs_are_validated_by_the_share_ranked_rightly(train, loss):
    write_rows("valid.jsonl", [*PAIRS[:3], PAIRS[4] | {"chosen": "1", "rejected": "2"}])
    options = "--set", SMALL, f"--set=train.loss={loss}", "--set=evaluate.sources=[valid.jsonl]", "--validate-every=4"
    assert "Validation accuracy: 0.7500. Steps: 6, with a mean loss of" in train(*options, rows=PAIRS).out
    assert [step["step"] for step in read_rows("out/steps.jsonl") if "validation_accuracy" in step] == [4, 6]


def test_validation_that_cannot_be_done_is_refused_before_training(train):
    write_rows("prompts.jsonl", [{"prompt": "Q"}])
    assert "has no 'response' column" in train("--validation=prompts.jsonl", code=2).err
    assert "needs rows to validate with" in train("--validate-every=2", code=2).err
    rows = [{"prompt": "Q", "response": "A", "advantage": 1}]
    assert "grpo has no held-out figure" in train("--validation=in.jsonl", rows=rows, code=2).err
    write_rows("long.jsonl", [chat("Q" * 300, "A")])
    assert "Every validation row is too long" in train("--validation=long.jsonl", code=2).err
    assert sorted(map(str, Path().iterdir())) == ["in.jsonl", "long.jsonl", "prompts.jsonl"]


@pytest.fixture
def stopped(monkeypatch, tiny_model):
    """Trains until SIGTERM comes in the third step. Returns the growing list of what the trainer does afterwards."""

    def run(rows, *overrides):
        step, measure, done = Trainer.step, Trainer.measure, []

        def with_sigterm(trainer, index):
            if index == 2:
                signal.raise_signal(signal.SIGTERM)
            return step(trainer, index)

        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "step", with_sigterm)
            sections = {"model": str(tiny_model), "data": {"sources": [str(write_rows("in.jsonl", rows))]}}
            with pytest.raises(Preempted):
                train_file(settings(SMALL, *overrides, **sections), Path("out"))
        monkeypatch.setattr(Trainer, "step", lambda self, at: done.append(at) or step(self, at))
        monkeypatch.setattr(
            Trainer, "measure", lambda *given, **more: done.append("measure") or measure(*given, **more)
        )
        assert not Path("out").exists()
        return done

    return run


@pytest.mark.parametrize(
    ("rows", "setting"),
    [(CHATS, "train.turns=all"), (PAIRS, "train.lora={rank: 2}"), (PAIRS, "train.loss=reward")],
    ids=["sft", "dpo", "reward"],
)
def test_after_sigterm_nothing_is_done_again_and_the_weights_are_the_same(train, stopped, rows, setting):
    unbroken = train("--set", SMALL, "--set", setting, rows=rows, output="unbroken").out
    done = stopped(rows, setting)
    assert train("--set", SMALL, "--set", setting, rows=rows).out == unbroken.replace("unbroken", "out")
    assert done == [3, 4, 5] and weights("out") == weights("unbroken")
    assert read_rows("out/steps.jsonl") == read_rows("unbroken/steps.jsonl")
    assert sorted(map(str, Path().iterdir())) == ["in.jsonl", "out", "unbroken"]


@pytest.mark.parametrize("change", ["rows", "setting", "damage"])
def test_a_snapshot_of_something_else_or_a_damaged_one_is_not_used(train, stopped, change):
    done = stopped(CHATS)
    if change == "damage":
        flip_a_bit(next(Path().glob(".out.snapshots/*/state-*/*.safetensors")))
    options, rows = ["--set=seed=1"] * (change == "setting"), CHATS[::-1] if change == "rows" else CHATS
    shown = train("--set", SMALL, *options, rows=rows)
    assert done == list(range(6)) and ("starts over" if change == "damage" else "starts afresh") in shown.err


def test_a_resume_on_another_day_renders_the_first_days_date(train, stopped, monkeypatch):
    dated = "data.chat_template=" + json.dumps("{{ strftime_now('%Y') }}" + models.TEMPLATE)
    train("--set", SMALL, "--set", dated, output="unbroken")
    stopped(CHATS, dated)

    class Later(datetime):
        @classmethod
        def now(cls):
            return cls(3333, 1, 1)

    for module in ("ratchet.offline.snapshots", "ratchet.models.template"):
        monkeypatch.setattr(f"{module}.datetime", Later)
    train("--set", SMALL, "--set", dated)
    assert weights("out") == weights("unbroken")


@pytest.mark.slow
def test_a_killed_command_goes_on_from_its_snapshot_to_the_same_weights(train, tiny_model):
    options = "--set", SMALL, "--set=train.epochs=30"
    train(*options, output="unbroken")
    command = ["-m", "ratchet", "train", "in.jsonl", "--model", tiny_model, "-o", "out", *options]
    with subprocess.Popen([sys.executable, *command, "--set=train.snapshot_minutes=0"]) as process:
        wait_for(lambda: list(Path().glob(".out.snapshots/*/record.json")) or process.poll() is not None)
        process.kill()
    assert process.returncode == -signal.SIGKILL and "resumes from the snapshot at step" in train(*options).err
    assert weights("out") == weights("unbroken")
