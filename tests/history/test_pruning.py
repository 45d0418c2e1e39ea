import json
import shutil
from pathlib import Path

import pytest

from ratchet import open_run, rerun, run_recipe
from ratchet.history.pruning import prune
from ratchet.report.verify import verify
from ratchet.store.journal import Journal, entry_key
from ratchet.store.location import open_store
from ratchet.store.seal import sealed
from tests.support.data import flip_a_bit, snapshot
from tests.support.runs import weights
from tests.support.stand_in import BEST_THIRD_OF_FIVE

LEFTOVER = "iterations/0002/generate/samples/000000-never-committed.parquet"


@pytest.fixture
def demo(stand_in_recipe, tmp_path_factory):
    """It is run once, and copied for each test."""
    if not (original := tmp_path_factory.getbasetemp() / "to-prune").exists():
        run_recipe(stand_in_recipe, store=original, overrides=BEST_THIRD_OF_FIVE)
    shutil.copytree(original, "runs")
    return open_run("demo")


def stored(name="demo", part="model", store="runs"):
    """The iterations that have such files, by listing and not by the journal."""
    return {int(key.split("/")[1]) for key in (open_store(store) / name).sizes("iterations") if f"/{part}/" in key}


def after_each_commit(monkeypatch, watch):
    def append(journal, entry, writer, plain=Journal.append):
        plain(journal, entry, writer)
        watch(entry)

    monkeypatch.setattr(Journal, "append", append)


def test_a_prune_removes_what_its_dry_run_said_and_keeps_best_and_head(demo, cli):
    (open_store("runs") / "demo").write(LEFTOVER, b"12345")
    Path("runs/demo/notes.txt").write_text("Mine.")
    before = snapshot("runs")
    said = json.loads(cli("prune", "demo", "--dry-run", "--json").out)
    assert "Would remove the checkpoint of iteration 4" in cli("prune", "demo", "--dry-run").out
    assert snapshot("runs") == before
    assert (said["kept"], said["leftovers"]) == ({"3": ["best"], "5": ["head"]}, {LEFTOVER: 5})

    assert json.loads(cli("prune", "demo", "--json").out) == said | {"dry_run": False}
    assert sum(len(before[path]) for path in before.keys() - snapshot("runs").keys()) == said["bytes"]
    assert (stored(), stored(part="state"), stored(part="scores")) == ({3, 5}, {5}, {1, 2, 3, 4, 5})
    assert "nothing to remove" in cli("prune", "demo").out
    assert "pruned" in cli("status", "demo").out
    assert "still has: 0, 3, 5" in cli("export", "demo", "--iteration", "4", "--to", "out", code=2).err
    cli("verify", "demo")


@pytest.mark.slow
def test_a_pruned_run_goes_on_as_an_unpruned_one_does(demo, stand_in_recipe, cli):
    shutil.copytree("runs", "unpruned")
    cli("prune", "demo")
    longer = [*BEST_THIRD_OF_FIVE, "iterations=6"]
    pruned, unpruned = (run_recipe(stand_in_recipe, store=each, overrides=longer) for each in ("runs", "unpruned"))
    assert weights(pruned) == weights(unpruned) != weights(demo)


def test_a_rerun_holds_its_parents_checkpoints_until_it_is_pruned_or_deleted(demo, cli):
    rerun("demo", "3:blend", name="other", overrides=["iterations=3", "train.learning_rate=0.5"])
    assert "iteration 2: the rerun other" in cli("prune", "demo", "--keep", "2").out
    assert stored() == {1, 2, 3, 4, 5}
    shutil.copytree("runs", "copy")
    shutil.rmtree("copy/other")
    cli("prune", "demo", "--keep", "2", "--store", "copy")
    assert stored(store="copy") == {3, 4, 5}

    cli("prune", "other", "--keep", "2")
    cli("prune", "demo")
    assert stored() == {2, 3, 5}
    cli("verify", "other")


