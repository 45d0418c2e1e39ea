"""On SIGTERM a run finishes the step that it is in, saves what it can, says so, and exits."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from ratchet import InputError, cli, open_run, run_recipe
from ratchet.errors import Preempted
from ratchet.store.journal import Journal
from ratchet.store.location import open_store
from tests.support import stand_in
from tests.support.processes import running, wait_for
from tests.support.runs import weights

STEPS = ["data.prompts_per_iteration=8", "train.batch_size=1", "evaluate.gate='off'"]
ONLINE = [*STEPS, "iterations=4", "checkpoint_every=4", "generate.shard_size=8"]


class Terminated(BaseException):
    pass


@pytest.fixture
def preempt(stand_in_recipe, monkeypatch):
    """Runs until SIGTERM comes in the n-th call of a method, which then takes some seconds more."""

    def terminate(*_):
        raise Terminated

    def preempt(owner, method, call, overrides, seconds=0, then=None):
        original, calls = getattr(owner, method), []

        def signalling(*arguments):
            calls.append(arguments)
            if len(calls) == call:
                os.kill(os.getpid(), signal.SIGTERM)
                os.kill(os.getpid(), signal.SIGTERM)  # a scheduler and a wrapper may each send one
                time.sleep(seconds)
                if then:
                    raise then
            return original(*arguments)

        with monkeypatch.context() as patch, pytest.raises(Terminated):
            patch.setattr(owner, method, signalling)
            run_recipe(stand_in_recipe, overrides=overrides)
        assert len(calls) == call, "it went on working"
        return Journal(open_store("runs") / "demo").entries

    before = signal.signal(signal.SIGTERM, terminate)
    yield preempt
    assert signal.signal(signal.SIGTERM, before) is terminate


@pytest.fixture
def steps_to_finish(stand_in_recipe, monkeypatch):
    """Resumes, checks the result against an unbroken run's, and says how many steps fewer it took."""

    def steps_to_finish(overrides):
        taken, step = [], stand_in.Trainer.step
        monkeypatch.setattr(stand_in.Trainer, "step", lambda *arguments: taken.append(1) or step(*arguments))
        resumed, own = run_recipe(stand_in_recipe, overrides=overrides), len(taken)
        assert weights(resumed) == weights(run_recipe(stand_in_recipe, name="unbroken", overrides=overrides))
        return len(taken) - 2 * own

    return steps_to_finish


def test_in_training_the_step_is_finished_and_saved(preempt, steps_to_finish, caplog):
    *_, snapshot, closed = preempt(stand_in.Trainer, "step", 3, STEPS)
    assert (snapshot.kind, snapshot.steps, closed.state) == ("snapshot", 3, "interrupted")
    assert "SIGTERM" in closed.message and "step 3" in closed.message and closed.message in caplog.text
    assert steps_to_finish(STEPS) == 3


def test_elsewhere_the_shard_is_finished(preempt):
    *_, shard, closed = preempt(stand_in.Scorer, "score", 2, STEPS)
    assert (shard.iteration, shard.table, closed.state) == (1, "scores", "interrupted")


def test_updates_that_have_no_checkpoint_are_saved(preempt, steps_to_finish):
    *_, snapshot, _ = preempt(stand_in.Scorer, "score", 11, ONLINE)
    assert (snapshot.kind, snapshot.iteration) == ("snapshot", 2)
    assert steps_to_finish(ONLINE) == snapshot.steps
    assert not list(Path("runs/demo").glob("iterations/*/train/snapshot-*/*/*"))


def test_a_pause_saves_them_too(stand_in_recipe, steps_to_finish, monkeypatch):
    from prefect.exceptions import Pause

    from ratchet.flows import loop

    def pausing(driver, iteration, generate=loop.generate):
        if iteration == 3:
            raise Pause
        generate(driver, iteration)

    with monkeypatch.context() as patch, pytest.raises(Pause):
        patch.setattr(loop, "generate", pausing)
        run_recipe(stand_in_recipe, overrides=ONLINE)
    *_, snapshot, closed = Journal(open_store("runs") / "demo").entries
    assert (snapshot.kind, snapshot.iteration, closed.state) == ("snapshot", 2, "interrupted")
    assert steps_to_finish(ONLINE) == snapshot.steps


