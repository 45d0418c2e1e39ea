"""When training gives numbers that are not finite, the error names what made them so."""

import pytest
import torch

from ratchet import RatchetError
from ratchet.models.locate import locate_model
from ratchet.roles.trainer import Trainer
from tests.support import models
from tests.support.data import sample, settings

PAIR = [sample("a", k=0, beats=[1], advantage=1.0), sample("bb", k=1, advantage=-1.0)]


def failure(folder, scratch, overrides, rows=PAIR):
    trainer = Trainer(settings("device=cpu", *overrides), locate_model(str(folder)), scratch)
    with pytest.raises(RatchetError) as error:
        work = trainer.begin(rows, 0, 0)
        trainer.recall(0, trainer.measure(range(work.to_measure)))
        for index in range(work.steps):
            trainer.step(index)
        trainer.save_model(scratch / "out")
    return str(error.value)


@pytest.mark.parametrize("reward", [-1e39, 1e25])
def test_a_huge_reward_is_named_with_its_prompt(tiny_model, tmp_path, reward):
    group = [sample("c", 7, reward=1, advantage=-reward / 2), sample("d", 7, k=1, reward=reward, advantage=reward / 2)]
    message = failure(tiny_model, tmp_path, ["train={loss: grpo, batch_size: 1, epochs: 2}"], [*PAIR, *group])
    assert f"s:7 has a reward of {reward:g}" in message
    assert "learning_rate" not in message


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["train={loss: dpo, dpo: {beta: 1e39}}"], "train.dpo.beta"),
        (["train={loss: grpo, grpo: {entropy_weight: 1e30}}"], "train.grpo.entropy_weight"),
        (["train.loss=grpo", "generate.temperature=1e-40"], "generate.temperature"),
        (["train={weight_decay: 1e9, epochs: 30}"], "train.weight_decay"),
        (["train={learning_rate: 1e30, epochs: 3}"], "train.learning_rate"),
        (["train.learning_rate=1e39"], "train.learning_rate"),
    ],
)
def test_the_setting_that_is_named_is_the_one_at_fault(tiny_model, tmp_path, overrides, cause):
    message = failure(tiny_model, tmp_path, overrides)
    assert cause in message and ("learning_rate" in cause or "lower train.learning_rate" not in message.lower())


def test_a_users_loss_is_named_and_not_the_model(tiny_model, tmp_path):
    source = "class Mine(Loss):\n def compute(self, responses, batch): return responses[0].logprobs.log().sum()"
    (tmp_path / "mine.py").write_text(f"from ratchet import Loss\n{source}")
    assert "mine.py:Mine for a division by zero" in failure(tiny_model, tmp_path, ["train.loss=mine.py:Mine"])


@pytest.mark.parametrize("tensor", ["lm_head.weight", "model.embed_tokens.weight"], ids=["used", "unused"])
def test_a_starting_model_that_is_not_finite_is_named(tmp_path, tensor):
    model = models.random_model()
    model.get_parameter(tensor).data[259, 0] = torch.nan
    message = failure(models.save(model, tmp_path / "start"), tmp_path, [])
    assert "starting model" in message and tensor in message and "learning_rate" not in message


def test_a_first_step_is_not_blamed_on_the_learning_rate(tmp_path):
    model = models.random_model()
    model.model.norm.weight.data.fill_(1e38)
    assert "learning_rate" not in failure(models.save(model, tmp_path / "start"), tmp_path, [])
