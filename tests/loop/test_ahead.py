"""Under `generate.ahead` the sampler works beside the trainer, with weights that lag by a fixed number of updates."""

import os
import signal
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from ratchet import InputError, RatchetError, load_recipe, open_run, run_recipe
from ratchet.errors import Preempted, WeightsLost
from ratchet.flows import loop
from ratchet.history.gate import Gate
from ratchet.history.state import State
from ratchet.preflight.check import lag_warnings
from ratchet.preflight.unused import unused_settings
from ratchet.report import words
from ratchet.report.drop_counts import DropCounts
from ratchet.runtime.gpus import ROLES, assign_gpus
from ratchet.runtime.weights import WeightSync
from ratchet.store.journal import Journal
from ratchet.store.location import open_store
from tests.support import stand_in
from tests.support.runs import weights

KEEP_ALL = ["select.min_reward=0", "data.prompts_per_iteration=2", "evaluate.gate='off'", "generate.ahead=1"]
GRPO = ["select={method: groups}", "train.loss=grpo", "generate.ahead=1"]
PATIENCE = 60


@pytest.fixture
def apart(bare, monkeypatch, tmp_path):
    """A recipe whose roles have a GPU each."""
    return stand_in.install(monkeypatch, tmp_path, own_gpus=True)


def sampled_by(name="demo"):
    return [each for stage in stages("generate", name) for each in stage["sampled_by"]]


def stages(stage, name="demo"):
    return [each["stages"][stage] for each in open_run(name).status()["iterations"]]


def entries():
    return Journal(open_store("runs") / "demo").entries


def before(monkeypatch, owner, method, action):
    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: (action(*arguments[1:]), original(*arguments))[1])


@pytest.mark.slow
def test_the_lag_is_fixed_across_checkpoints_and_is_shown(apart, cli):
    run_recipe(apart, overrides=[*KEEP_ALL, "generate.ahead=2", "iterations=7", "checkpoint_every=2"])
    assert sampled_by() == [0, 0, 0, 1, 2, 3, 4]
    assert "by the weights of iteration 2" in cli("samples", "demo", "--iteration", 5).out
    assert [step["sampled_by"] for step in open_run("demo").lineage(7)["training"]][:2] == [[4], [3]]
    assert "responses by iteration 4," in words.stage_line(open_run("demo").status()["iterations"][6], "generate")
    cli("report", "demo", "-o", "report.html")
    assert "<tr><td>7</td><td>iteration 4</td></tr>" in Path("report.html").read_text()


def test_an_iteration_is_sampled_while_the_one_before_is_scored_and_trained_on(apart, monkeypatch):
    meetings = {"scoring": threading.Barrier(2, timeout=PATIENCE), "training": threading.Barrier(2, timeout=PATIENCE)}

    def sampling(shards, *_):
        for meeting in meetings.values() if (shards[0][0].source, shards[0][0].iteration) == ("train", 2) else ():
            meeting.wait()

    def scoring(samples, _):
        if (samples[0].source, samples[0].iteration) == ("train", 1):
            meetings["scoring"].wait()

    before(monkeypatch, stand_in.Sampler, "sample", sampling)
    before(monkeypatch, stand_in.Scorer, "score", scoring)
    before(
        monkeypatch, stand_in.Trainer, "begin", lambda rows, *_: rows[0].iteration == 1 and meetings["training"].wait()
    )
    assert run_recipe(apart, overrides=KEEP_ALL).status()["state"] == "complete"


def test_roles_that_take_turns_on_a_gpu_get_the_same_weights(apart, monkeypatch, tmp_path_factory):
    overrides = [*KEEP_ALL, "iterations=4", "checkpoint_every=2"]
    overlapped = weights(run_recipe(apart, overrides=overrides))
    stand_in.install(monkeypatch, tmp_path_factory.mktemp("turns"))
    assert weights(run_recipe(apart, name="turns", overrides=overrides)) == overlapped
    assert weights(run_recipe(apart, name="no-lag", overrides=[*overrides, "generate.ahead=0"])) != overlapped


