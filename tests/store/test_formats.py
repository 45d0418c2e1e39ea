"""Runs that earlier versions stored must open whole and resume. Those of later versions must be refused."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from ratchet import RatchetError, open_run, rerun, run_recipe
from ratchet.history.pruning import prune
from ratchet.report.verify import verify
from ratchet.store.entries import FORMAT, Skipped
from ratchet.store.journal import Journal, entry_key, parse_entry
from ratchet.store.location import open_store
from ratchet.store.seal import sealed
from tests.support.data import snapshot


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request):
    """What the version that stored the runs said of them. See stored/make.py."""
    with tarfile.open(Path(__file__).with_name("stored") / f"format-{request.param}.tar.xz") as archive:
        archive.extractall(filter="data")
    assert json.loads(Path("runs/demo", entry_key(1)).read_bytes())["format"] == request.param
    return json.loads(Path("expected.json").read_bytes())


def as_far_as(now, then):
    """Without the keys that have been added since."""
    if isinstance(then, dict):
        return {key: as_far_as(now[key], each) for key, each in then.items()}
    return [as_far_as(*pair) for pair in zip(now, then, strict=True)] if isinstance(then, list) else now


def test_a_stored_run_opens_whole(stored):
    for name, status in stored["status"].items():
        run = open_run(name)
        assert as_far_as(run.status(), status) == status
        for table, stage in {
            "prompts": "blend",
            "samples": "generate",
            "scores": "score",
            "examples": "select",
        }.items():
            assert len(run.table(table)) == sum(each["stages"][stage]["rows"] for each in status["iterations"]) > 0
        assert len(run.samples(iteration=2).read_all()) == len(run.table("scores", 2))
        assert len(run.source_rows(2)) > 0
        run.export(name, 2)
        assert Path(name, "model.safetensors").exists()
        assert not verify(open_store("runs"), name).faults


def test_a_stored_run_is_repaired(stored, inline, cli):
    scores = open_run("demo").table("eval_scores")["reward"]
    max(Path("runs/demo/journal").iterdir()).write_bytes(b"")
    shutil.rmtree("runs/demo/iterations/0000/evaluate/eval_scores")
    cli("repair", "demo"), cli("verify", "demo")
    assert open_run("demo").table("eval_scores")["reward"] == scores


@pytest.mark.slow
def test_a_stored_run_resumes_where_it_died(stored, bare):
    before, sampled = snapshot("runs/demo/journal"), open_run("demo").table("samples").to_pylist()
    run = run_recipe("demo.yaml", overrides=stored["settings"])
    assert run.status()["state"] == "complete"
    assert snapshot("runs/demo/journal").items() > before.items()
    samples, steps = run.table("samples"), run.table("steps")["step"].to_pylist()
    assert (len(samples), samples.select(list(sampled[0])).to_pylist()[: len(sampled)]) == (3 * 8 * 4, sampled)
    assert steps == list(range(1, len(steps) + 1)), "the optimizer was not restored"
    assert len(prune(open_store("runs"), "demo", keep=0, dry_run=False).leftovers) == 1
    assert not any(verify(open_store("runs"), name).faults for name in ("demo", "branch"))


@pytest.mark.slow
def test_a_stored_run_can_be_branched_and_reported(stored, bare):
    moved = ["model=model", "data.sources.0.path=train.jsonl", "evaluate.sources.0.path=valid.jsonl"]
    run = rerun("branch", "3:blend", name="third", overrides=[*moved, "iterations=3"])
    assert (run.status()["state"], len(run.table("scores"))) == ("complete", 3 * 8 * 4)
    run.report("all.html", open_run("demo"), open_run("branch"))


@pytest.mark.parametrize("later", [{"kind": "opened", "format": FORMAT + 1}, {"kind": "not_invented_yet"}])
def test_a_run_that_a_later_version_has_written_is_refused_and_left_alone(stand_in_recipe, cli, later):
    run_recipe(stand_in_recipe, overrides=["iterations=1"])
    folder = open_store("runs") / "demo"
    folder.write(entry_key(len(Journal(folder).entries) + 1), sealed(json.dumps(later).encode()))
    before = snapshot("runs")
    for command in ("status", "verify", "prune", "export --to out", "rerun --from 1 --name other"):
        assert "Upgrade Ratchet." in cli(*command.split(), "demo", code=2).err
    assert "Upgrade Ratchet." in cli("run", stand_in_recipe, code=2).err
    assert snapshot("runs") == before


def test_no_flipped_bit_of_an_entry_goes_unnoticed():
    folder = open_store("run")
    Journal(folder).append(Skipped(iteration=1, reason="none"), "writer")
    [content] = folder.read([entry_key(1)])
    for bit in range(8 * len(content)):
        with pytest.raises(RatchetError, match="is damaged"):
            parse_entry(folder, 1, (int.from_bytes(content) ^ 1 << bit).to_bytes(len(content)))
