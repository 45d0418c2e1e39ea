"""A damaged run is found out before it spends anything, and goes on with as little given up as can be."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from ratchet import RatchetError, open_run, rerun, run_recipe
from ratchet.loop import driver
from ratchet.report.verify import verify
from ratchet.store import packs
from ratchet.store.journal import Journal
from ratchet.store.location import open_store
from tests.report.reading import report
from tests.support import stand_in
from tests.support.data import flip_a_bit, snapshot, write_rows

SMALL = ["evaluate.gate='off'", "data.prompts_per_iteration=4"]
"""The third checkpoint is best, and each is head in its turn."""


@pytest.fixture
def run(stand_in_recipe):
    def run(iterations, *overrides, name="demo", **where):
        return run_recipe(
            stand_in_recipe, name=name, overrides=[*SMALL, f"iterations={iterations}", *overrides], **where
        )

    return run


@pytest.fixture
def run_until(run, monkeypatch):
    """Stops a run of five iterations just after it has committed the named work."""

    def run_until(point, *overrides):
        def append(journal, entry, writer, append=Journal.append):
            append(journal, entry, writer)
            if f"{getattr(entry, 'iteration', None)} {getattr(entry, 'table', entry.kind)}" == point:
                raise RatchetError("Stopped.")

        with monkeypatch.context() as patch, pytest.raises(RatchetError, match="Stopped"):
            patch.setattr(Journal, "append", append)
            run(5, *overrides)

    return run_until


def files(pattern, name="demo"):
    found = sorted(Path("runs", name).glob(pattern))
    assert found, pattern
    return found


def delete(*patterns):
    for path in (path for pattern in patterns for path in files(f"iterations/{pattern}")):
        path.unlink()


def result(run):
    status, tables = run.status(), ("prompts", "samples", "scores", "examples", "eval_samples", "eval_scores")
    return [(each["weights"], each["gate"]) for each in status["iterations"]], [run.table(each) for each in tables]


def faults(name="demo", store="runs"):
    return verify(open_store(store), name).faults


def named_rerun(output):
    [command] = [line.strip() for line in output.splitlines() if line.strip().startswith("ratchet rerun")]
    return shlex.split(command)[1:]


@pytest.mark.parametrize("harm", [lambda path: path.write_bytes(b""), flip_a_bit])
@pytest.mark.slow
def test_a_broken_last_entry_is_set_aside_and_the_run_ends_as_an_unbroken_one(run, run_until, cli, harm):
    run_until("2 trained")
    for path in files("journal/*")[-2:]:
        harm(path)
    before = snapshot("runs")
    for command in ("status demo", "export demo --to out", "prune demo", "run demo.yaml"):
        assert "ratchet repair demo" in cli(*command.split(), code=1).err
    assert "ratchet repair demo" in cli("verify", "demo", code=1).out
    assert "Would set aside" in cli("repair", "demo", "--dry-run").out
    assert snapshot("runs") == before

    cli("repair", "demo")
    del before[Path("runs/demo/length.json")]
    assert snapshot("runs").items() > before.items()
    assert Journal(open_store("runs") / "demo").entries[-1].kind == "repaired"
    assert not faults()
    assert result(run(5)) == result(run(5, name="unbroken"))
    assert "nothing to repair" in cli("repair", "demo").out


def test_a_damaged_run_does_not_hide_the_others_from_status(run, cli):
    run(1), run(1, name="other")
    files("journal/*")[-1].write_bytes(b"")
    assert [(each["run"], each["state"]) for each in json.loads(cli("status", "--json").out)] == [
        ("demo", "damaged"),
        ("other", "complete"),
    ]
    assert "ratchet repair demo" in cli("status").out


def test_a_broken_first_entry_neither_uses_up_the_name_nor_stops_other_runs_from_being_pruned(run, cli):
    Path("runs/demo/journal").mkdir(parents=True)
    Path("runs/demo/journal/000001.json").touch()
    unbroken = result(run(2, name="unbroken"))
    cli("repair", "demo")
    cli("prune", "unbroken"), cli("status")
    assert result(run(2)) == unbroken
    assert rerun("demo", "2:train", name="branch").lineage(2)["training"]


def test_files_that_a_lost_entry_had_deleted_are_no_fault_after_a_repair(run, cli):
    run(5), cli("prune", "demo")
    files("journal/*")[-1].unlink()
    cli("repair", "demo")
    assert not faults()
    assert [each["pruned"] for each in open_run("demo").status()["iterations"]] == [True, True, False, True, False]


def test_a_resume_finds_missing_scores_of_best_before_it_starts_a_worker(run, cli, monkeypatch):
    run(4)
    delete("0003/evaluate/eval_scores/*")
    before = snapshot("runs")
    with monkeypatch.context() as patch, pytest.raises(RatchetError, match=r"is missing.*ratchet repair demo"):
        patch.setattr(driver, "start_workers", None)
        run(5)
    assert snapshot("runs") == before
    cli("repair", "demo")
    assert result(run(5)) == result(run(5, name="unbroken"))


@pytest.mark.parametrize(
    "lost",
    [
        ["*/blend/*/*"],
        ["*/generate/samples/*", "*/evaluate/eval_samples/*", "*/test/test_samples/*"],
        ["*/blend/*/*", "*/score/*/*", "*/select/*/*", "*/evaluate/eval_scores/*", "*/train/fixed/*"],
    ],
)
@pytest.mark.parametrize("method", [["score.normalize=true", "select.min_reward=0"], ["generate.adaptive={step: 2}"]])
@pytest.mark.slow
def test_every_table_that_can_be_made_again_gets_the_same_bytes(run, cli, lost, method):
    write_rows("fixed.jsonl", [{"prompt": f"Say {number}", "response": "2"} for number in range(7)])
    run(2, "evaluate.test=[test.jsonl]", "select.fixed=[fixed.jsonl]", *method)
    contents = set(snapshot("runs/demo/iterations").values())
    delete(*lost)
    out = cli("repair", "demo").out
    assert set(snapshot("runs/demo/iterations").values()) == contents
    assert not faults() and "differ" not in out


def test_a_damaged_table_stays_where_it_is_until_it_is_pruned(run, cli):
    run(1)
    flip_a_bit(path := files("iterations/0001/score/*/*")[0])
    cli("repair", "demo")
    assert path.exists()
    cli("prune", "demo")
    assert not path.exists() and not faults()


def test_scores_that_come_out_otherwise_are_said_to(run, cli, monkeypatch):
    run(1)
    delete("0001/evaluate/eval_scores/*")
    monkeypatch.setattr(
        stand_in.Scorer, "score", lambda _, samples, __: [stand_in.replace(each, reward=7.0) for each in samples]
    )
    assert "differ" in cli("repair", "demo").out


def test_scores_are_not_made_again_by_an_edited_reward(run, cli):
    Path("r.py").write_text("def reward(): return 1")
    run(1, "score.rewards=[{kind: python, function: r.py:reward}]")
    delete("0001/score/*/*")
    Path("r.py").write_text("def reward(): return 2")
    before = snapshot("runs")
    assert "has been edited" in cli("repair", "demo").out
    assert snapshot("runs") == before


@pytest.mark.parametrize(
    ("point", "lost", "overrides"),
    [
        ("4 samples", ["0004/generate/samples/*"], []),
        ("4 scores", ["0004/blend/*/*", "0004/generate/samples/*", "0004/score/*/*"], []),
        ("4 eval_scores", ["0004/evaluate/*/*"], []),
        ("4 prompts", ["0003/evaluate/*/*"], []),
        ("2 snapshot", ["0002/train/snapshot-*/*/*"], ["train={snapshot_minutes: 0, batch_size: 1}"]),
        (
            "2 snapshot",
            ["0002/train/logprobs/*"],
            ["select={method: pairs}", "train={loss: dpo, snapshot_minutes: 0, batch_size: 1}"],
        ),
    ],
)
@pytest.mark.slow
def test_what_the_run_can_do_again_by_itself_is_left_to_the_resume(run, run_until, cli, point, lost, overrides):
    run_until(point, *overrides)
    delete(*lost)
    cli("repair", "demo")
    assert not faults()
    assert result(run(5, *overrides)) == result(run(5, *overrides, name="unbroken"))


@pytest.mark.parametrize(
    ("point", "lost", "start"),
    [
        ("5 scores", "0004/train/*/state/*", "5:select"),
        ("4 evaluated", "0004/train/*/state/*", "5:blend"),
        ("5 scores", "0003/train/*/model/weights", "3:train"),
        ("5 trained", "0005/train/*/model/weights", "5:train"),
    ],
)
def test_otherwise_the_rerun_that_gives_up_least_is_named(run, run_until, cli, point, lost, start):
    run_until(point)
    delete(lost)
    with pytest.raises(RatchetError, match="ratchet repair demo"):
        run(5)
    command = named_rerun(cli("repair", "demo", code=1).out)
    assert command[command.index("--from") + 1] == start
    cli(*command)
    assert open_run(command[command.index("--name") + 1]).status()["state"] == "complete"


def test_a_run_with_a_broken_entry_in_the_middle_is_rerun_from_before_it(run, cli):
    unbroken = result(run(3))
    [broken] = [each for each in Journal(open_store("runs") / "demo").entries if each.kind == "trained"][-1:]
    flip_a_bit(f"runs/demo/journal/{broken.number:06d}.json")
    before = snapshot("runs")
    command = named_rerun(cli("repair", "demo", code=1).out)
    assert "3:train" in command and snapshot("runs") == before
    cli(*command)
    assert result(open_run(command[command.index("--name") + 1]))[1][:4] == unbroken[1][:4]


@pytest.mark.parametrize(("lost", "whole"), [("journal/000009.json", 3), ("iterations/0003/train/*/model/weights", 4)])
def test_a_run_that_cannot_go_on_names_its_best_whole_model(run, cli, lost, whole):
    run(4)
    files(lost)[0].unlink()
    [model] = files(f"iterations/000{whole}/train/*/model")
    assert f"{model.absolute()}\n" in cli("repair", "demo", code=1).out


def test_a_loss_that_the_run_can_do_without_stops_nothing(run, cli):
    run(4)
    delete("0001/train/steps-*", "0001/train/*/model/config")
    assert "does not need" in cli("repair", "demo").out
    assert run(5).status()["state"] == "complete"


@pytest.mark.parametrize("lost", ["0001/**/*.parquet", "0004/**/*.parquet", "*/**/*.parquet"])
def test_the_report_outlives_tables_that_cannot_be_made_again(run, cli, lost):
    run(4, "evaluate.test=[test.jsonl]")
    delete(lost)
    assert "Stored files are damaged" in (page := report("demo")) and "ratchet repair demo" in page
    assert "No warnings" not in page
    assert "without" in cli("repair", "demo").out.splitlines()[-1]
    assert "Stored files are damaged" in report("demo")


@pytest.mark.parametrize("harm", [lambda journal: (journal / "000001.json").unlink(), shutil.rmtree])
def test_a_run_that_has_lost_the_start_of_its_journal_is_damaged_and_not_absent(run, cli, harm):
    run(1)
    harm(Path("runs/demo/journal"))
    before = snapshot("runs")
    assert "ratchet repair demo" in cli("status").out
    assert "ratchet repair demo" in cli("status", "demo", code=1).err
    assert "cannot go on" in cli("repair", "demo", code=1).out
    assert snapshot("runs") == before


def test_a_folder_that_was_moved_and_linked_is_not_sent_to_repair(run, cli):
    run(1)
    Path("runs/demo/iterations/0001").rename("elsewhere")
    Path("runs/demo/iterations/0001").symlink_to(Path("elsewhere").absolute())
    message = cli("repair", "demo", code=1).err
    assert "in its place" in message and "ratchet repair" not in message


def test_a_rerun_repairs_what_it_inherits_by_its_parents_recipe(run, cli):
    run(2)
    expected = result(rerun("demo", "2:select", name="branch", overrides=["select.top_k=3"]))
    delete("0001/select/*/*", "0001/score/*/*")
    assert "ratchet repair branch" in cli("repair", "demo", "--dry-run").out
    cli("repair", "demo")
    assert "ratchet repair branch" in cli("samples", "branch", code=1).err
    cli("repair", "branch")
    assert result(open_run("branch")) == expected and not faults("branch")


def test_a_run_that_is_being_written_is_not_repaired(run, cli, monkeypatch):
    def repair_meanwhile(journal, entry, writer, append=Journal.append):
        if entry.kind == "trained":
            assert "is being written" in cli("repair", "demo", code=2).err
        append(journal, entry, writer)

    monkeypatch.setattr(Journal, "append", repair_meanwhile)
    run(1)


@pytest.mark.slow
def test_on_s3_an_entry_comes_back_from_its_pack(s3, run, cli, monkeypatch):
    monkeypatch.setattr(packs, "ENTRIES_BETWEEN_PACKINGS", 5)
    run(2, store=s3)
    folder = open_store(s3) / "demo"
    for key in ("journal/000004.json", max(folder.sizes("journal")), "length.json"):
        folder.write(key, b"")
    folder.remove(list(folder.sizes("iterations/0001/score")))
    cli("repair", "demo", "--store", s3)
    assert not faults(store=s3)
    assert result(run(3, store=s3)) == result(run(3, name="unbroken"))
