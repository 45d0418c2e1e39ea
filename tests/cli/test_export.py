"""Exports that other libraries read: adapters in PEFT, and examples in TRL and in `ratchet train`."""

import json
import re
from collections import Counter
from itertools import count
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ratchet import open_run, run_recipe
from ratchet.offline.train_rows import read_samples
from tests.report.stored import store_run
from tests.support.data import read_rows, settings
from tests.support.episodes import ADDS, call, qwen_like, with_scripted_sampler, write_code

ONCE = ["iterations=1", "data.prompts_per_iteration=6", "evaluate.gate='off'"]
LORA = "train.lora={rank: 4}"


def trl_trainer(kind, model, path):
    import datasets
    import trl

    rows = datasets.load_dataset("json", data_files=str(path), split="train", cache_dir="cache")
    config = getattr(trl, f"{kind}Config")(
        "trl", use_cpu=True, bf16=False, report_to=[], max_steps=1, max_length=None, save_strategy="no"
    )
    trainer = getattr(trl, f"{kind}Trainer")(str(model), args=config, train_dataset=rows)
    assert trainer.train().training_loss > 0
    return trainer


@pytest.mark.slow
def test_an_adapter_in_peft_gives_the_logits_of_the_merged_checkpoint(recipe, tiny_model, bare, cli):
    from peft import AutoPeftModelForCausalLM

    phases = "phases=[{name: first}, {name: second, model: 'run:demo.first@1', seed: 1}]"
    run_recipe(recipe, overrides=[*ONCE, LORA, phases])
    ids = torch.tensor([AutoTokenizer.from_pretrained(tiny_model).encode("<turn>u:Pick 123<end><turn>a:")])
    for run, base in {"demo.first": tiny_model, "demo.second": Path("demo.second/base").resolve()}.items():
        assert str(base) in cli("export", run, "--to", run, "--adapter", "--iteration=1").out
        cli("export", run, "--to", f"{run}-merged", "--iteration=1")
        merged = AutoModelForCausalLM.from_pretrained(f"{run}-merged")(ids).logits
        torch.testing.assert_close(AutoPeftModelForCausalLM.from_pretrained(run)(ids).logits, merged, atol=1e-4, rtol=0)
        assert (AutoModelForCausalLM.from_pretrained(base)(ids).logits - merged).abs().max() > 0.01
        assert AutoTokenizer.from_pretrained(run).chat_template and not list(Path(run).glob("model*"))
        assert "library_name: peft" in Path(run, "README.md").read_text()
    assert (
        "Give --iteration, one of: 1."
        in cli("export", "demo.first", "--to=x", "--adapter", "--iteration=0", code=2).err
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "kind", "to"),
    [
        (["data.system=Be"], "SFT", "examples"),
        (["select={method: pairs}", "train.loss=dpo"], "DPO", "pairs.jsonl"),
    ],
)
def test_trl_and_train_read_the_examples_as_they_are(recipe, tiny_model, bare, cli, overrides, kind, to):
    run = run_recipe(recipe, overrides=[*ONCE, "generate.n=8", *overrides])
    cli("export", "demo", "--examples", "--to", to)
    rows = read_rows(file := Path(to, "train.jsonl") if Path(to).is_dir() else to)
    assert len(rows) == run.status()["iterations"][0]["stages"]["train"]["rows"] > 0
    trainer = trl_trainer(kind, tiny_model, file)
    first, decode = trainer.train_dataset[0], trainer.processing_class.decode
    if kind == "DPO":
        assert decode(first["chosen_ids"]) == "2<end>" != decode(first["rejected_ids"])
    else:
        assert re.fullmatch(r"<s><turn>s:Be<end><turn>u:Pick 1\d\d<end><turn>a:2<end>", decode(first["input_ids"]))
    result = cli("train", to, "--model", tiny_model, "-o", "tuned", "--set=train.batch_size=100")
    [step] = read_rows("tuned/steps.jsonl")
    assert step["examples"] == len(rows) and ("margin" in step) == (kind == "DPO"), result.err


