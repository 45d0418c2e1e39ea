"""A run whose training is stopped, or whose saves fail."""

from pathlib import Path

import pytest

from ratchet import RatchetError, open_run, run_recipe
from ratchet.store.journal import Journal
from ratchet.store.location import open_store
from ratchet.store.objects import Store
from ratchet.train.loop import TrainingLoop
from tests.support.data import ONLINE
from tests.support.runs import weights

pytestmark = pytest.mark.usefixtures("bare")

SNAPSHOTS = ["iterations=1", "train.snapshot_minutes=0"]


def entries(kind):
    return [entry for entry in Journal(open_store("runs") / "demo").entries if entry.kind == kind]


@pytest.mark.slow
def test_stopped_after_every_step_a_run_trains_on_the_same_rows_in_the_same_order(recipe, monkeypatch):
    step, taken, allowed = TrainingLoop.step, [], [100]

    def record_or_stop(loop, index):
        if len(taken) == allowed[0]:
            raise RatchetError("Stopped.")
        taken.append([list(example.prompt_token_ids) for case in loop.batches[index] for example in case])
        return step(loop, index)

    monkeypatch.setattr(TrainingLoop, "step", record_or_stop)
    overrides = [*SNAPSHOTS, "train.epochs=2", "train.batch_size=4"]
    unbroken, expected = run_recipe(recipe, name="unbroken", overrides=overrides), taken.copy()
    assert len(expected) >= 4
    taken.clear()
    for allowed[0] in range(1, len(expected)):
        with pytest.raises(RatchetError, match="Stopped"):
            run_recipe(recipe, overrides=overrides)
    allowed[0] = len(expected)
    assert weights(run_recipe(recipe, overrides=overrides)) == weights(unbroken)
    assert taken == expected


@pytest.mark.slow
def test_stopped_after_every_step_an_online_run_trains_on_the_same_buffered_groups(recipe, monkeypatch):
    """Steps since the last checkpoint are taken again, so each attempt stops after the first that is new."""
    step, taken, stopping = TrainingLoop.step, {}, []

    def record_and_stop(loop, index):
        rows = [(*example.prompt_token_ids, *example.token_ids) for case in loop.batches[index] for example in case]
        done, is_new = step(loop, index), tuple(rows) not in taken
        taken[tuple(rows)] = None
        if is_new and stopping:
            raise RatchetError("Stopped.")
        return done

    monkeypatch.setattr(TrainingLoop, "step", record_and_stop)
    overrides = [*ONLINE, "iterations=4", "train.batch_size=6", "train.snapshot_minutes=0"]
    unbroken, expected = run_recipe(recipe, name="unbroken", overrides=overrides), list(taken)
    assert len(expected) == len(unbroken.table("steps")) > 4
    taken.clear()
    stopping.append(True)
    for _ in expected:
        with pytest.raises(RatchetError, match="Stopped"):
            run_recipe(recipe, overrides=overrides)
    assert weights(run_recipe(recipe, overrides=overrides)) == weights(unbroken)
    assert list(taken) == expected
    assert any(batch.waiting for batch in entries("batched")[:-1])


def test_a_snapshot_whose_upload_fails_commits_nothing_and_costs_no_earlier_one(recipe, monkeypatch):
    upload = Store.upload_folder

    def fail_at_the_end_of_the_third(store, *arguments):
        files = upload(store, *arguments)
        if len(entries("snapshot")) == 2:
            raise RatchetError("The disk is full.")
        return files

    monkeypatch.setattr(Store, "upload_folder", fail_at_the_end_of_the_third)
    with pytest.raises(RatchetError, match="disk is full"):
        run_recipe(recipe, overrides=[*SNAPSHOTS, "train.batch_size=1"])
    first, second = entries("snapshot")
    assert all(Path("runs/demo", file.key).exists() for file in first.resume_state + second.resume_state)


def test_a_saved_model_that_others_could_not_use_fails_the_stage_and_is_not_committed(recipe, monkeypatch):
    monkeypatch.setattr("ratchet.models.chat.ChatFormat.save", lambda *_: None)
    with pytest.raises(RatchetError, match="no tokenizer"):
        run_recipe(recipe)
    assert not entries("trained")
    assert [open_run("demo").status()[key] for key in ("state", "head")] == ["failed", 0]


def test_a_loss_that_is_not_finite_fails_the_stage_and_leaves_no_checkpoint(recipe):
    with pytest.raises(RatchetError, match="diverged"):
        run_recipe(recipe, overrides=["train.learning_rate=1e30"])
    assert not entries("trained")
    assert [open_run("demo").status()[key] for key in ("state", "head")] == ["failed", 0]
