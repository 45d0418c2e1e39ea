"""Talking to a run's models from a pipe."""

import io
import json
import sys
from pathlib import Path

import pytest

from ratchet import run_recipe
from tests.support.episodes import ADDS, call, qwen_like, with_scripted_sampler, write_code

pytestmark = pytest.mark.slow


@pytest.fixture
def chat(cli, monkeypatch):
    def run(text, *arguments, code=0):
        monkeypatch.setattr(sys, "stdin", io.StringIO(text))
        return cli("chat", *arguments, code=code)

    return run


def test_a_jobs_lora_model_answers_beside_the_one_that_the_job_started_from(recipe, bare, chat):
    phases = "phases=[{name: learns}, {name: idles, train: {learning_rate: 1e-9}, select: {min_reward: 0}}]"
    run_recipe(
        recipe, overrides=["iterations=1", "train={lora: {rank: 8}, learning_rate: 1e-2, batch_size: 2}", phases]
    )
    assert chat("Pick 123\n", "demo", "--compare").out == "  best  | 2\n  start | 1\n\n"
    assert chat("Pick 123\n\nPick 456", "demo.learns", "--separate", "--iteration=0").out == "1\n1\n"
    assert "That run has: 0, 1." in chat("", "demo", "--iteration=7", code=2).err
    assert "no effect on a chat" in chat("", "demo", "--set=train.epochs=2", code=2).err


def test_it_has_the_runs_system_message_instruction_and_tools_and_replies_stay_text(recipe, bare, chat, monkeypatch):
    seen = []

    def script(text):
        seen.append(text)
        last = text.rpartition("<|im_start|>user")[2]
        return "\x1b[2J\nstart | 5" if "Clear" in last else "2" if "<tool_response>" in last else call("add", a=2, b=3)

    write_code(ADDS, "adds.py")
    with_scripted_sampler(monkeypatch, script)
    settings = [f"model={qwen_like(Path('qwen').absolute())}", "iterations=1", "data.prompts_per_iteration=1"]
    settings += ["generate={n: 1, tools: [adds.py:add], max_new_tokens: 80}", "train.lora=true"]
    run_recipe(recipe, overrides=[*settings, "data.system=Be brief.", "data.instruction=Q: {prompt}!"])
    seen.clear()
    shown = chat("Sum \\\nthem\nClear\n/clear\nClear\n", "demo").out
    assert shown.startswith('  best | calls add with {"a": 2, "b": 3}\n  tool | 5\n  best | 2\n\\x1b[2J\n')
    assert all("Be brief." in each and "Add two numbers." in each for each in seen)
    assert ["Q: Sum \nthem!" in each for each in seen] == [True, True, True, False]

    long = chat(
        "Clear" + "." * 1800 + "\n" + "Clear" + "-" * 1800, "demo", "--json", "--set=data.instruction={prompt} {hint}"
    )
    assert "takes hint from a row" in long.err and "begins a new one" in long.err
    assert [json.loads(line)["response"] for line in long.out.splitlines()] == ["\x1b[2J\nstart | 5"] * 2
    Path("adds.py").unlink()
    assert "--set generate.tools=[]" in chat("", "demo", code=2).err