@pytest.mark.slow
def test_episodes_are_conversations_with_their_tool_calls(recipe, tmp_path, bare, cli, monkeypatch):
    write_code(ADDS, "adds.py")
    model, numbers = qwen_like(tmp_path / "qwen"), count()
    with_scripted_sampler(
        monkeypatch, lambda text: "2" if "<tool_response>" in text else call("add", a=next(numbers), b=1)
    )
    tools = [f"model={model}", "generate={n: 1, tools: [adds.py:add], max_new_tokens: 80}", LORA]
    run_recipe(recipe, overrides=[*ONCE, "data.prompts_per_iteration=2", *tools])
    assert "Write episodes to a .jsonl" in cli("export", "demo", "--examples", "--to=a.parquet", code=2).err
    cli("export", "demo", "--examples", "--to=a.jsonl")
    row, _ = read_rows("a.jsonl")
    assert [each["role"] for each in row["completion"]] == ["assistant", "tool", "assistant"]
    arguments = row["completion"][0]["tool_calls"][0]["function"]["arguments"]
    trainer = trl_trainer("SFT", model, "a.jsonl")
    text = trainer.processing_class.decode(trainer.train_dataset[0]["input_ids"])
    assert "Add two numbers." in text and json.dumps({"name": "add", "arguments": arguments}) in text
    cli("train", "a.jsonl", "--model", model, "-o", "tuned")
    [step], [own] = read_rows("tuned/steps.jsonl"), open_run("demo").table("steps").to_pylist()
    assert step["examples"] == 2 and step["loss"] == pytest.approx(own["loss"], abs=0.02)
    assert step["tokens"] >= own["tokens"]


def test_of_groups_only_the_responses_above_their_group_are_written_and_plain_prompts_stay_text(cli):
    store_run(overrides=["data.template=Q: {prompt} A:"])
    shown = cli("export", "demo", "--examples", "--to=a.jsonl", "--iteration=1").out
    assert "Wrote 24 examples" in shown and "72 not_above_its_group" in shown
    assert read_rows("a.jsonl")[0].items() >= {"prompt": "Q: Pick 0 A:", "completion": "Answer 1.0.0"}.items()
    assert "already there" in cli("export", "demo", "--examples", "--to=a.jsonl", code=2).err
    assert "does not set train.lora" in cli("export", "demo", "--adapter", "--to=b", code=2).err
    assert not Path("b").exists()


def test_examples_carry_the_templates_variables_under_trls_name(cli):
    store_run(overrides=["data.chat_template_args={enable_thinking: false, tokenize: true}"], entropy=[1.0])
    cli("export", "demo", "--examples", "--to=a.jsonl")
    assert read_rows("a.jsonl")[0]["chat_template_kwargs"] == {"enable_thinking": False}


def test_a_pair_of_episodes_is_read_back_with_all_of_its_turns(cli):
    def played(iteration, number, k):
        turns = [{"role": role, "content": f"{role} {k}"} for role in ("assistant", "user", "assistant")]
        return {"reward": float(k == 2), "transcript": turns, "response": f"assistant {k}"}

    store_run(overrides=["select.method=pairs"], sampled=played, entropy=[1.0])
    assert "Wrote 24 pairs" in cli("export", "demo", "--examples", "--to=a.jsonl").out
    recipe = settings(data={"sources": ["a.jsonl"]}, train={"loss": "dpo"})
    chosen, rejected, *_ = read_samples(recipe, recipe.data.sources[0], Counter(), None)
    assert (chosen.transcript, chosen.beats) == (played(1, 0, 2)["transcript"], [rejected.k])
    assert rejected.turns == 2


def test_the_card_gives_the_instruction_that_the_model_was_trained_with(cli):
    store_run(overrides=["data.instruction=Solve: {prompt}"], entropy=[1.0])
    cli("export", "demo", "--to=best")
    assert "```text\nSolve: {prompt}\n```" in Path("best/README.md").read_text()
