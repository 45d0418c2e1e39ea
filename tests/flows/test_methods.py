"""The shipped recipes and their options, on a tiny model."""

import runpy
from pathlib import Path

import pytest
import yaml

from ratchet import InputError, RatchetError, open_run, run_recipe
from ratchet.roles.trainer import SamplingTrainer
from ratchet.store.journal import Journal
from ratchet.store.location import open_store
from tests.support import models
from tests.support.data import write_rows
from tests.support.endpoint import endpoint
from tests.support.runs import weights

pytestmark = pytest.mark.usefixtures("bare")

DPO = ["select={method: pairs, pairing: all}", "train.loss=dpo", "train.batch_size=8"]
GRPO = ["select={method: groups}", "train.loss=grpo", "train.batch_size=16"]


def shipped(name, recipe, *overrides):
    """The shipped recipe's method, with the model, task and rate of the tiny one."""
    tiny = yaml.safe_load(recipe.read_text())
    task = [
        f"model={tiny['model']}",
        "device=cpu",
        "data.sources=[train.jsonl]",
        "data.system=null",
        "evaluate.sources=[valid.jsonl]",
        "evaluate.test=[]",
        "generate.max_new_tokens=6",
        "train.learning_rate=3e-3",
    ]
    anchored = [each.replace("sources=[", f"sources=[{recipe.parent}/") for each in task]
    return run_recipe(name, overrides=[*anchored, *overrides])


def updates(name="demo"):
    return [entry for entry in Journal(open_store("runs") / name).entries if entry.kind in ("updated", "trained")]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rejection-sampling", "rest-em", "iterative-dpo", "online-dpo", "group-dpo", "grpo"])
def test_a_shipped_recipe_teaches_the_tiny_model_its_task(recipe, name):
    status = shipped(name, recipe).status()
    assert (status["state"], status["baseline"]["reward"]) == ("complete", 0)
    assert status["iterations"][status["best"] - 1]["eval"]["reward"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["teacher-then-grpo", "distill"])
def test_a_shipped_recipe_with_a_teacher_teaches_the_tiny_model_its_task(recipe, tiny_model, name):
    teacher = f"teacher={{model: {models.save(models.guesser_of_2(tiny_model), Path('teacher').absolute())}}}"
    smaller = {
        "teacher-then-grpo": [
            "phases.warm.data.prompts_per_iteration=60",
            "phases.warm.train.learning_rate=3e-3",
            "phases.rl.iterations=1",
        ],
        "distill": ["iterations=2"],
    }
    shipped(name, recipe, teacher, *smaller[name])
    status = open_run(f"{name}.warm" if "grpo" in name else name).status()
    assert (status["baseline"]["reward"], status["iterations"][status["best"] - 1]["eval"]["reward"]) == (0, 1)


def test_judge_rejection_sampling_asks_only_about_right_answers_and_keeps_what_the_judge_prefers(recipe):
    with endpoint(lambda call: f"Hm. <score>0.{call.body['seed'] % 10}</score>") as (judge, calls):
        remote = [f"score.rewards.1.{key}={judge[key]}" for key in ("model", "url")]
        run = shipped("judge-rejection-sampling", recipe, *remote, "iterations=1")
    right = run.table("scores").to_pandas().query("response == '2'")
    assert len(calls) == len(right) > right.draw.nunique() and right.reasoning.str.contains("Hm.").all()
    assert run.table("examples")["reward"].to_pylist() == list(right.groupby("draw").reward.max())
    assert run.status()["iterations"][0]["eval"]["reward"] == 1


