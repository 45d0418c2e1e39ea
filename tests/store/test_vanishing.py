"""A run's folder that goes away under its writer is never made anew."""

import pickle
import shutil
from pathlib import Path

import pytest

from ratchet import RatchetError, open_run, run_recipe
from ratchet.store import heartbeat
from ratchet.store.entries import Released
from ratchet.store.journal import Journal, entry_key
from ratchet.store.location import open_store
from tests.support.data import snapshot
from tests.support.processes import wait_for

GONE = "moved, deleted or unmounted"


def move_store():
    Path("runs").rename("moved")


def unmount():
    move_store()
    Path("runs").mkdir()


def move_run():
    Path("moved").mkdir()
    Path("runs/demo").rename("moved/demo")


@pytest.mark.parametrize(("take_away", "at"), [(move_store, 3), (unmount, 9), (move_run, 14)])
def test_a_run_ends_when_its_folder_goes_and_resumes_where_it_is(stand_in_recipe, monkeypatch, take_away, at):
    append = Journal.append

    def append_and_lose(journal, entry, writer):
        append(journal, entry, writer)
        if entry.number == at:
            take_away()

    with monkeypatch.context() as patch, pytest.raises(RatchetError, match=GONE):
        patch.setattr(Journal, "append", append_and_lose)
        run_recipe(stand_in_recipe, name="demo", store="runs")
    assert not list(Path().glob("runs/*")) and Path("runs").exists() == (take_away is not move_store)
    monkeypatch.setattr(heartbeat, "is_alive", lambda *_: False)  # the writer was this very process
    run_recipe(stand_in_recipe, name="demo", store="moved")
    assert open_run("demo", "moved").status()["state"] == "complete"


def test_no_heartbeat_worker_or_tracker_writes_to_a_deleted_run(store_url, monkeypatch):
    monkeypatch.setattr(heartbeat, "SECONDS_BETWEEN_BEATS", 0.01)
    Path("model").mkdir()
    Path("model/weights").write_text("trained")
    store = open_store(store_url)
    folder = store / "demo"
    handover = folder / "handover/writer"
    (journal := Journal(folder)).append(Released(entry=1), "writer")
    file = folder.write("shard", b"rows")
    in_worker, in_tracker = pickle.loads(pickle.dumps([folder, folder / "tensorboard"]))
    store.remove(list(store.sizes("demo")))

    for use in (
        lambda: journal.append(Released(entry=2), "writer"),
        lambda: handover.write("weights", b"trained"),
        lambda: in_worker.upload_folder(Path("model"), "model"),
        lambda: in_worker.read_checked(file),
        lambda: in_tracker.create("events", b"points"),
    ):
        with pytest.raises(RatchetError, match=GONE):
            use()
    beats, write = [], folder.write
    monkeypatch.setattr(folder, "write", lambda *what: (beats.append(what), write(*what)))
    with heartbeat.beating(folder, heartbeat.new_writer()):
        wait_for(lambda: len(beats) > 1)
    assert not store.sizes("demo") and not Path(store_url, "demo").exists()


def test_a_new_run_of_the_same_name_is_left_alone():
    old = Journal(open_store("runs") / "demo")
    for number in range(3):
        old.append(Released(entry=number), "old")
    shutil.rmtree("runs/demo")
    Journal(open_store("runs") / "demo").append(Released(entry=0), "new")
    before = snapshot("runs")
    with pytest.raises(RatchetError, match=GONE):
        old.append(Released(entry=3), "old")
    assert snapshot("runs") == before


def test_a_store_that_goes_before_the_first_entry_is_not_made_anew():
    Path("runs").mkdir()
    folder = open_store("runs") / "demo"
    move_store()
    with pytest.raises(RatchetError, match=GONE):
        folder.create(entry_key(1), b"first")
    assert not Path("runs").exists()