def test_a_step_that_outlasts_the_notice_is_given_up(preempt, steps_to_finish, monkeypatch):
    monkeypatch.setenv("RATCHET_PREEMPTION_SECONDS", "0.01")
    *_, last, closed = preempt(stand_in.Trainer, "step", 3, STEPS, seconds=600)
    assert last.kind != "snapshot" and "RATCHET_PREEMPTION_SECONDS" in closed.message
    assert steps_to_finish(STEPS) == 0


def test_a_worker_that_the_same_signal_has_ended_is_no_failure(preempt):
    assert preempt(stand_in.Trainer, "step", 3, STEPS, then=OSError())[-1].state == "interrupted"


def test_a_notice_that_is_no_number_is_refused_at_the_start(stand_in_recipe, monkeypatch):
    monkeypatch.setenv("RATCHET_PREEMPTION_SECONDS", "2m")
    with pytest.raises(InputError, match="RATCHET_PREEMPTION_SECONDS"):
        run_recipe(stand_in_recipe)


def test_prefect_can_still_tell_the_flow_why_it_is_stopped():
    """Otherwise its Kubernetes supervisor sends SIGKILL at once."""
    from prefect.utilities.engine import can_ack_control_intent, capture_sigterm

    from ratchet.flows.preemption import sigterm_as_notice

    with capture_sigterm():
        with sigterm_as_notice():
            assert can_ack_control_intent()
        assert can_ack_control_intent()


def test_a_server_that_the_same_signal_has_ended_does_not_hide_the_signal(preempt):
    import httpx
    from prefect.exceptions import TerminationSignal

    from ratchet.flows.server import loss_explained

    for stop, seen in [(Preempted(), Preempted), (TerminationSignal(signal.SIGTERM), Terminated)]:
        lost = httpx.ConnectError("refused", request=httpx.Request("POST", "http://127.0.0.1:1/api/set_state"))
        lost.__context__ = stop
        with pytest.raises(seen), loss_explained(lambda: False):
            raise lost


def test_under_a_deployment_the_notice_ends_within_prefects_grace_period(monkeypatch, caplog):
    from ratchet.flows.preemption import notice_seconds

    monkeypatch.setenv("RATCHET_PREEMPTION_SECONDS", "300")
    assert notice_seconds() == 300
    monkeypatch.setattr("ratchet.flows.preemption.is_deployed", lambda: True)
    assert notice_seconds() == 20 and "30 s" in caplog.text


# The command itself, but its third step waits for the signal.
WAITING = """
import pathlib, sys, time
from ratchet.cli import main
from ratchet.workers.worker import Worker

call = Worker.call

def waiting(worker, method, *arguments, **keywords):
    if (method, arguments) == ("step", (2,)):
        pathlib.Path("waiting").touch()
        while not pathlib.Path("signalled").exists():
            time.sleep(0.01)
    return call(worker, method, *arguments, **keywords)

Worker.call = waiting
main()
"""


@pytest.mark.slow
def test_signalled_as_slurm_does_it_a_run_saves_its_step_and_leaves_nothing_behind(recipe, tmp_path, monkeypatch, bare):
    (tmp_path / "scratch").mkdir()
    command = [sys.executable, "-c", WAITING, "run", recipe, "--set=iterations=1"]
    environment = os.environ | {"TMPDIR": str(tmp_path / "scratch")}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        wait_for(lambda: Path("waiting").exists() or process.poll() is not None)
        family = psutil.Process(process.pid).children(recursive=True)
        for each in (process, *family):
            each.terminate()
        Path("signalled").touch()
        errors = process.stderr.read()
    assert process.returncode == -signal.SIGTERM and "Traceback" not in errors, errors
    assert "step 3" in errors and "step 3" in open_run("demo").status()["message"]
    wait_for(lambda: not running(family) and not list((tmp_path / "scratch").glob("ratchet-*")), seconds=10)
    resumed, unbroken = (run_recipe(recipe, name=name, overrides=["iterations=1"]) for name in ("demo", "unbroken"))
    assert weights(resumed) == weights(unbroken)


def test_any_other_command_says_that_sigterm_has_ended_it(monkeypatch, capfd):
    monkeypatch.setattr(cli, "app", lambda **_: signal.raise_signal(signal.SIGTERM))
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        with pytest.raises(SystemExit, match="143"):
            cli.main()
    finally:
        signal.signal(signal.SIGTERM, before)
    assert "SIGTERM" in capfd.readouterr().err