def test_conditional_sft_trains_on_each_answers_reward_and_then_asks_for_a_high_one(cli, recipe):
    run = shipped("conditional-sft", recipe, "iterations=2", "data.prompts_per_iteration=8")
    decode = models.tokenizer().decode
    examples = run.table("examples", 1).to_pylist()
    assert len(examples) == 32 and {row["reward"] for row in examples} == {0, 1}
    assert all(row["prompt"].endswith(f" <rm_score>: {row['reward']:.0f}.00") for row in examples)
    for table, iteration, asks in [("eval_scores", 0, 0), ("scores", 1, 0), ("eval_scores", 1, 1), ("scores", 2, 1)]:
        for row in run.table(table, iteration).to_pylist():
            assert decode(row["prompt_token_ids"]).count(" <rm_score>: 1.00<end>") == asks
            assert "rm_score" not in row["prompt"]
    trained_on = len(run.table("scores", 2)["prompt_token_ids"][0])  # all prompts with a reward are as long
    assert sum(run.table("steps", 1)["tokens"].to_pylist()) == sum(trained_on + row["num_tokens"] for row in examples)
    assert "'{prompt} <rm_score>: 1.00'" in cli("export", "conditional-sft", "--to", "out", "--iteration", 2).out


def test_each_step_and_iteration_is_recorded(recipe):
    run = run_recipe(recipe, overrides=[*GRPO, "train.grpo.kl_weight=0.1", "generate.temperature=0.8", "iterations=1"])
    first, *later = run.table("steps").to_pylist()
    assert first.keys() >= {"iteration", "step", "loss", "grad_norm", "learning_rate", "entropy"}
    assert first["kl"] < 1e-9 and first["clipped"] == 0
    assert all(step["kl"] > 1e-4 and step["sampler_gap"] < 1e-4 for step in later) and later[-1]["clipped"] > 0

    stages, scores = run.status()["iterations"][0]["stages"], run.table("scores").to_pandas()
    means = scores.groupby("draw").reward.mean()
    shares = {"all_right": means == 1, "all_wrong": means == 0, "mixed": means % 1 > 0}
    assert stages["score"]["groups"] == pytest.approx({kind: each.mean() for kind, each in shares.items()})
    assert stages["score"]["deviation"] == pytest.approx(scores.reward.std(ddof=0))
    assert stages["generate"]["length"] == pytest.approx(scores.num_tokens.mean())
    assert stages["select"]["rows"] == stages["train"]["rows"] == 4 * shares["mixed"].sum()


@pytest.mark.parametrize(("reference", "recorded"), [("start", [0, 0]), ("previous", [0, 1])])
@pytest.mark.slow
def test_the_dpo_reference_is_recorded_and_the_same_after_a_resume(recipe, monkeypatch, reference, recorded):
    overrides = [*DPO, f"train.reference={reference}", "train.learning_rate=3e-4", "train.snapshot_minutes=0"]
    unbroken = run_recipe(recipe, name="unbroken", overrides=overrides[:-1])
    assert [each["stages"]["train"]["reference"] for each in unbroken.status()["iterations"]] == recorded
    # An iteration's first step sees no margin exactly if it begins at its reference.
    margins = [abs(unbroken.table("steps", iteration)["margin"][0].as_py()) for iteration in (1, 2)]
    assert [margin < 1e-6 for margin in margins] == [True, reference == "previous"]

    step = SamplingTrainer.step

    def stop_in_the_second_iteration(trainer, index):
        if index == 1 and len(updates()) == 1:
            raise RatchetError("Stopped.")
        return step(trainer, index)

    with monkeypatch.context() as patch, pytest.raises(RatchetError, match="Stopped"):
        patch.setattr(SamplingTrainer, "step", stop_in_the_second_iteration)
        run_recipe(recipe, overrides=overrides)
    monkeypatch.delattr("ratchet.roles.trainer.Trainer.measure")
    assert weights(run_recipe(recipe, overrides=overrides)) == weights(unbroken)


def test_rest_em_trains_the_starting_model_on_all_examples_so_far(cli, recipe, tiny_model):
    run = run_recipe(recipe, overrides=["select.accumulate=true", "train.restart=true", "train.batch_size=64"])
    examples = run.table("examples").to_pylist()
    assert {row["weights_from"] for row in examples} == {0, 1}
    assert [(entry.steps, entry.rows) for entry in updates()] == [
        (1, len(run.table("examples", 1))),
        (1, len(examples)),
    ]
    write_rows("all.jsonl", [{"prompt": row["prompt"], "response": row["response"]} for row in examples])
    shown = cli("train", "all.jsonl", "--model", tiny_model, "-o", "out", "--set", "train.batch_size=64").out
    assert f"mean loss of {updates()[1].loss:.4f}" in shown


