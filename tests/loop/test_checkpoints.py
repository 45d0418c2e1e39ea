"""A checkpoint's model is uploaded while it is evaluated, and its resume state while the run goes on."""

import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from ratchet import RatchetError, open_run, run_recipe
from ratchet.errors import TransientError
from ratchet.history.pruning import prune
from ratchet.loop.driver import drive
from ratchet.recipe import load_recipe
from ratchet.report.verify import verify
from ratchet.roles.sampler import Sampler
from ratchet.roles.trainer import SamplingTrainer, Trainer
from ratchet.runtime.launcher import LocalLauncher
from ratchet.store import receipts
from ratchet.store.journal import Journal
from ratchet.store.location import open_store
from ratchet.store.objects import Store
from ratchet.train.upload import StateUpload
from tests.support.processes import wait_for
from tests.support.runs import weights

ONCE = ["iterations=1"]


def before(monkeypatch, owner, name, action):
    method = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: (action(*arguments), method(*arguments))[1])


def outcome(run):
    [iteration] = run.status()["iterations"]
    return iteration["weights"], iteration["eval"], run.table("eval_samples")


def kinds():
    return [entry.kind for entry in Journal(open_store("runs") / "demo").entries]


def test_the_sampler_works_during_the_upload_where_the_disk_is_shared_and_the_result_is_the_same(
    recipe, bare, monkeypatch
):
    calls = []
    before(monkeypatch, SamplingTrainer, "sample", lambda *_: calls.append("sample"))
    with monkeypatch.context() as patch:
        before(patch, Store, "upload_folder", lambda *_: wait_for(lambda: len(calls) == 3))
        overlapped = run_recipe(recipe, name="overlapped", overrides=ONCE)
    assert len(calls) == 3  # the starting model's evaluation, training's samples, and the checkpoint's evaluation

    monkeypatch.setattr(LocalLauncher, "shares_disk", False)
    assert outcome(run_recipe(recipe, overrides=ONCE)) == outcome(overlapped)


@pytest.fixture
def interrupted(recipe, bare, monkeypatch):
    """Runs until iteration 2 is about to train. Checkpoint 1's resume state arrives only then, or never."""

    def interrupted(*overrides, arrives):
        reached, upload = threading.Event(), StateUpload._upload

        def late(*arguments):
            assert reached.wait(300)
            if not arrives:
                raise OSError
            upload(*arguments)

        def stop(trainer, samples, *_):
            if samples[0].iteration == 2:
                reached.set()
                trainer._upload._thread.shutdown()
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(StateUpload, "_upload", late)
            before(patch, Trainer, "begin", stop)
            run_recipe(recipe, overrides=overrides)
        assert kinds().count("evaluated") == 2 and "state_stored" not in kinds()
        prune(open_store("runs"), "demo", keep=0, dry_run=False)
        assert not verify(open_store("runs"), "demo").faults

    return interrupted


@pytest.mark.slow
@pytest.mark.parametrize(("arrives", "lora"), [(True, False), (False, False), (False, True)])
def test_a_crash_during_the_upload_loses_nothing_committed_and_changes_no_hash(
    recipe, interrupted, monkeypatch, arrives, lora
):
    overrides = ["evaluate.gate='off'", *["train.lora=true"] * lora]
    unbroken = weights(run_recipe(recipe, name="unbroken", overrides=overrides))
    interrupted(*overrides, arrives=arrives)
    trained, sampled = [], []
    before(monkeypatch, Trainer, "begin", lambda _, samples, *__: trained.append(samples[0].iteration))
    for sampler in (Sampler, SamplingTrainer):
        before(monkeypatch, sampler, "sample", lambda _, shards, *__: sampled.append(shards[0][0].source))
    assert weights(run_recipe(recipe, overrides=overrides)) == unbroken
    assert (trained, set(sampled)) == ([2] if arrives else [1, 2], {"valid"})
    assert [path.parts[3] for path in Path("runs/demo/iterations").glob("*/train/*/state/*")] == ["0002"]


@pytest.mark.slow
def test_steps_that_come_out_otherwise_the_second_time_go_on_from_the_stored_model(recipe, interrupted, monkeypatch):
    interrupted("evaluate.gate='off'", arrives=False)
    before(monkeypatch, Trainer, "step", lambda trainer, _: trainer._backend.model.lm_head.weight.data.mul_(1.001))
    run_recipe(recipe, overrides=["evaluate.gate='off'", *ONCE])
    [state], [model] = (Path("runs/demo/iterations/0001").glob(f"train/*/{each}") for each in ("state/*", "model"))
    stored = load_file(state)
    assert all(
        torch.equal(stored[f"weight/{name}"], each) for name, each in load_file(model / "model.safetensors").items()
    )
    assert open_run("demo").status()["state"] == "complete"


def test_parts_wait_in_memory_only_while_there_is_room_and_in_scratch_one_at_a_time(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    go, in_scratch, store = threading.Event(), [], open_store("runs")
    before(
        monkeypatch, Store, "upload_folder", lambda *_: (go.wait(300), in_scratch.append(len([*scratch.glob("*/*")])))
    )
    upload = StateUpload(store, "state", scratch, room=800)
    for name in "ab":
        upload.add(name, {name: torch.zeros(100)})
    assert not in_scratch
    go.set()
    upload.add("c", {"c": torch.zeros(201)})
    assert in_scratch == [1, 1, 1] and not any(scratch.iterdir())


def test_a_resume_state_counts_only_with_every_ranks_receipt_and_every_file():
    store = open_store("runs")
    files = [store.write(f"state/part-{rank}", b"weights") for rank in range(2)]
    for rank in (1, 0):
        assert receipts.uploaded(store, "state") is None
        receipts.write_receipt(store, "state", rank, 2, [files[rank]])
    assert receipts.uploaded(store, "state") == files
    store.remove([files[1].key])
    assert receipts.uploaded(store, "state") is None


@pytest.mark.parametrize("lora", [False, True])
def test_saving_never_loads_the_starting_model_again(recipe, bare, monkeypatch, lora):
    loads = []
    before(monkeypatch, Trainer, "_load_plain", lambda *_: loads.append(1))
    run_recipe(recipe, overrides=[*ONCE, *["train.lora=true"] * lora, "evaluate.gate='off'"])
    assert len(loads) == 1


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