def test_a_rerun_from_a_pruned_checkpoint_is_refused_and_told_where_to_start(demo, cli):
    cli("prune", "demo")
    error = cli("rerun", "demo", "--from", "3:train", "--name", "other", code=2).err
    assert "iteration 2 of 'demo', which has been pruned. Start from iteration 1 or 4." in error
    assert not Path("runs/other").exists()
    cli("rerun", "demo", "--from", "4:train", "--name", "other", "--set", "iterations=4")


def test_nothing_goes_when_what_is_needed_cannot_be_known(demo, cli):
    rerun("demo", "2:blend", name="other", overrides=["iterations=2"])
    for harm, path, message in [
        (Path.unlink, max(Path("runs/demo/journal").iterdir()), "would pass for leftovers"),
        (flip_a_bit, Path("runs/demo/journal/000005.json"), "is damaged"),
        (flip_a_bit, Path("runs/other/journal/000001.json"), "Another run may need"),
        (Path.unlink, Path("runs/other/journal/000001.json"), "Another run may need"),
    ]:
        content = path.read_bytes()
        harm(path)
        before = snapshot("runs")
        assert message in cli("prune", "demo", code=1).err
        assert snapshot("runs") == before
        path.write_bytes(content)


@pytest.mark.slow
def test_pruning_beside_a_live_writer_does_not_disturb_it(demo, stand_in_recipe, store_url, monkeypatch):
    store = open_store(store_url)
    (store / "demo").write(LEFTOVER, b"It could be an upload.")

    def prune_now(entry):
        if entry.kind in ("trained", "evaluated"):
            assert prune(store, "demo", keep=0, dry_run=False).beside_a_writer

    after_each_commit(monkeypatch, prune_now)
    assert weights(run_recipe(stand_in_recipe, store=store_url, overrides=BEST_THIRD_OF_FIVE)) == weights(demo)
    assert stored(store=store_url) == {3, 5}
    assert list(prune(store, "demo", keep=0, dry_run=False).leftovers) == [LEFTOVER]
    assert not verify(store, "demo").faults


@pytest.mark.parametrize(("keep", "at_the_end"), [(0, {3, 5}), pytest.param(2, {3, 4, 5}, marks=pytest.mark.slow)])
def test_keep_checkpoints_bounds_what_a_run_stores(stand_in_recipe, monkeypatch, keep, at_the_end):
    counts = []
    (open_store("runs") / "demo").write(LEFTOVER, b"")
    after_each_commit(monkeypatch, lambda entry: counts.append((len(stored()), len(stored(part="state")))))
    run_recipe(stand_in_recipe, overrides=[*BEST_THIRD_OF_FIVE, f"keep_checkpoints={keep}"])
    assert (*map(max, zip(*counts, strict=True)), stored()) == (3, 2, at_the_end)
    assert not Path("runs/demo", LEFTOVER).exists()
    assert {each["index"] for each in open_run("demo").status()["iterations"] if not each["pruned"]} == at_the_end
    assert not prune(open_store("runs"), "demo", keep=None, dry_run=True).checkpoints


@pytest.mark.parametrize("forged", [{"key": "../../private"}, {"run": "..", "key": "private"}])
def test_a_journal_that_points_outside_the_store_is_refused_by_every_command(demo, cli, forged):
    Path("private").write_text("Mine.")
    folder = open_store("runs") / "demo"
    entry = next(each for each in Journal(folder).entries if each.kind == "trained")
    entry.model[0] = entry.model[0].model_copy(update=forged)
    folder.write(entry_key(entry.number), sealed(entry.model_dump_json().encode()))
    before = snapshot(".")
    for command in ("prune", "verify", "status", "export --iteration 1 --to out", "rerun --from 2 --name other"):
        result = cli(*command.split(), "demo", code=1)
        assert f"{entry_key(entry.number)} is damaged" in result.out + result.err
    assert snapshot(".") == before
