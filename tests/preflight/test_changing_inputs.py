"""What a run has fingerprinted stays what it uses, and a refusal names a command that works."""

import shlex
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from ratchet import InputError, RatchetError, open_run, rerun, run_recipe
from ratchet.errors import TransientError
from ratchet.history import fingerprints
from ratchet.loop import driver
from ratchet.runtime.reward_worker import RewardWorker
from ratchet.runtime.workers import Workers
from ratchet.score.stage import score
from ratchet.store.journal import Journal
from ratchet.store.location import open_store
from tests.support import stand_in
from tests.support.data import sample, settings, write_rows
from tests.support.runs import weights

REWARD = "score.rewards=[{kind: python, function: r.py:reward}]"


@pytest.fixture
def reward_files():
    Path("parts").mkdir()
    Path("r.py").write_text(
        "import helper\ndef reward():\n    from parts import late\n    return helper.A + late.B + 1"
    )
    Path("helper.py").write_text("A = 10")
    Path("parts/late.py").write_text("from .deep import B")
    Path("parts/deep.py").write_text("B = 100")
    return {"r.py": "def reward(): return 4", "helper.py": "A = 20", "parts/deep.py": "B = 200"}


def test_a_reward_that_is_started_again_runs_the_code_that_it_began_with(reward_files):
    recipe = settings(REWARD)
    scorer = RewardWorker(recipe.score.rewards[0], recipe, {})
    scorer._worker.stop()  # as a time-out does
    for name, text in reward_files.items():
        Path(name).write_text(text)
    try:
        assert score([sample()], [scorer])[0].reward == 111
    finally:
        scorer.stop()


def test_a_reward_that_is_edited_while_the_run_starts_is_the_fingerprinted_one(recipe, bare, monkeypatch):
    def edit_first(workers, *arguments, prepare=Workers.prepare):
        Path("r.py").write_text("def reward(): return 4")
        prepare(workers, *arguments)

    Path("r.py").write_text("def reward(): return 1")
    monkeypatch.setattr(Workers, "prepare", edit_first)
    assert run_recipe(recipe, overrides=[REWARD, "iterations=1"]).status()["baseline"]["reward"] == 1


def test_an_edit_to_a_file_that_the_reward_imports_is_refused_on_a_resume(stand_in_recipe, reward_files):
    run_recipe(stand_in_recipe, overrides=[REWARD, "iterations=1"])
    Path("parts/deep.py").write_text("B = 200")
    with pytest.raises(InputError, match=r"deep\.py has been edited"):
        run_recipe(stand_in_recipe, overrides=[REWARD])


def test_resumes_and_reruns_keep_the_clock_of_the_first_start(stand_in_recipe, monkeypatch):
    class Tomorrow(datetime):
        @classmethod
        def now(cls, zone=None):
            return datetime.now(zone) + timedelta(days=1)

    clocks, start = [], stand_in.Launcher.__init__
    monkeypatch.setattr(stand_in.Launcher, "__init__", lambda *given: clocks.append(given[1]._clock) or start(*given))
    run_recipe(stand_in_recipe, overrides=["iterations=1"])
    monkeypatch.setattr(driver, "datetime", Tomorrow)
    run_recipe(stand_in_recipe)
    rerun("demo", "2", name="branch")
    assert clocks[0] is not None and clocks == clocks[:1] * 3


@pytest.mark.parametrize(
    ("change", "start"),
    [([], "3:blend"), (["--set=train.learning_rate=0.5"], "3:blend"), (["--set=iterations=4"], "3:blend")],
)
def test_after_a_row_is_appended_the_refusal_names_a_rerun_that_redoes_nothing(stand_in_recipe, cli, change, start):
    before = run_recipe(stand_in_recipe, store="other place").status()["iterations"]
    with Path("train.jsonl").open("a") as file:
        file.write('{"prompt": "Pick 7", "answer": "2"}\n')
    command = shlex.split(cli("run", stand_in_recipe, "--store", "other place", *change, code=2).err.splitlines()[-1])
    assert command[command.index("--from") + 1] == start
    cli(*command[1:])
    branch = open_run(command[command.index("--name") + 1], "other place")
    assert branch.status()["iterations"][:2] == before and len(branch.status()["iterations"]) > 2
    rate = Journal(open_store("other place") / branch.status()["run"]).entries[0].recipe["train"]["learning_rate"]
    assert rate == (0.5 if "learning_rate" in str(change) else 3e-3)


