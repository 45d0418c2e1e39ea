"""A model's folder that changes while it is in use."""

import os
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from ratchet import InputError
from ratchet.models import checksums
from ratchet.models.chat import ChatFormat
from ratchet.models.load import load_weights
from ratchet.models.locate import locate_model
from ratchet.recipe.generate import Sampling
from ratchet.roles.sampler import Sampler
from ratchet.roles.trainer import Trainer
from tests.support import models
from tests.support.data import draw, sample, settings
from tests.support.rewards import build


def overwrite_in_place(folder):
    """With the same size and modification time."""
    before = (path := folder / "model.safetensors").stat()
    with path.open("r+b") as file:
        file.seek(-64, os.SEEK_END)
        file.write(bytes(64))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "model.safetensors": overwrite_in_place,
    "config.json": lambda folder: (folder / "config.json").write_text("{"),
    "chat_template.jinja": lambda folder: (folder / "chat_template.jinja").write_text("{{ 1 }}"),
    "tokenizer.json": lambda folder: (folder / "tokenizer.json").unlink(),
    "added_tokens.json": lambda folder: (folder / "added_tokens.json").write_text("{}"),
    "generation_config.json": shutil.rmtree,
}


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "start")


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_folder_is_not_loaded(folder, name):
    model = locate_model(str(folder))
    CHANGES[name](folder)
    with pytest.raises(InputError, match=f"{folder} has changed.*{name}"):
        ChatFormat(model, settings())
    with pytest.raises(InputError, match="has changed"):
        load_weights(AutoModelForCausalLM, model, torch.float32, False)


def test_files_that_were_only_touched_or_copied_back_are_read_once_more_and_pass(folder, tiny_model, monkeypatch):
    model, read, sha256 = locate_model(str(folder)), [], checksums._sha256
    monkeypatch.setattr(checksums, "_sha256", lambda path: read.append(path.name) or sha256(path))
    os.utime(folder / "config.json", (1, 1))
    shutil.copy(tiny_model / "model.safetensors", folder / "copy").replace(folder / "model.safetensors")
    (folder / "README.md").write_text("Notes")
    for _ in range(2):
        ChatFormat(model, settings())
    assert sorted(read) == ["config.json", "model.safetensors"]


def test_answers_from_mapped_weights_that_were_overwritten_are_not_handed_on(tmp_path):
    folder = models.save(models.random_model().bfloat16(), tmp_path / "start")
    model = locate_model(str(folder))
    sampler = Sampler(settings(device="cpu", precision="bfloat16"), model, tmp_path, 1, False, False)
    sampler.load(model)
    outcomes = sampler.sample([[draw()], [draw()]], Sampling(n=1, max_new_tokens=1), 0)
    next(outcomes)
    overwrite_in_place(folder)
    with pytest.raises(InputError, match="has changed"):
        next(outcomes)


def test_a_checkpoint_is_not_put_together_with_other_starting_weights(folder, tmp_path):
    model = locate_model(str(folder))
    trainer = Trainer(settings(device="cpu"), model, tmp_path)
    trainer.reset(model)
    overwrite_in_place(folder)
    with pytest.raises(InputError, match="has changed"):
        trainer.save_model(tmp_path / "saved")


def test_a_reward_model_gives_no_score_after_its_folder_has_changed(tmp_path):
    model = models.random_model(auto_class=AutoModelForSequenceClassification, num_labels=1)
    reward = build({"kind": "model", "model": str(folder := models.save(model, tmp_path))})
    overwrite_in_place(folder)
    with pytest.raises(InputError, match="has changed"):
        next(reward.score([sample()]))
