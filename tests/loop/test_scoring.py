"""Shards are scored while the next are sampled."""

import pytest

from ratchet import InputError, open_run, run_recipe
from ratchet.errors import TransientError
from ratchet.runtime.gpus import ROLES, assign_gpus
from ratchet.runtime.launcher import LocalLauncher
from ratchet.runtime.workers import Workers
from ratchet.store.journal import Journal
from ratchet.store.location import open_store
from tests.support import stand_in
from tests.support.data import settings
from tests.support.rewards import python

ONCE = ["iterations=1"]


def order(name="demo"):
    shards = [each for each in Journal(open_store("runs") / name).entries if each.kind == "shard"]
    return " ".join(each.table for each in shards if each.table in ("samples", "scores"))


def fail_once_in_training(monkeypatch, error):
    score, errors = stand_in.Scorer.score, [error]

    def failing(workers, samples, rewards):
        if errors and samples[0].source == "train":
            raise errors.pop()
        return score(workers, samples, rewards)

    monkeypatch.setattr(stand_in.Scorer, "score", failing)


def test_a_reward_that_stumbles_waits_for_the_sampler_and_the_result_is_the_same(stand_in_recipe, monkeypatch):
    smooth = run_recipe(stand_in_recipe, name="smooth", overrides=ONCE)
    assert order("smooth") == "samples scores samples scores samples scores"
    fail_once_in_training(monkeypatch, TransientError("The reward was killed."))
    assert run_recipe(stand_in_recipe, overrides=ONCE).table("scores") == smooth.table("scores")
    assert order() == "samples samples samples scores scores scores"


def test_small_shards_are_scored_together_for_a_concurrent_reward(stand_in_recipe, monkeypatch):
    score, sizes = stand_in.Scorer.score, []

    def counting(scorer, samples, rewards):
        sizes.extend([len(samples)] * (samples[0].source == "train"))
        return score(scorer, samples, rewards)

    monkeypatch.setattr(stand_in.Scorer, "score", counting)
    job = [*ONCE, "generate.shard_size=4", f"score.rewards=[{python('')}]"]
    apart = run_recipe(stand_in_recipe, name="apart", overrides=job)
    together = run_recipe(stand_in_recipe, overrides=[*job, "score.rewards.0.concurrency=5"])
    assert sizes == [4] * 12 + [20, 20, 8]
    assert together.table("scores") == apart.table("scores")
    assert order().startswith("samples " * 5 + "scores " * 5 + "samples")


def test_a_mistake_in_a_reward_ends_the_run_after_one_shard(stand_in_recipe, monkeypatch):
    fail_once_in_training(monkeypatch, InputError("The judge refuses the key."))
    with pytest.raises(InputError, match="refuses the key"):
        run_recipe(stand_in_recipe, overrides=ONCE)
    assert order() == "samples" and open_run("demo").status()["state"] == "failed"


@pytest.mark.parametrize(
    ("reward", "visible", "gpus", "expected"),
    [
        ({"kind": "math"}, ["0"], {}, True),
        ({"kind": "model", "model": "some/model"}, [], {}, False),
        ({"kind": "model", "model": "some/model"}, ["0"], {}, False),
        ({"kind": "model", "model": "some/model"}, ["0", "1"], {"sampler": [0], "trainer": [0], "scorer": [1]}, True),
    ],
)
def test_a_reward_model_never_takes_the_samplers_device_from_it(tmp_path, reward, visible, gpus, expected):
    recipe = settings(score={"rewards": [reward]}, gpus=gpus)
    workers = Workers(recipe, {}, ROLES, LocalLauncher(assign_gpus(recipe, ROLES, visible), tmp_path))
    assert workers.scorer.works_beside_sampler(recipe.score.rewards) == expected
