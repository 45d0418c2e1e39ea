"""A run is stopped, or fails, while other work goes on beside it: a rollout, or a resume state's upload."""

import threading

import pytest

from ratchet import RatchetError, run_recipe
from ratchet.errors import DamagedError, TransientError
from ratchet.history.state import State
from ratchet.loop.driver import Driver
from ratchet.store import retries
from ratchet.store.entries import StateStored
from ratchet.store.journal import Journal
from ratchet.store.location import open_store
from tests.support import stand_in
from tests.support.runs import weights

KEEP_ALL = ["select.min_reward=0", "data.prompts_per_iteration=3", "evaluate.gate='off'"]
PATIENCE = 60


def entries():
    return Journal(open_store("runs") / "demo").entries


def before(monkeypatch, owner, method, action):
    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: (action(*arguments[1:]), original(*arguments))[1])


@pytest.mark.parametrize("setting", ["checkpoint_every=1", "checkpoint_every=2", "train.restart=true"])
def test_a_resume_state_that_a_crash_has_lost_is_rebuilt_from_the_last_snapshot(stand_in_recipe, monkeypatch, setting):
    overrides, steps = [*KEEP_ALL, setting, "iterations=3", "train.batch_size=1", "train.snapshot_minutes=0"], []

    def crash(iteration, *_):
        if iteration == 2:
            raise KeyboardInterrupt

    before(monkeypatch, stand_in.Trainer, "step", steps.append)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before(patch, Driver, "evaluate", crash)
        run_recipe(stand_in_recipe, overrides=overrides)
    assert list(State().apply(entries()).awaited) == [2] and steps[-1] > 1
    resumed, taken = weights(run_recipe(stand_in_recipe, overrides=overrides)), len(steps)
    assert resumed == weights(run_recipe(stand_in_recipe, name="unbroken", overrides=overrides))
    assert taken == len(steps[taken:]) + 1  # only the checkpoint's last step was taken twice
    assert [each.kind for each in State().apply(entries()).resumable.values()] == ["trained"]


def test_a_resume_state_that_is_committed_twice_leaves_the_journal_readable(stand_in_recipe):
    """As when the store reports an error for a commit that went through, and SIGTERM keeps the stage from a retry."""
    run_recipe(stand_in_recipe, overrides=[*KEEP_ALL, "iterations=1"])
    [stored] = [each for each in entries() if isinstance(each, StateStored)]
    state = State().apply([*entries()[: stored.number], stored.model_copy(update={"number": stored.number + 1})])
    assert state.resumable[stored.entry].resume_state == stored.resume_state


@pytest.fixture
def fails_beside_sampling(bare, monkeypatch, tmp_path):
    """Runs until training raises `error`, while the next iteration's sampling is in `meanwhile`."""
    recipe, is_sampling = stand_in.install(monkeypatch, tmp_path, own_gpus=True), threading.Event()

    def run(error, meanwhile):
        def sampling(shards, *_):
            if (shards[0][0].source, shards[0][0].iteration) == ("train", 2):
                is_sampling.set()
                meanwhile()

        def fail(*_):
            is_sampling.wait(PATIENCE)
            raise error

        before(monkeypatch, stand_in.Sampler, "sample", sampling)
        before(monkeypatch, stand_in.Trainer, "step", fail)
        run_recipe(recipe, overrides=[*KEEP_ALL, "generate.ahead=1"])

    return run


def test_a_damaged_file_is_named_though_a_rollout_had_to_be_stopped(fails_beside_sampling, monkeypatch):
    is_stopped = threading.Event()
    before(monkeypatch, stand_in.InlineWorker, "stop", is_stopped.set)
    with pytest.raises(DamagedError, match="The table is missing"):
        fails_beside_sampling(DamagedError("The table is missing.", "demo"), lambda: is_stopped.wait(PATIENCE))
    assert "The table is missing" in entries()[-1].message


def test_a_rollout_waits_for_the_store_only_until_the_run_stops(fails_beside_sampling, monkeypatch):
    has_given_up = threading.Event()

    def outage():
        raise TransientError("The store did not answer.")

    def ask_the_store():
        try:
            retries.with_retries(outage)
        finally:
            has_given_up.set()

    monkeypatch.setattr(retries, "SECONDS_TO_FIRST_RETRY", 0.01)
    monkeypatch.setattr(retries, "LONGEST_WAIT", 0.01)
    monkeypatch.setattr(retries, "SECONDS_OF_PATIENCE", 2 * PATIENCE)
    with pytest.raises(RatchetError, match="Diverged"):
        fails_beside_sampling(RatchetError("Diverged."), ask_the_store)
    assert has_given_up.wait(PATIENCE)
