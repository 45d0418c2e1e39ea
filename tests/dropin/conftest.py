"""The files in worked/ are written from the scripts' rules and the models below, not from a command's output."""

import shlex
import shutil
from pathlib import Path

import pytest

from tests.support.rewards import OPENRLHF, value_model
from tests.support.scripted import scripted_model
from tests.support.workers import InlineWorker


@pytest.fixture(autouse=True)
def _bare_machine(_own_folder, inline, monkeypatch):
    shutil.copytree(Path(__file__).parent / "worked", ".", dirs_exist_ok=True)
    monkeypatch.setattr("ratchet.dropin.openrlhf.Worker", InlineWorker)
    monkeypatch.setattr("ratchet.dropin.engines.visible_gpus", list)
    monkeypatch.delenv("RATCHET_VLLM", raising=False)


@pytest.fixture(scope="session")
def policy(tmp_path_factory):
    """After a colon it says 7. After a space it says ok, with a control token in it. After a z it never stops."""
    steps = [(":", "7"), ("7", "<end>"), (" ", "o"), ("o", "<turn>"), ("<turn>", "k"), ("k", "<end>"), ("z", "z")]
    return scripted_model(tmp_path_factory.mktemp("policy"), [(*step, 9) for step in steps])


@pytest.fixture(scope="session")
def reward_model(tmp_path_factory):
    """Its folder, and the reward for a whole text."""
    folder = tmp_path_factory.mktemp("reward")
    value_of = value_model(folder, "score", OPENRLHF | {"value_head_prefix": "score", "mean": 0.5, "std": 2.0})
    return folder, lambda text: (value_of(text) - 0.5) / 2


@pytest.fixture
def shell(cli):
    return lambda line, code=0: cli(*shlex.split(line), code=code)
