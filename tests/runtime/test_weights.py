"""The real pool and weight sync, over workers with no models."""

import threading

import pytest

from ratchet.errors import TransientError
from ratchet.models.locate import ModelFolder
from ratchet.records import Draw
from ratchet.runtime.gpus import ROLES
from ratchet.runtime.sampler_client import SamplingJob
from ratchet.runtime.weights import Weights
from tests.support import stand_in
from tests.support.data import settings
from tests.support.processes import wait_for

RECIPE = settings(model="org/model")
SHARDS = [[Draw(prompt_id="train:0", source="train", prompt="Pick")]]


@pytest.fixture(params=[True, False], ids=["apart", "in the trainer"])
def workers(request, tmp_path):
    models = {"org/model": ModelFolder("org/model", tmp_path)}
    return stand_in.workers(RECIPE, models, ROLES, sampler_apart=request.param)


def train(workers, seed):
    trainer = workers.weights.load_trainer(Weights(), to_change=True)
    trainer.begin([], seed, 0)
    trainer.step(0)
    workers.weights.trained(1)


def job():
    return SamplingJob(SHARDS, RECIPE.generate, 0, Weights(1))


def responses(workers):
    [outcome] = workers.sampler.sample(job())
    return [sample.response for sample in outcome.kept]


def test_what_was_started_early_is_taken_up_and_not_begun_again(workers):
    train(workers, seed=1)
    workers.sampler.start_early(job()).result()
    calls = workers.pool.sampler.calls
    assert responses(workers) and workers.pool.sampler.calls == calls


def test_an_iteration_that_is_trained_again_is_never_sampled_from_its_earlier_weights(workers):
    train(workers, seed=1)
    workers.sampler.start_early(job()).result()
    earlier = responses(workers)
    workers.sampler.start_early(job()).result()
    calls = workers.pool.sampler.calls
    train(workers, seed=2)
    assert set(responses(workers)).isdisjoint(earlier) and workers.pool.sampler.calls > calls


def test_a_trainer_that_replaces_a_dead_one_is_not_believed_to_hold_its_updates(workers):
    workers.weights.load_trainer(Weights(), to_change=True)
    workers.pool.trainer.stop()
    assert workers.pool.trainer.alive
    workers.weights.trained(1)
    with pytest.raises(TransientError, match="The trainer was lost"):
        responses(workers)


def test_the_trainers_turn_can_begin_in_the_background_and_the_next_turn_waits_for_it(tmp_path, monkeypatch):
    workers = stand_in.workers(RECIPE, {"org/model": ModelFolder("org/model", tmp_path)}, ROLES)
    workers.gpus.gpus.update(scorer=[], teacher=[])
    train(workers, seed=1)
    sampled, may_park, park = responses(workers), threading.Event(), stand_in.Sampler.park
    monkeypatch.setattr(stand_in.Sampler, "park", lambda sampler: may_park.wait(60) and park(sampler))
    workers.hand_gpus_to_trainer()
    assert workers.pool.trainer.role.is_parked
    may_park.set()
    wait_for(lambda: not workers.pool.trainer.role.is_parked)
    assert responses(workers) == sampled and workers.pool.trainer.role.is_parked

    workers.pool.trainer.is_doomed = True
    workers.hand_gpus_to_trainer()
    with pytest.raises(TransientError, match="killed"):
        workers.weights.load_trainer(Weights())
    train(workers, seed=1)
