import shutil
from pathlib import Path

import pytest

from tests.support.data import write_rows

pytestmark = pytest.mark.usefixtures("prefect", "inline")


@pytest.fixture
def broken(tiny_model, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    write_rows("unanswered.jsonl", [{"prompt": "Q", "result": "1"}])
    Path("torn.jsonl").write_text('{"prompt": "Q", "answer": 1}\n{"prompt": "Q')
    shutil.copytree(tiny_model, "untokenized", ignore=shutil.ignore_patterns("token*"))
    shutil.copytree(tiny_model, "weightless", ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.mark.parametrize("command", ["check", "run"])
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("generate.temprature=1", "Did you mean 'temperature'"),
        ("data.sources.0.path=absent.jsonl", "absent.jsonl does not exist"),
        ("data.sources.0.columns.prompt=text", "no column 'text'. Its columns: prompt, answer"),
        ("evaluate.test=[unanswered.jsonl]", "needs reference answers"),
        ("data.sources.0.path=torn.jsonl", "torn.jsonl, line 2"),
        ("model=nobody/no-such-model", "The model 'nobody/no-such-model' is not a folder here"),
        ("model=./absent", "does not exist"),
        ("model=untokenized", "tokenizer"),
        ("model=weightless", "no safetensors weights"),
        ("score.rewards=[{kind: model, model: MODEL}]", "no trained reward head"),
        ("score.rewards=[{kind: python, function: 'absent.py:f'}]", "absent.py"),
        ("score.rewards.0.sources=[trian]", "Did you mean 'train'"),
        ("score.rewards.0.sources=[train]", "No reward applies to the source 'valid'"),
        ("generate={engine: vllm, vllm: {command: no-such-vllm}}", "export RATCHET_VLLM="),
        ("generate={engine: vllm, vllm: {url: 'http://127.0.0.1:1'}}", "correct generate.vllm.url"),
        ("generate={engine: vllm, vllm: {block: absent}}", "Cannot load the block 'absent'"),
        ("train.lora.target_modules=[absent]", "train.lora does not fit the model"),
        ("generate.max_new_tokens=256", "no room for a prompt"),
        ("generate.max_prompt_tokens=3", "too long"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_no_store(cli, recipe, tiny_model, broken, command, override, message):
    shown = cli(command, recipe, "--set", override.replace("MODEL", str(tiny_model)), code=2)
    assert shown.out == ""
    assert shown.err.count("Error: ") == 1 and message in shown.err.splitlines()[-1]
    assert not Path("runs").exists()


def test_a_missing_extra_gives_its_install_command(cli, recipe, monkeypatch):
    monkeypatch.setattr("ratchet.train.choose_backend.find_spec", lambda name: None)
    assert "pip install '.[deepspeed]'" in cli("check", recipe, "--set", "train.backend=deepspeed", code=2).err


def test_damaged_weights_are_found_before_the_store_is_touched(cli, recipe, tiny_model):
    weights = shutil.copytree(tiny_model, Path("model")) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "Cannot load the weights" in cli("run", recipe, "--set", "model=model", code=2).err
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("store", "message"),
    [("train.jsonl/runs", "is not a folder"), ("ftp://127.0.0.1/x", "neither"), ("s3://id:pw@runs", "credentials")],
)
def test_a_store_that_cannot_be_used_is_refused(cli, recipe, store, message):
    assert message in cli("run", recipe, "--store", store, code=2).err


def test_a_prefect_server_that_is_down_is_named(cli, recipe):
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with temporary_settings({PREFECT_API_URL: "http://127.0.0.1:1/api"}):
        assert "Cannot reach the Prefect server" in cli("run", recipe, code=2).err


def test_check_shows_a_prompt_as_text_and_the_size_of_the_job_without_loading_weights(cli, recipe, monkeypatch):
    monkeypatch.delattr("ratchet.roles.trainer_weights.load_weights")
    shown = cli("check", recipe, "--set", "data.system=[red]Hi\x1b[2J", "--set", "select.min_reward=null").out
    assert r"<s><turn>s:[red]Hi\x1b[2J<end><turn>u:Pick 100<end><turn>a:" in shown
    assert "samples 48 responses to 12 prompts" in shown and "Warning: With no select.min_reward" in shown
