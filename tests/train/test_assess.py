import pytest
from transformers import AutoModelForCausalLM

from ratchet.roles.trainer import Trainer
from tests.support import models, oracles
from tests.support.data import settings


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    return oracles.three_models(tmp_path_factory.mktemp("models"), models.random_model())


def assessed(three, tmp_path, **train):
    trainer = Trainer(settings(device="cpu", train=train), three.start, tmp_path)
    trainer.reset(three.current)
    return trainer.assess(oracles.ANSWERS)


def test_a_held_out_response_gets_its_mean_loss(three, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(three.current.path)
    found = assessed(three, tmp_path)
    assert [(each.place, each.tokens) for each in found] == [(a.place, len(a.token_ids)) for a in oracles.ANSWERS]
    expected = [-oracles.logprobs(model, each).mean().item() for each in oracles.ANSWERS]
    assert [each.value for each in found] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("length_normalize", [False, True])
def test_a_held_out_pair_gets_its_margin_against_the_starting_model(three, tmp_path, length_normalize):
    model, start = (AutoModelForCausalLM.from_pretrained(each.path) for each in (three.current, three.start))

    def reward(each):
        ratios = oracles.logprobs(model, each) - oracles.logprobs(start, each)
        return 0.5 * (ratios.mean() if length_normalize else ratios.sum()).item()

    found = assessed(three, tmp_path, loss="dpo", dpo={"beta": 0.5, "length_normalize": length_normalize})
    assert [(each.place, each.against) for each in found] == [(one.place, other.k) for one, other in oracles.PAIRS]
    expected = [reward(one) - reward(other) for one, other in oracles.PAIRS]
    assert [each.value for each in found] == pytest.approx(expected, abs=1e-4)