def test_under_newer_rules_best_is_scored_again_before_the_next_verdict(stand_in_recipe, monkeypatch, caplog):
    def strictly(workers, samples, rewards):
        return [stand_in.replace(each, reward=float(each.source == "train")) for each in samples]

    overrides = [*stand_in.BEST_THIRD_OF_FIVE, "score.rewards=[{kind: math}]", "evaluate.test=[test.jsonl]"]
    with monkeypatch.context() as patch:
        patch.setattr(fingerprints, "GRADING_RULES", {})
        before = run_recipe(stand_in_recipe, overrides=[*overrides, "iterations=4"])
    assert before.status()["best"] == 3
    monkeypatch.setattr(stand_in.Scorer, "score", strictly)
    run = run_recipe(stand_in_recipe, overrides=overrides)
    status = run.status()
    assert "rules have changed" in caplog.text
    assert (status["best"], status["iterations"][4]["gate"]["gain"], status["outdated"]) == (0, 0, [1, 2, 4])
    assert status["test"]["baseline"]["reward"] == 0
    assert run.table("eval_samples", 3) == before.table("eval_samples", 3)
    assert set(run.table("eval_scores", 3)["reward"].to_pylist()) == {0}

    # At this point the parent's best was one that it has not scored again.
    branch = rerun("demo", "3:blend", name="branch", overrides=["iterations=3"]).status()
    assert (branch["best"], branch["iterations"][2]["gate"]["gain"]) == (0, 0)


@pytest.mark.parametrize("why", ["select.min_reward=5", "cut_off"])
def test_fixed_rows_are_trained_on_when_no_sample_is(stand_in_recipe, monkeypatch, caplog, why):
    def cut_off(*arguments, sample=stand_in.Sampler.sample):
        for outcome in sample(*arguments):
            ends = [stand_in.replace(each, finish_reason="length" if each.k else "stop") for each in outcome.kept]
            yield stand_in.replace(outcome, kept=ends)

    given, begin = [], stand_in.Trainer.begin
    monkeypatch.setattr(stand_in.Trainer, "begin", lambda *each: given.append(each[1]) or begin(*each))
    if why == "cut_off":
        monkeypatch.setattr(stand_in.Sampler, "sample", cut_off)
    write_rows("fixed.jsonl", [{"prompt": f"Say {number}", "response": "2"} for number in range(7)])
    overrides = ["select={fixed: [fixed.jsonl], fixed_per_iteration: 3, accumulate: true, max_cut_off: 0.5}"]
    run = run_recipe(stand_in_recipe, overrides=[*overrides, *([] if why == "cut_off" else [why])])
    assert [[each.source for each in batch] for batch in given] == [["fixed"] * 3] * 2
    assert run.status()["state"] == "complete" and "select.fixed alone" in caplog.text
    assert not run.samples(kept=True).read_all()["trained_in"].drop_null()


def test_stored_log_probs_that_no_longer_fit_are_measured_again_before_the_first_step(stand_in_recipe, monkeypatch):
    def stop_at_a_snapshot(journal, entry, writer, append=Journal.append):
        append(journal, entry, writer)
        if entry.kind == "snapshot":
            raise RatchetError("Stopped.")

    overrides = ["iterations=1", "select={method: pairs}", "train={loss: dpo, batch_size: 2, snapshot_minutes: 0}"]
    with monkeypatch.context() as patch, pytest.raises(RatchetError, match="Stopped"):
        patch.setattr(Journal, "append", stop_at_a_snapshot)
        patch.setattr(stand_in.Trainer, "measure", lambda *_, **__: [{"old": [], "reference": None}])
        run_recipe(stand_in_recipe, overrides=overrides)
    recall = stand_in.Trainer.recall
    monkeypatch.setattr(stand_in.Trainer, "recall", lambda *given: bool(given[2][0]["old"]) and recall(*given))
    with pytest.raises(TransientError):  # Prefect would try the stage again
        run_recipe(stand_in_recipe, overrides=overrides)
    resumed, unbroken = (run_recipe(stand_in_recipe, name=name, overrides=overrides) for name in ("demo", "unbroken"))
    assert weights(resumed) == weights(unbroken)
