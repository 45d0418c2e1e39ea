"""A checkpoint is uploaded while it is evaluated."""

import shutil
from types import SimpleNamespace

import pytest

from ratchet import RatchetError, run_recipe
from ratchet.errors import TransientError
from ratchet.loop.driver import drive
from ratchet.recipe import load_recipe
from ratchet.roles.sampler import Sampler
from ratchet.roles.trainer import SamplingTrainer
from ratchet.store.objects import Store
from tests.support.processes import wait_for

ONCE = ["iterations=1"]


def before(monkeypatch, owner, name, action):
    method = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: (action(*arguments), method(*arguments))[1])


def outcome(run):
    [iteration] = run.status()["iterations"]
    return iteration["weights"], iteration["eval"], run.table("eval_samples")


def test_the_sampler_works_during_the_upload_if_scratch_has_room_and_the_result_is_the_same(recipe, bare, monkeypatch):
    calls = []
    before(monkeypatch, SamplingTrainer, "sample", lambda *_: calls.append("sample"))
    with monkeypatch.context() as patch:
        before(patch, Store, "upload_folder", lambda *_: wait_for(lambda: len(calls) == 3))
        overlapped = run_recipe(recipe, name="overlapped", overrides=ONCE)
    assert len(calls) == 3  # the starting model's evaluation, training's samples, and the checkpoint's evaluation

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**4))
    before(monkeypatch, Store, "upload_folder", lambda *_: calls.append("upload"))
    assert outcome(run_recipe(recipe, overrides=ONCE)) == outcome(overlapped)
    assert calls[-3:] == ["upload", "upload", "sample"]


@pytest.fixture
def driver(recipe, inline):
    """About to train. With LoRA, the sampler is a worker of its own."""
    with drive(load_recipe(recipe, [*ONCE, "train.lora=true"]), "demo", None) as driver:
        driver.evaluate(0)
        driver.blend(1, driver.next_wave(1))
        for stage in (driver.generate, driver.score, driver.select):
            stage(1)
        yield driver


def test_a_sampler_that_is_slow_to_load_and_then_refuses_does_not_hold_up_the_checkpoint(driver, monkeypatch):
    def refuse(sampler, model):
        wait_for(lambda: any(entry.kind == "trained" for entry in driver.entries))
        raise RatchetError("It does not answer as the new weights do.")

    before(monkeypatch, Sampler, "load", refuse)
    with pytest.raises(RatchetError, match="as the new weights do"):
        driver.train(1)
    assert driver.has_checkpoint(1)


def test_weights_whose_upload_failed_are_neither_evaluated_nor_kept(driver, monkeypatch):
    def fail(*_):
        raise TransientError("The store did not answer.")

    loaded = []
    before(monkeypatch, Sampler, "load", lambda sampler, model, *_: loaded.append(model.path))
    with monkeypatch.context() as patch, pytest.raises(TransientError):
        before(patch, Store, "upload_folder", fail)
        driver.train(1)
    assert not driver.has_checkpoint(1)
    driver.train(1)
    driver.evaluate(1)
    assert [folder.exists() for folder in loaded] == [False, True]
