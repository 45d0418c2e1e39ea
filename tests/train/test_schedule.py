import pytest
import torch
import transformers

from ratchet import InputError, RatchetError, load_recipe, open_run, rerun, run_recipe
from ratchet.history.gate import Gate
from ratchet.models.locate import locate_model
from ratchet.preflight.unused import unused_settings
from ratchet.recipe.train import Train
from ratchet.roles.trainer import Trainer
from ratchet.train.schedule import Schedule
from tests.support import models
from tests.support.data import sample, settings
from tests.support.runs import stop_after_each_commit, weights

ROWS = [sample("1", number) for number in range(5)]
# Each iteration takes two steps.
LINEAR = [
    "data.prompts_per_iteration=4",
    "select={min_reward: 0, top_k: 1}",
    "evaluate.gate='off'",
    "train={schedule: linear, total_steps: 7, learning_rate: 7e-5, batch_size: 2}",
]


def rates(run):
    """In units of the last step's."""
    return [round(rate / 1e-5, 6) for rate in run.table("steps")["learning_rate"].to_pylist()]


@pytest.fixture
def trainer(tmp_path):
    start = locate_model(str(models.save(models.random_model(), tmp_path / "start")))
    return lambda **train: Trainer(settings(device="cpu", train={"batch_size": 1} | train), start, tmp_path)


@pytest.mark.parametrize("warmup", [0, 1, 5])
@pytest.mark.parametrize("kind", ["linear", "cosine"])
def test_the_rates_are_those_of_transformers_but_for_its_step_at_rate_0(kind, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    [factor] = transformers.get_scheduler(kind, optimizer, warmup, 20).lr_lambdas
    theirs = [0.3 * factor(taken) for taken in range(20)]
    schedule = Schedule.of_stage(Train(schedule=kind, learning_rate=0.3, warmup_steps=warmup), 20, 0, 0)
    ours = [schedule.rate(step) for step in range(1, 21)]
    assert ours == pytest.approx(theirs[1 : warmup + 1] + theirs[warmup:], abs=1e-12)
    assert min(ours) > 0


def test_without_a_total_the_schedule_is_over_the_examples_given(trainer):
    own = trainer(schedule="linear", learning_rate=0.01, epochs=2)
    steps = [own.step(index) for index in range(own.begin(ROWS, 0, 0).steps)]
    assert [step.learning_rate for step in steps] == pytest.approx([0.001 * left for left in range(10, 0, -1)])
    with pytest.raises(InputError, match=r"no train\.total_steps, and 10 steps are already taken"):
        own.begin(ROWS, 0, 10)


def test_training_stops_at_the_total_and_says_so(trainer, caplog):
    own = trainer(schedule="cosine", total_steps=4)
    work = own.begin(ROWS, 0, 1)
    assert (work.steps, work.examples, work.dropped) == (3, 3, {"past_total_steps": 2})
    assert "Training ends at train.total_steps, 4. The examples would have made 2 more." in caplog.text
    with pytest.raises(InputError, match="ends at step 4"):
        own.begin(ROWS, 0, 4)


def test_a_warm_up_that_takes_all_steps_gets_a_warning(trainer, caplog):
    trainer(schedule="linear", warmup_steps=5).begin(ROWS, 0, 0)
    assert "the rate never falls" in caplog.text


def test_a_total_is_needed_only_where_sampling_decides_it_and_unused_with_a_constant_rate(recipe):
    with pytest.raises(InputError, match=r"train\.schedule cosine needs train\.total_steps"):
        load_recipe(recipe, ["train.schedule=cosine"])
    for settled in ("iterations=1", "train.restart=true"):
        assert load_recipe(recipe, ["train.schedule=cosine", settled]).train.total_steps is None
    notices = unused_settings(load_recipe(recipe, ["train.total_steps=5"]))
    assert "train.total_steps is ignored with a constant train.schedule." in notices


@pytest.mark.slow
@pytest.mark.usefixtures("bare")
class TestInARun:
    def test_it_goes_on_when_the_run_is_extended_and_ends_the_run(self, recipe, capfd):
        overrides = [*LINEAR, "checkpoint_every=3"]
        assert rates(run_recipe(recipe, overrides=overrides)) == [7, 6, 5, 4]
        run = run_recipe(recipe, overrides=[*overrides, "iterations=9"])
        status = run.status()
        assert rates(run) == [7, 6, 5, 4, 3, 2, 1]
        assert status["state"] == "complete" and len(weights(run)) == 4 and weights(run)[-1]
        assert "has reached train.total_steps, 7, in iteration 4 of 9" in status["message"]
        assert status["message"] in capfd.readouterr().err

    def test_snapshots_and_replays_give_the_unbroken_runs_weights(self, recipe, monkeypatch):
        overrides = [*LINEAR, "iterations=4", "checkpoint_every=2", "train.snapshot_minutes=0"]
        unbroken = run_recipe(recipe, name="unbroken", overrides=overrides)
        stop_after_each_commit(monkeypatch)
        for _ in range(100):
            try:
                run_recipe(recipe, overrides=overrides)
                break
            except RatchetError as error:
                assert str(error) == "Stopped."
        assert weights(open_run("demo")) == weights(unbroken)
        assert rates(open_run("demo")) == [7, 6, 5, 4, 3, 2, 1]

    def test_rejected_steps_are_taken_again(self, recipe, monkeypatch):
        judge = Gate.judge

        def reject_the_second(gate, candidate, standing, *more):
            verdict = judge(gate, candidate, standing, *more)
            return verdict.model_copy(update={"accepted": False, "best": False}) if standing.number == 2 else verdict

        monkeypatch.setattr(Gate, "judge", reject_the_second)
        assert rates(run_recipe(recipe, overrides=[*LINEAR, "iterations=9"])) == [7, 6, 5, 4, 5, 4, 3, 2, 1]

    def test_a_rerun_warms_its_fresh_optimizer_up_and_goes_on_with_the_decay(self, recipe):
        run_recipe(recipe, overrides=[*LINEAR, "iterations=1"])
        longer = ["iterations=3", "train.warmup_steps=2", "train.total_steps=9"]
        assert rates(rerun("demo", "2", name="other", overrides=longer)) == [7, 6, 3.5, 6, 5, 4]

    def test_with_restart_each_iteration_has_the_whole_schedule(self, recipe):
        overrides = [*LINEAR, "train.restart=true", "train.total_steps=null"]
        assert rates(run_recipe(recipe, overrides=overrides)) == [7, 3.5, 7, 3.5]