def test_a_rejection_drops_what_its_weights_sampled_and_is_no_stall(apart, monkeypatch):
    judge = Gate.judge

    def reject_the_first(gate, scores, standing, *more):
        changes = {"accepted": standing.number > 1, "best": False, "leads": False}
        return judge(gate, scores, standing, *more).model_copy(update=changes)

    monkeypatch.setattr(Gate, "judge", reject_the_first)
    run_recipe(apart, overrides=[*KEEP_ALL, "iterations=6", "checkpoint_every=2", "stall_after=1"])
    assert sampled_by() == [0, 0, 1, 0, 0, 4]
    assert [each["state"] == "skipped" for each in stages("train")] == [False, False, True, False, False, False]
    state = State().apply(entries())
    assert DropCounts(state).tally().dropped["rejected_weights"] == stages("select")[2]["rows"] > 0
    assert [state.shards(each, "prompts")[0].cursor["train"] for each in range(1, 7)] == [2, 4, 6, 8, 10, 12]


def test_an_extension_and_a_rerun_start_without_lag(apart):
    overrides = [*KEEP_ALL, "checkpoint_every=2"]
    run_recipe(apart, overrides=overrides)
    run_recipe(apart, overrides=[*overrides, "iterations=5"])
    assert sampled_by() == [0, 0, 2, 2, 3]
    loop.rerun("demo", "4:evaluate", "branch")
    assert sampled_by("branch") == [0, 0, 2, 2, 4]


def test_each_phase_starts_without_lag(apart):
    run_recipe(apart, overrides=[*KEEP_ALL, "phases=[{name: first}, {name: second, iterations: 3}]"])
    assert (sampled_by("demo.first"), sampled_by("demo.second")) == ([0, 0], [0, 0, 1])


def test_ticks_keep_the_lag_and_add_up_to_the_unbroken_run(apart):
    text = load_recipe(apart, [*KEEP_ALL, "iterations=3"]).model_dump_json(exclude_unset=True, indent=1)
    for _ in range(3):
        loop.advance("demo", recipe=text)
    assert sampled_by() == [0, 0, 1]
    assert weights(open_run("demo")) == weights(run_recipe(text, name="unbroken"))


def test_a_later_iteration_that_fails_lets_the_earlier_one_be_trained_on(apart, monkeypatch):
    def fail(shards, *_):
        if (shards[0][0].source, shards[0][0].iteration) == ("train", 2):
            raise RatchetError("Out of memory.")

    before(monkeypatch, stand_in.Sampler, "sample", fail)
    with pytest.raises(RatchetError, match="Out of memory"):
        run_recipe(apart, overrides=[*KEEP_ALL, "generate.ahead=2", "iterations=4", "checkpoint_every=4"])
    assert [each["state"] for each in stages("train")] == ["complete", "pending"]


@pytest.mark.parametrize("losses", [1, 99])
def test_weights_that_the_sampler_has_lost_are_made_again_but_not_for_ever(apart, monkeypatch, losses):
    overrides, load, left = [*KEEP_ALL, "iterations=4", "checkpoint_every=4"], WeightSync.load_sampler, [None] * losses

    def lose(sync, weights):
        if weights.iteration == 1 and left:
            left.pop()
            sync.folders.kept.pop(1)
            raise WeightsLost("The sampler has lost them.")
        return load(sync, weights)

    unbroken = weights(run_recipe(apart, name="unbroken", overrides=overrides))
    monkeypatch.setattr(WeightSync, "load_sampler", lose)
    if losses > 1:
        with pytest.raises(WeightsLost):
            run_recipe(apart, overrides=overrides)
        left.clear()
    assert weights(run_recipe(apart, overrides=overrides)) == unbroken