@pytest.mark.parametrize("method", [[], DPO, GRPO], ids=["sft", "dpo", "grpo"])
@pytest.mark.slow
def test_fixed_examples_join_each_iteration_in_turn(recipe, method):
    fixed = [
        {"prompt": f"Pick {n}", "response": "3", "chosen": "3", "rejected": "1"} for n in (200, 501, 502, 503, 504)
    ]
    useless = [{"response": " ", "chosen": ""}, {"finish_reason": "length", "chosen_finish_reason": "length"}]
    write_rows("fixed.jsonl", [*fixed, *(fixed[1] | each for each in useless)])
    overrides = [*method, "select.fixed=[fixed.jsonl]", "select.fixed_per_iteration=2", "train.learning_rate=1e-4"]
    run = run_recipe(recipe, overrides=overrides)
    assert set(run.table("fixed")["prompt"].to_pylist()) == {row["prompt"] for row in fixed[1:]}
    assert run.status()["sources"]["select.fixed.0"] == {
        "rows": 4,
        "dropped": {"in_evaluation": 1, "empty": 1, "cut_off": 1},
    }
    for stages in (each["stages"] for each in run.status()["iterations"]):
        assert stages["train"]["rows"] == (stages["select"]["pairs"] or stages["select"]["rows"]) + 2
    write_rows("fixed.jsonl", fixed[1:])
    with pytest.raises(InputError, match=r"select\.fixed\.0: .* has been edited"):
        run_recipe(recipe, overrides=overrides)


def test_rewards_are_normalized_over_the_iteration_and_not_the_shard(recipe):
    run = run_recipe(recipe, overrides=["score.normalize=true", "select={method: conditional}", "iterations=1"])
    raw = run.table("scores").to_pandas().reward
    assert run.table("examples")["reward"].to_pylist() == pytest.approx(list((raw - raw.mean()) / raw.std()))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["select.method=pairs"], "pairs needs the loss dpo, and sft needs the method best_of_n or conditional"),
        (["train.loss=grpo"], "best_of_n needs the loss sft, and grpo needs the method groups"),
        ([*GRPO, "generate.top_p=0.9"], "with generate.top_p tokens are drawn with others"),
        ([*GRPO, "generate.repetition_penalty=1.1"], "generate.repetition_penalty"),
        ([*DPO, "generate.n=1"], "generate.n to 2 or more"),
        ([*DPO, "select.fixed=[train.jsonl]"], "train.jsonl, line 1 has no 'chosen' column"),
        (["select.reward_template={prompt} is good"], "should hold {prompt} and {reward}"),
        (["select.refill={groups: 8, max_prompts: 4}"], "4 prompts cannot give 8 groups"),
        (["select.refill={groups: 8, order: 'order.py:first'}"], "asks for 'length'"),
    ],
)
def test_check_refuses_what_does_not_fit_and_says_what_does(cli, recipe, overrides, message):
    Path("order.py").write_text("def first(length): return length")
    assert message in cli("check", recipe, *(f"--set={each}" for each in overrides), code=2).err


def test_check_warns_of_settings_that_do_nothing(cli, recipe):
    overrides = [*GRPO, "select.top_k=2", "train.dpo.beta=1", "generate.top_p=0.9", "train.grpo.importance_cap=null"]
    shown = cli("check", recipe, *(f"--set={each}" for each in overrides)).out
    assert [line for line in shown.splitlines() if "ignored" in line] == [
        "Warning: select.top_k is ignored with the method groups.",
        "Warning: train.dpo is ignored with the loss grpo.",
    ]


@pytest.mark.parametrize(("reply", "reward"), [("4", 1), ("4 ", 0), ("4\n", 0), ("04", 0)])
def test_the_guessing_game_pays_only_for_a_reply_that_ends_after_its_digit(reply, reward):
    game = runpy.run_path(str(Path(__file__).parents[2] / "recipes" / "guess.py"))["Guess"]()
    game.reset(secret=4)
    assert game.step(reply)[1:] == (reward, True)
