"""`train.loss: distill` in a run: the student moves to its teacher, whose log-probs are computed once."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from ratchet import InputError, RatchetError, load_recipe, open_run, rerun, run_recipe
from ratchet.calls import to_calls
from ratchet.preflight.fit import phases_of
from ratchet.records import Call
from ratchet.roles.teacher_scorer import TeacherScorer
from tests.support import models
from tests.support.data import flip_a_bit
from tests.support.distilling import one_by_one
from tests.support.episodes import PLAYS_PICKS, write_picks
from tests.support.runs import stop_after_each_commit, weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("bare")]


@pytest.fixture(scope="module")
def teacher(tiny_model, tmp_path_factory):
    return models.save(models.guesser_of_2(tiny_model), tmp_path_factory.mktemp("teacher"))


@pytest.fixture
def distill(teacher):
    return [f"teacher={{model: {teacher}}}", "select={}", "train={loss: distill, learning_rate: 2e-3, batch_size: 24}"]


@pytest.fixture
def asked(monkeypatch):
    """How many responses each call gave the teacher."""
    sizes, logprobs = [], TeacherScorer.logprobs
    monkeypatch.setattr(TeacherScorer, "logprobs", lambda self, some: sizes.append(len(some)) or logprobs(self, some))
    return sizes


def directly(folder, row):
    calls = [(row["prompt_token_ids"], row["token_ids"])]
    return one_by_one(AutoModelForCausalLM.from_pretrained(folder), calls).tolist()


def test_the_student_learns_from_the_teacher_alone_and_the_gate_measures_their_divergence(
    recipe, distill, teacher, cli
):
    run = run_recipe(recipe, overrides=[*distill, "score={}", "iterations=3", "evaluate.n=16", "evaluate.gate='off'"])
    status = run.status()
    start, last = status["baseline"], status["iterations"][-1]["eval"]
    assert (status["measure"], start["reward"]) == ("loss", None)
    assert last["loss"] < start["loss"] / 2
    assert [each["stages"]["select"]["rows"] for each in status["iterations"]] == [48] * 3

    for row in run.table("examples", 1).to_pylist()[:4]:
        assert row["teacher_logprobs"] == pytest.approx(directly(teacher, row), abs=1e-5)
    row = run.table("eval_scores", 0).to_pylist()[0]
    assert row["loss"] == pytest.approx(
        (sum(row["logprobs"]) - sum(directly(teacher, row))) / row["num_tokens"], abs=1e-5
    )

    assert "divergence from the teacher" in cli("status", "demo").out
    cli("samples", "demo")
    cli("report", "demo", "-o", "demo.html")
    cli("export", "demo", "--to", "best")
    assert f"distilled from {teacher.name}" in Path("best/README.md").read_text()


def test_beside_a_reward_tied_groups_are_kept_with_no_advantage(recipe, distill, asked):
    run = run_recipe(recipe, overrides=[*distill, "select={method: groups}", "iterations=1"])
    rows = run.table("examples").to_pylist()
    rewards = {draw: {row["reward"] for row in rows if row["draw"] == draw} for draw in range(12)}
    assert {len(each) for each in rewards.values()} == {1, 2}
    assert [row["advantage"] == 0 for row in rows] == [len(rewards[row["draw"]]) == 1 for row in rows]
    assert (len(rows), sum(asked), run.status()["measure"]) == (48, 48, "reward")


def test_in_episodes_the_teacher_sees_what_each_call_saw(recipe, distill, teacher):
    write_picks()
    run = run_recipe(recipe, overrides=[*distill, *PLAYS_PICKS[:2], "iterations=1", "data.prompts_per_iteration=2"])
    row, model = run.table("examples").to_pylist()[0], AutoModelForCausalLM.from_pretrained(teacher)
    calls = list(to_calls(row["prompt_token_ids"], row["token_ids"], [Call(**each) for each in row["calls"]]))
    assert (len(calls), row["teacher_logprobs"]) == (3, pytest.approx(one_by_one(model, calls).tolist(), abs=1e-5))


def test_no_log_prob_is_computed_twice_in_resumes_or_reruns(recipe, distill, asked, monkeypatch, cli):
    overrides = [*distill, "data.prompts_per_iteration=8", "checkpoint_every=2", "generate.shard_size=48"]
    unbroken = run_recipe(recipe, name="unbroken", overrides=overrides)
    rerun("unbroken", "1:select", name="slower", overrides=["train.learning_rate=1e-4", "iterations=1"])
    assert sum(asked) == 64

    flip_a_bit(next(Path("runs/unbroken/iterations/0002/score/scores").iterdir()))
    cli("repair", "unbroken")
    assert None not in open_run("unbroken").table("scores")["teacher_logprobs"].to_pylist()

    asked.clear()
    stop_after_each_commit(monkeypatch)
    for _ in range(40):
        try:
            resumed = run_recipe(recipe, overrides=overrides)
            break
        except RatchetError as error:
            assert str(error) == "Stopped."
    assert (sum(asked), weights(resumed)) == (64, weights(unbroken))


def test_a_rerun_that_turns_to_distilling_must_score_again(recipe, distill):
    run_recipe(recipe, overrides=[*distill, "select={method: groups}", "train.loss=grpo", "iterations=1"])
    with pytest.raises(InputError, match=r"teacher: is now in use\nUndo them, or start from 1:score"):
        rerun("demo", "1:train", name="late", overrides=["train.loss=distill"])
    figures = rerun("demo", "1:score", name="taught", overrides=["train.loss=distill"]).status()["iterations"][0]
    assert figures["stages"]["train"]["figures"]["teacher_kl"] > 0


def test_responses_beyond_the_teachers_context_are_dropped_by_name(recipe, distill, teacher):
    config = Path(shutil.copytree(teacher, "short"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 8}))
    with pytest.raises(RatchetError, match=r"teacher_too_long.*longer context"):
        run_recipe(recipe, overrides=[*distill, "teacher.model=./short", "iterations=1"])


def test_check_refuses_another_vocabulary_and_takes_a_padded_one(recipe, distill, cli):
    options = [f"--set={each}" for each in distill]
    models.save(models.random_model(vocab_size=320), "padded")
    assert "ready to run" in cli("check", recipe, *options, "--set=teacher.model=./padded").out

    models.with_ids_swapped(Path("padded"))
    error = " ".join(cli("check", recipe, *options, "--set=teacher.model=./padded", code=2).err.split())
    assert "another vocabulary" in error
    assert "'1' to the student and '2' to the teacher" in error


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["teacher=null"], "train.loss distill needs a teacher"),
        (["select={method: pairs}"], "distill trains on advantages"),
        (["select={method: groups}", "score={}"], "groups needs score.rewards"),
        (["select={refill: {groups: 2}}"], "Remove select.refill"),
        (["select={accumulate: true}"], "Remove select.accumulate"),
        (["generate.temperature=0"], "temperature above 0"),
        (["generate.top_k=5"], "divides by the sampler's probabilities"),
        (["score={}", "evaluate.temperature=0"], "Remove evaluate.temperature"),
        (["score={}", "train.loss=sft"], "needs score.rewards"),
    ],
)
def test_what_cannot_be_right_is_refused(recipe, distill, overrides, message):
    with pytest.raises(InputError, match=message):
        load_recipe(recipe, [*distill, *overrides])


def test_a_phase_that_distils_keeps_the_held_out_prompts_and_drops_what_it_cannot_use(recipe, teacher):
    phases = "phases=[{name: near, score: {rewards: []}, train: {loss: distill}}]"
    [phase] = phases_of(load_recipe(recipe, [f"teacher.model={teacher}", "select.accumulate=true", phases]), "demo")
    assert set(phase.dropped) == {"select.min_reward", "select.accumulate"}


def test_the_train_command_has_no_teacher(tiny_model, cli):
    Path("rows.jsonl").write_text('{"prompt": "Pick 100", "response": "2", "advantage": 1}\n')
    assert (
        "only in a run"
        in cli("train", "rows.jsonl", "--model", tiny_model, "-o", "out", "--set=train.loss=distill", code=2).err
    )