def test_when_training_fails_the_sampler_is_stopped_and_commits_no_more(apart, monkeypatch):
    is_sampling, is_stopped, stop = threading.Event(), threading.Event(), stand_in.InlineWorker.stop

    def sampling(shards, *_):
        if (shards[0][0].source, shards[0][0].iteration) == ("train", 2):
            is_sampling.set()
            is_stopped.wait(PATIENCE)

    def fail(*_):
        is_sampling.wait(PATIENCE)
        raise RatchetError("Diverged.")

    before(monkeypatch, stand_in.Sampler, "sample", sampling)
    before(monkeypatch, stand_in.Trainer, "step", fail)
    monkeypatch.setattr(stand_in.InlineWorker, "stop", lambda worker: (stop(worker), is_stopped.set()))
    with pytest.raises(RatchetError, match="Diverged"):
        run_recipe(apart, overrides=KEEP_ALL)
    assert (entries()[-1].kind, stages("generate")[1]["rows"]) == ("closed", 0)


@pytest.mark.parametrize("is_damaged", [False, True])
@pytest.mark.slow
def test_sigterm_saves_the_lagging_weights_so_no_step_is_taken_again(apart, monkeypatch, is_damaged):
    overrides = [*KEEP_ALL, "iterations=5", "checkpoint_every=5", "generate.shard_size=1", "train.batch_size=1"]
    steps, is_given = [], threading.Event()

    def sampling(shards, *_):
        if shards[0][0].iteration == 4:
            is_given.wait(PATIENCE)

    def step(index):
        steps.append(index)
        if steps.count(0) == 3 and not is_given.is_set():
            os.kill(os.getpid(), signal.SIGTERM)
            is_given.set()

    before(monkeypatch, stand_in.Sampler, "sample", sampling)
    before(monkeypatch, stand_in.Trainer, "step", step)
    handler = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        with pytest.raises(Preempted):
            run_recipe(apart, overrides=overrides)
    finally:
        signal.signal(signal.SIGTERM, handler)
    [lagging] = State().apply(entries()).snapshots(2, for_sampler=True)
    if is_damaged:
        (open_store("runs") / "demo").write(lagging.resume_state[0].key, b"")
    resumed, taken = weights(run_recipe(apart, overrides=overrides)), len(steps)
    assert resumed == weights(run_recipe(apart, name="unbroken", overrides=overrides))
    assert (len(steps) == 2 * taken) != is_damaged
    assert lagging.number not in State().apply(entries()).resumable


def test_a_loss_that_would_not_correct_for_the_lag_is_refused(recipe):
    with pytest.raises(InputError, match=r"Give train.grpo.importance_cap a number, or remove generate.ahead"):
        load_recipe(recipe, [*GRPO, "train.grpo.importance_cap=null"])
    with pytest.raises(InputError, match=r"Remove that setting\.$"):
        load_recipe(recipe, [*GRPO, "generate.top_p=0.9"])


def test_responses_that_the_model_does_not_write_have_no_lag(stand_in_recipe):
    loaded = load_recipe(stand_in_recipe, [*stand_in.FROM_DATA, "generate.ahead=1"])
    assert "generate.ahead is ignored under generate.by: data." in unused_settings(loaded)
    assert loaded.generate.lag == 0


@pytest.mark.parametrize(
    ("overrides", "count", "trainer", "sampler"),
    [
        ([], 2, "0", "1"),
        (["train.backend=fsdp", "generate.engine=vllm", "generate.vllm.replicas=3"], 8, "01234", "567"),
        (["train.backend=fsdp"], 1, "0", "0"),
    ],
)
def test_the_sampler_gets_gpus_of_its_own_or_a_warning(recipe, overrides, count, trainer, sampler):
    loaded = load_recipe(recipe, ["generate.ahead=1", "device=auto", *overrides])
    gpus = assign_gpus(loaded, ROLES, [str(each) for each in range(count)])
    assert (gpus.gpus["trainer"], gpus.gpus["sampler"]) == (list(trainer), list(sampler))
    assert bool(lag_warnings(loaded, gpus)) == (trainer == sampler)


def test_on_a_cpu_the_sampler_and_the_trainer_share_the_threads(recipe, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    gpus = assign_gpus(load_recipe(recipe, ["generate.ahead=1"]), ROLES, [])
    assert [gpus.environment(role).get("OMP_NUM_THREADS") for role in ROLES] == ["2", "3", None, None]
    assert assign_gpus(load_recipe(recipe), ROLES, []) == replace(gpus, threads={})
