"""Jobs with phases, through the real loop and store."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from ratchet import InputError, Job, RatchetError, load_recipe, open_run, rerun, run_recipe
from ratchet.cli import show_job
from ratchet.flows import loop
from ratchet.loop import driver
from ratchet.records import Assessed, Outcome
from ratchet.store import heartbeat
from ratchet.store.journal import Journal
from tests.support import stand_in
from tests.support.data import snapshot, write_rows
from tests.support.phases import hashes, with_phases
from tests.support.processes import wait_for
from tests.support.runs import weights

WARM = {"name": "warm", "iterations": 3, "evaluate": {"gate": "off"}, "data": {"prompts_per_iteration": 4}}
RL = {"name": "rl", "select": {"method": "groups"}, "train": {"loss": "grpo"}}
ROOT = Path(__file__).resolve().parents[2]

# The command, killed when the named work is uploaded and not yet committed. With `bare` it imports torch only once.
KILLED_AT = """
import os, signal, sys, types
import pytest
from ratchet.cli import main
from ratchet.store.journal import Journal
from tests.conftest import bare, inline

append, point, patch = Journal.append, sys.argv.pop(1), pytest.MonkeyPatch()
bare.__wrapped__(inline.__wrapped__(patch, types.SimpleNamespace(fixturenames=["bare"])), patch)

def append_or_die(journal, entry, writer):
    what = f"{entry.table} {entry.start}" if entry.kind == "shard" else entry.kind
    if f"{journal.folder.name} {getattr(entry, 'iteration', None)} {what}" == point:
        os.kill(os.getpid(), signal.SIGKILL)
    append(journal, entry, writer)

