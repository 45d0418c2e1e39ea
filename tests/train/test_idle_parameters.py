"""A parameter that only some batches reach, as an expert of a mixture is."""

import pytest

from ratchet.models.locate import locate_model
from ratchet.roles.trainer import Trainer
from ratchet.store.location import open_store
from tests.support import expert
from tests.support.data import settings
from tests.support.expert import NOT_REACHED, REACHED


def steps(trainer, batches, before):
    found = []
    for number, rows in enumerate(batches, before):
        trainer.begin(rows, 0, number)
        found.append(trainer.step(0))
    return found


@pytest.mark.parametrize("first", [REACHED, NOT_REACHED], ids=["reached", "not-yet-reached"])
def test_a_resume_gives_the_same_weights(tmp_path, first):
    start, store = locate_model(str(expert.save(tmp_path / "start"))), open_store("store")
    recipe = settings(device="cpu", trust_remote_code=True, train={"learning_rate": 0.01})
    straight, resumed = Trainer(recipe, start, tmp_path), Trainer(recipe, start, tmp_path)
    steps(straight, [first, NOT_REACHED], 0)
    resumed.restore(store, straight.save_state(store, "state"), 2)
    assert steps(resumed, [REACHED, NOT_REACHED, REACHED], 2) == steps(straight, [REACHED, NOT_REACHED, REACHED], 2)
    assert resumed.save_model(tmp_path / "resumed") == straight.save_model(tmp_path / "straight")
