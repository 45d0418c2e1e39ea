import errno
import json
from pathlib import Path

import pytest
from fsspec.implementations.local import LocalFileSystem

from ratchet import RatchetError, open_run, rerun, run_recipe
from ratchet.history.pruning import prune
from ratchet.report import verify as verifying
from ratchet.report.verify import verify
from ratchet.store import packs
from ratchet.store.location import open_store
from tests.support.data import flip_a_bit, snapshot
from tests.support.stand_in import BEST_THIRD_OF_FIVE

TWO = [*BEST_THIRD_OF_FIVE, "iterations=2"]


@pytest.fixture
def demo(stand_in_recipe):
    run_recipe(stand_in_recipe, overrides=TWO)
    return Path("runs/demo").absolute()


def only(folder, pattern):
    [path] = folder.glob(pattern)
    return path


def faults(name="demo"):
    return {Path(fault.path): fault for fault in verify(open_store("runs"), name).faults}


def test_a_sound_run_is_counted_and_left_as_it_is(demo, cli):
    before, files = snapshot(demo), snapshot(demo / "iterations")
    result = json.loads(cli("verify", "demo", "--json").out)
    assert result["ok"]
    assert (result["files"], result["bytes"]) == (len(files), sum(map(len, files.values())))
    assert f"{len(snapshot(demo / 'journal'))} journal entries" in cli("verify", "demo").out
    assert snapshot(demo) == before
    assert "Did you mean 'demo'" in cli("verify", "deom", code=2).err


@pytest.mark.parametrize(("harm", "word"), [(flip_a_bit, "damaged"), (Path.unlink, "missing")])
def test_harm_to_any_file_is_found(demo, harm, word):
    for path in (files := snapshot(demo / "iterations")):
        harm(path)
    found = faults()
    assert found.keys() == files.keys()
    assert all(f"{path} is {word}" in fault.problem and fault.needed_by for path, fault in found.items())


def test_harm_to_the_journal_is_found_even_at_its_ends(demo):
    entries = sorted(files := snapshot(demo / "journal"))
    for path in (entries[0], entries[7], entries[-1]):
        path.unlink()
        assert list(faults()) == [path]
        path.write_bytes(files[path])
    for path in (all_of_it := {*entries, demo / "length.json"}):
        flip_a_bit(path)
    assert faults().keys() == all_of_it


def test_a_file_that_cannot_be_read_is_a_fault_and_the_rest_is_still_checked(demo, monkeypatch):
    def refuse(filesystem, path, *arguments, open=LocalFileSystem._open, **keywords):
        if Path(path) in unreadable:
            raise OSError(errno.EIO, "Input/output error")
        return open(filesystem, path, *arguments, **keywords)

    entry = max(demo.glob("journal/*"))
    unreadable = {demo / "length.json", entry, only(demo, "iterations/0001/generate/samples/*")}
    flip_a_bit(damaged := only(demo, "iterations/0002/score/scores/*"))
    monkeypatch.setattr(LocalFileSystem, "_open", refuse)
    found = faults()
    assert found.keys() == {*unreadable, damaged}
    assert all(found[path].problem == f"{path} cannot be read: Input/output error." for path in unreadable)


def test_what_was_made_from_a_file_is_named(demo, cli):
    rerun("demo", "2:train", name="other", overrides=["train.learning_rate=0.5"])
    expected = {
        only(demo, "iterations/0001/generate/samples/*"): ("samples of iteration 1", [1, 2], ["other"]),
        only(demo, "iterations/0002/score/scores/*"): ("scores of iteration 2", [2], ["other"]),
        only(demo, "iterations/0002/train/*/model/weights"): ("model of iteration 2", [2], []),
        only(demo, "iterations/0002/evaluate/eval_scores/*"): ("eval_scores of iteration 2", [], []),
    }
    for path in expected:
        flip_a_bit(path)
    assert {path: (each.holds, each.checkpoints, each.reruns) for path, each in faults().items()} == expected
    assert faults("other").keys() == {path for path, (_, _, reruns) in expected.items() if reruns}
    out = cli("verify", "demo", code=1).out
    for words in ("checkpoints of iterations 1-2", "held-out figures of iteration 2", "the rerun other", "4 faults"):
        assert words in out


def test_a_file_that_is_pruned_meanwhile_is_no_fault(demo, monkeypatch):
    def prune_first(*arguments, check=verifying._check_files):
        assert prune(open_store("runs"), "demo", keep=0, dry_run=False).checkpoints
        return check(*arguments)

    monkeypatch.setattr(verifying, "_check_files", prune_first)
    assert not faults()


def test_damage_is_caught_by_whatever_reads_the_file(demo, stand_in_recipe, cli):
    flip_a_bit(scores := only(demo, "iterations/0001/score/scores/*"))
    flip_a_bit(model := only(demo, "iterations/0001/train/*/model/weights"))
    flip_a_bit(state := only(demo, "iterations/0002/train/*/state/part-1"))
    for path, command in [
        (scores, ["samples", "demo"]),
        (scores, ["rerun", "demo", "--from", "1:select", "--name", "other"]),
        (model, ["export", "demo", "--iteration", "1", "--to", "out"]),
        (state, ["run", stand_in_recipe, *(f"--set={each}" for each in BEST_THIRD_OF_FIVE)]),
    ]:
        assert f"{path} is damaged" in cli(*command, code=1).err
    assert not Path("out").exists()
    with pytest.raises(RatchetError, match="is damaged"):
        open_run("demo").table("scores")


@pytest.mark.slow
def test_on_s3_an_entry_is_checked_although_a_pack_stands_in_for_it(s3, stand_in_recipe, monkeypatch):
    monkeypatch.setattr(packs, "ENTRIES_BETWEEN_PACKINGS", 5)
    status, store = run_recipe(stand_in_recipe, store=s3, overrides=TWO).status(), open_store(s3)
    folder = store / "demo"
    assert not verify(store, "demo").faults
    first, *_, last = folder.sizes("iterations")
    folder.write(first, b"other")
    folder.remove([last])
    folder.write("journal/000004.json", b"{}")
    assert open_run("demo", s3).status() == status
    folder.write("packs/000001.json", b"{}")
    harmed = {first, last, "journal/000004.json", "packs/000001.json"}
    assert {fault.path for fault in verify(store, "demo").faults} == set(map(folder.locate, harmed))