Journal.append = append_or_die
main()
"""


@pytest.fixture
def job(stand_in_recipe):
    """The best of `warm` is its third iteration."""
    return with_phases(stand_in_recipe, WARM, RL)


def prompts(run, table):
    return set(run.table(table)["prompt"].to_pylist())


def test_a_job_is_a_chain_of_ordinary_runs(job, stand_in_recipe):
    done = run_recipe(load_recipe(job))
    assert isinstance(done, Job) and done.status()["state"] == "complete"
    warm = run_recipe(stand_in_recipe, name="a", overrides=[*stand_in.BEST_THIRD_OF_FIVE, "iterations=3"])
    rl = run_recipe(stand_in_recipe, name="b", overrides=["model=run:a", "select={method: groups}", "train.loss=grpo"])
    assert hashes("job") == {"warm": weights(warm), "rl": weights(rl)}
    assert weights(open_run("job.rl")) == weights(done.phases["rl"])
    before = snapshot("runs")
    run_recipe(load_recipe(job))
    assert snapshot("runs") == before


@pytest.mark.slow
def test_stopped_after_each_commit_a_job_ends_with_the_unbroken_jobs_hashes(stand_in_recipe, monkeypatch):
    guarded = RL | {"iterations": 1, "evaluate": {"n": 2, "guards": [{"source": "valid", "max_drop": 1}]}}
    job, append = with_phases(stand_in_recipe, WARM | {"iterations": 1}, guarded), Journal.append
    run_recipe(job, name="unbroken")

    def stop(journal, entry, writer):
        append(journal, entry, writer)
        if entry.kind != "opened":
            raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "append", stop)
    for _ in range(200):
        try:
            run_recipe(job)
            break
        except KeyboardInterrupt:
            pass
    assert open_run("job").status()["state"] == "complete"
    assert hashes("job") == hashes("unbroken")


@pytest.mark.slow
def test_killed_in_each_phase_a_job_ends_with_the_unbroken_jobs_hashes(recipe, bare):
    rows = [{"prompt": f"Pick {number}", "chosen": "2", "rejected": "3"} for number in range(400, 412)]
    write_rows("pairs.jsonl", rows)
    write_rows("answers.jsonl", [{"prompt": row["prompt"], "response": "2"} for row in rows])
    gently = {"learning_rate": 3e-4}
    on_data = {"generate": {"by": "data"}, "data": {"rows_per_iteration": 6}}
    job = with_phases(
        recipe,
        on_data | {"name": "sft", "data": on_data["data"] | {"sources": ["answers.jsonl"]}, "train": gently},
        on_data | {"name": "rm", "data": on_data["data"] | {"sources": ["pairs.jsonl"]}, "train": {"loss": "reward"}},
        {"name": "taught", "generate": {"by": "teacher"}, "teacher": {"model": "run:job.sft@2"}, "train": gently},
        {
            "name": "rl",
            "score": {"rewards": [{"kind": "model", "model": "run:job.rm@2"}]},
            "select": {"method": "groups"},
            "train": gently | {"loss": "grpo", "batch_size": 16},
        },
        iterations=1,
    )
    for point in ("job.sft 2 trained", "job.rm 1 evaluated", "job.taught 1 samples 4", "job.rl 1 trained"):
        command = [sys.executable, "-c", KILLED_AT, point, "run", job]
        killed = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
        assert killed.returncode == -signal.SIGKILL, killed.stderr
        status = open_run("job").status()
        assert (status["state"], f"'{point.split()[0][4:]}'" in status["message"]) == ("interrupted", True)
    run_recipe(job)
    run_recipe(job, name="unbroken")
    assert hashes("job") == hashes("unbroken")
    assert len({each for phase in hashes("job").values() for each in phase} - {None}) == 6


def test_a_mistake_in_the_last_phase_is_found_before_the_first_starts(stand_in_recipe):
    for mistake, message in [({"data": {"sources": ["no.jsonl"]}}, "no.jsonl"), ({"model": "run:no"}, "no run 'no'")]:
        with pytest.raises(InputError, match=f"In the phase 'rl': .*{message}"):
            run_recipe(with_phases(stand_in_recipe, WARM, RL | mistake))
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_job_and_a_run_cannot_share_a_name(job, stand_in_recipe):
    for name in ("plain", "taken.rl"):
        run_recipe(stand_in_recipe, name=name, overrides=["iterations=1"])
    run_recipe(job)
    for recipe, name in [(job, "plain"), (job, "taken"), (stand_in_recipe, "job")]:
        with pytest.raises(InputError, match="Give another --name"):
            run_recipe(recipe, name=name)


@pytest.mark.slow
def test_a_later_phase_can_be_extended_added_or_renamed_and_no_earlier_one_is_redone(job, stand_in_recipe):
    run_recipe(job)
    before = snapshot("runs/job.warm")
    run_recipe(with_phases(stand_in_recipe, WARM, RL | {"iterations": 3}, RL | {"name": "more"}))
    assert list(map(len, hashes("job").values())) == [3, 3, 2]
    run_recipe(with_phases(stand_in_recipe, WARM, RL | {"name": "rl2", "seed": 1}))
    assert list(hashes("job")) == ["warm", "rl2"] and snapshot("runs/job.warm") == before


@pytest.mark.slow
def test_an_edited_phase_that_has_begun_is_refused_with_a_rerun_that_works(job, cli):
    run_recipe(job)
    edits = "--set=phases.rl.train.learning_rate=0.5", "--set=phases.rl.iterations=3"
    refusal = cli("run", job, *edits, code=2).err
    assert "The phase 'rl' has begun" in refusal and "train.learning_rate: was 0.003, is now 0.5" in refusal
    cli(*shlex.split(refusal.splitlines()[-1])[1:])
    old, new = hashes("job"), hashes("job-from-rl")
    assert (new["warm"], new["rl"][:2], len(new["rl"])) == (old["warm"], old["rl"], 3)
    assert not Path("runs/job-from-rl.warm").exists()
    assert "complete" in cli("run", job, *edits, "--name=job-from-rl").out


@pytest.mark.slow
def test_an_earlier_phase_is_not_extended_in_vain(job, stand_in_recipe):
    run_recipe(job, overrides=["phases.warm.iterations=2"])
    with pytest.raises(InputError, match="'rl' has begun, so it cannot build on more work in the phase 'warm'"):
        run_recipe(job)
    renamed = run_recipe(with_phases(stand_in_recipe, WARM, RL | {"name": "rl2"})).status()
    assert renamed["phases"][1]["references"][0]["iteration"] == 3
    [warning, *_] = [
        each for each in run_recipe(with_phases(stand_in_recipe, WARM, RL)).status()["warnings"] if "stays" in each
    ]
    assert "whose best is now iteration 3" in warning


@pytest.mark.slow
def test_a_rerun_from_a_phase_does_it_and_the_later_ones_afresh(stand_in_recipe):
    last = {"name": "last", "iterations": 1, "select": {"fixed": ["run:job.warm"]}}
    run_recipe(with_phases(stand_in_recipe, WARM, RL, last), name="first")
    same = rerun("first", "rl", name="same")
    assert [each.name for each in same.phases.values()] == ["first.warm", "same.rl", "same.last"]
    assert hashes("same") == hashes("first")
    rerun("same", "rl:2:train", name="other", overrides=["phases.rl.train.learning_rate=0.5"])
    assert [ours == theirs for ours, theirs in zip(hashes("other")["rl"], hashes("first")["rl"], strict=True)] == [1, 0]
    for start, overrides, message in [
        ("2:select", [], "takes a phase, or PHASE:N:STAGE"),
        ("rl", ["seed=1"], "The phase 'warm' has begun"),
        ("rl", ["phases.warm.iterations=4"], "of another job"),
    ]:
        with pytest.raises(InputError, match=message):
            rerun("first", start, name="refused", overrides=overrides)
    with pytest.raises(InputError, match="not this rerun"):
        rerun("first", "last", name="same")


def test_ticks_carry_a_job_across_its_phases(job):
    seen = []
    for recipe in (str(job), "", ""):
        assert loop.advance("job", 2, recipe) is None
        seen.append([len(each) for each in hashes("job").values()])
    assert seen == [[2, 0], [3, 1], [3, 2]]
    assert loop.advance("job").name == "NothingToDo"


@pytest.mark.slow
def test_every_phases_held_out_prompts_stay_out_of_all_training(stand_in_recipe):
    for name, number in {"early": 0, "late": 1}.items():
        write_rows(f"{name}.jsonl", [{"prompt": f"Pick {number}", "answer": "2"}])
    early, late = (
        {"name": "a", "evaluate": {"test": ["early.jsonl"]}},
        {"name": "b", "evaluate": {"sources": ["late.jsonl"]}},
    )
    job = run_recipe(with_phases(stand_in_recipe, early, late))
    for run in [*job.phases.values(), rerun("job.a", "1", name="alone")]:
        assert prompts(run, "prompts") == {"Pick 2", "Pick 3", "Pick 4"}
    write_rows("seen.jsonl", [{"prompt": "Pick 2", "answer": "2"}])
    with pytest.raises(
        InputError, match=r"In the phase 'c': The held-out prompts include train:2, which the run 'job.a'"
    ):
        run_recipe(with_phases(stand_in_recipe, early, late, {"name": "c", "evaluate": {"sources": ["seen.jsonl"]}}))


@pytest.mark.parametrize(("evaluate", "helpers"), [({}, []), ({"n": 2}, ["job.b.start"])])
def test_guards_compare_with_the_jobs_starting_model(stand_in_recipe, monkeypatch, evaluate, helpers):
    """Each phase loses less than the guard allows, and the two together lose more."""
    write_rows("valid.jsonl", [{"prompt": f"Pick {number}", "answer": "2"} for number in range(10, 14)])
    levels = {stand_in.START: 0}

    def sample(sampler, shards, *arguments):
        level = levels.setdefault(sampler.weights or sampler._launcher.read(sampler._model), len(levels))
        for outcome in original(sampler, shards, *arguments):
            yield Outcome([each if each.source == "train" else at_level(each, level) for each in outcome.kept])

    def at_level(each, level):
        is_right = each.draw >= level if each.source == "valid" else each.draw - 4 < 2 * level
        return replace(each, response="right" if is_right else "wrong")

    original = stand_in.Sampler.sample
    monkeypatch.setattr(stand_in.Sampler, "sample", sample)
    write_rows("task.jsonl", [{"prompt": f"Pick {number}", "answer": "2"} for number in range(20, 24)])
    guarded = {"sources": ["valid.jsonl", "task.jsonl"], "guards": [{"source": "valid", "max_drop": 0.3}]}
    phases = {"name": "a"}, {"name": "b", "evaluate": evaluate}
    a, b = run_recipe(with_phases(stand_in_recipe, *phases, iterations=1, evaluate=guarded)).status()["phases"]
    assert (a["best"], b["best"]) == (1, 0)
    assert b["iterations"][0]["gate"]["broken_guards"] == [{"source": "valid", "drop": 0.5, "max_drop": 0.3}]
    assert [path.name for path in Path("runs").glob("*.start")] == helpers


def test_a_job_is_running_between_its_phases(job, monkeypatch):
    def start_workers(recipe, *arguments):
        if recipe.name == "job.rl":
            wait_for(lambda: open_run("job").status()["state"] == "running", seconds=10)
            raise KeyboardInterrupt
        return original(recipe, *arguments)

    original = driver.start_workers
    monkeypatch.setattr(driver, "start_workers", start_workers)
    monkeypatch.setattr(heartbeat, "SECONDS_BETWEEN_BEATS", 0.05)
    with pytest.raises(KeyboardInterrupt):
        run_recipe(job)
    assert open_run("job").status()["state"] == "interrupted"


def test_a_stalled_phase_stops_the_job(stand_in_recipe):
    job = with_phases(stand_in_recipe, {"name": "a", "select": {"min_reward": 2}}, RL)
    for _ in range(2):
        with pytest.raises(RatchetError, match=r"'job.a' has stalled, which stops the job"):
            run_recipe(job)
    status = open_run("job").status()
    assert [status["state"], *(each["state"] for each in status["phases"])] == ["stalled", "stalled", "pending"]
    assert loop.advance("job").name == "NothingToDo"


def test_a_phase_whose_best_is_its_start_is_passed_over_with_a_warning(stand_in_recipe, cli):
    idle = {"name": "idle", "iterations": 1, "evaluate": {"gate": "proven"}}
    shown = cli("run", with_phases(stand_in_recipe, WARM, idle))
    assert all("phase 'idle' is the one that it started from" in text for text in (shown.out, shown.err))
    assert "the model of iteration 3 of job.warm" in cli("export", "job", "--to", "best").out
    assert Path("best/weights").read_text() == hashes("job")["warm"][2]
    assert (
        run_recipe(stand_in_recipe, overrides=["model=run:job"]).lineage()["model"]["digest"]
        == hashes("job")["warm"][2]
    )


@pytest.mark.slow
def test_commands_take_a_job_or_say_which_runs_it_has(job, cli):
    cli("run", job)
    assert re.search(r"job +complete +2/2 phases", cli("status").out)
    assert re.search(r"rl +job.rl +complete +job.warm@3 +2/2", cli("status", "job").out)
    assert json.loads(cli("status", "job", "--json").out) == open_run("job").status()
    assert [each["run"] for each in json.loads(cli("status", "--json").out)] == ["job", "job.rl", "job.warm"]
    for command in (["samples"], ["lineage"], ["verify"], ["repair"], ["prune"], ["report", "-o", "a.html", "job.rl"]):
        assert "Name one of its runs: job.warm, job.rl." in cli(*command, "job", code=2).err
    Path("runs/job/job.json").write_text("{}")
    assert "It holds no work" in cli("status", "job", code=1).err


@pytest.mark.slow
def test_one_report_and_one_card_cover_the_chain(job, cli):
    cli("run", job)
    cli("report", "job", "-o", "job.html")
    page = Path("job.html").read_text()
    ids = re.findall(r' id="([^"]+)"', page)
    assert "a phase's best" in page  # they measure alike, and so share a chart
    assert page.count("<html") == 1 and len(ids) == len(set(ids))
    assert {"job.warm", "job.rl", "job.rl-training"} <= set(re.findall(r'href="#([^"]+)"', page)) <= set(ids)
    cli("export", "job.rl", "--iteration", "1", "--to", "model-1")
    card = Path("model-1/README.md").read_text()
    assert "| job.warm | iteration 3 | the start of job.rl | its own responses, scored by regex, with the sft" in card
    assert "### job.warm" in card and "base_model" not in card and str(Path.cwd()) not in card + page


@pytest.mark.slow
def test_check_shows_each_phase_as_resolved_before_any_model_is_trained(recipe, bare, cli):
    write_rows("pairs.jsonl", [{"prompt": f"Pick {n}", "chosen": "2", "rejected": "3"} for n in range(400, 420)])
    rm = {"name": "rm", "generate": {"by": "data"}, "data": {"sources": ["pairs.jsonl"]}, "train": {"loss": "reward"}}
    rl = RL | {"score": {"rewards": [{"kind": "model", "model": "run:job.rm"}]}}
    again = {"name": "again", "generate": {"by": "data"}, "data": {"sources": ["run:job.rl"]}}
    shown = cli("check", with_phases(recipe, {"name": "warm"}, rm, rl, again), "--name", "j").out
    assert re.findall(r"the run (\S+):\n\n  model: (\S+)", shown)[1:] == [
        ("j.rm", "run:j.warm"),
        ("j.rl", "run:j.warm"),
        ("j.again", "run:j.rl"),
    ]
    assert "It does not inherit score.rewards" in shown and "has yet to make its data" in shown
    assert shown.endswith("The recipe is ready to run.\n") and not Path("runs").exists()
    wrong = with_phases(recipe, {"name": "warm"}, RL | {"evaluate": {"guards": [{"source": "x", "max_drop": 0}]}})
    for command in ("check", "run"):
        assert "In the phase 'rl': A guard names 'x'" in cli(command, wrong, code=2).err
    assert not Path("runs").exists()


def test_retention_keeps_a_checkpoint_that_a_later_phase_names(stand_in_recipe):
    job = with_phases(stand_in_recipe, WARM, RL | {"model": "run:job.warm@1"}, keep_checkpoints=1)
    assert run_recipe(job).status()["phases"][1]["references"][0]["iteration"] == 1


def test_a_job_whose_best_is_worse_than_its_start_says_so_and_exports_it_only_by_number(
    stand_in_recipe, monkeypatch, capsys
):
    """The first phase lowers a loss, and with it the reward that the second guards."""

    def sample(sampler, *arguments):
        is_start = (sampler.weights or sampler._launcher.read(sampler._model)) == stand_in.START
        for outcome in original(sampler, *arguments):
            yield Outcome([replace(each, response=said(each, is_start)) for each in outcome.kept])

    def said(each, is_start):
        return "right" if is_start or each.source == "train" else "wrong"

    def assess(trainer, samples, at_start):
        return [Assessed(each.place, None, 1.0 + at_start, 1) for each in samples]

    original = stand_in.Sampler.sample
    monkeypatch.setattr(stand_in.Sampler, "sample", sample)
    monkeypatch.setattr(stand_in.Trainer, "assess", assess)
    guarded = {"sources": ["valid.jsonl"], "guards": [{"source": "valid", "max_drop": 0.3}]}
    phases = {"name": "sft", "generate": {"by": "data"}}, {"name": "b"}
    status = run_recipe(with_phases(stand_in_recipe, *phases, iterations=1, evaluate=guarded)).status()
    assert status["best"]["phase"] == "sft"
    _, worse, guard = status["warnings"]
    assert "worse than the one that it started from" in worse and "1.000 to 0.000" in worse
    assert "breaks the guard on 'valid'" in guard
    with pytest.raises(InputError, match=r"worse than .* breaks the guard .* --iteration 1"):
        open_run("job").export("out")
    assert not Path("out").exists()
    assert open_run("job").export("out", iteration=1) == status["best"]["iteration"]
    show_job.next_step(status, None)
    open_run("job").report("job.html")
    for text in (capsys.readouterr().out, re.sub("<[^>]*>", "", Path("job.html").read_text())):
        assert "To export it all the same: ratchet export job --iteration 1 --to job-best" in text


def test_a_job_that_improved_nothing_is_not_offered_for_export(capsys):
    phases = [{"best": 0}, {"state": "pending"}]
    show_job.next_step({"run": "job", "best": {"iteration": 0, "setbacks": []}, "phases": phases}, None)
    assert capsys.readouterr().out == "\nTo see why: ratchet report job -o job.html\n"
