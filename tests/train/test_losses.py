"""Each loss and its gradient, against TRL's or a worked example."""

import math

import pytest
import torch

from ratchet.recipe.train import Train
from ratchet.records import Example
from ratchet.roles.trainer import Trainer
from ratchet.store.location import open_store
from ratchet.train.dpo import PreferenceLoss
from ratchet.train.grpo import PolicyLoss
from ratchet.train.loss import Output
from tests.support import models, oracles
from tests.support.data import settings

WHOLE_AND_SPLIT = pytest.mark.parametrize("tokens", [2048, 1], ids=["whole", "split"])


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    return oracles.three_models(tmp_path_factory.mktemp("models"), models.random_model())


def ours(three, tmp_path, **train):
    trainer = Trainer(settings(device="cpu", **oracles.sections(train)), three.start, tmp_path)
    return oracles.first_step(trainer, three, open_store("store"))


@WHOLE_AND_SPLIT
@pytest.mark.parametrize(
    ("mine", "theirs"),
    [
        ({"beta": 0.3}, {"beta": 0.3}),
        ({"beta": 2.0, "length_normalize": True}, {"beta": 2.0, "loss_type": ["sigmoid_norm"]}),
        ({"nll_weight": 0.5}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.5]}),
    ],
    ids=["plain", "normalized", "nll"],
)
def test_dpo_agrees_with_trl(three, tmp_path, mine, theirs, tokens):
    found = ours(three, tmp_path, loss="dpo", dpo=mine, micro_batch_tokens=tokens)
    expected = oracles.trl_dpo(three, **theirs)
    oracles.assert_agree(found, expected)
    step, metrics = found[0], expected[2]
    assert (step.examples, step.tokens) == (
        5,
        sum(len(each.prompt_token_ids + each.token_ids) for each in oracles.ANSWERS),
    )
    if "length_normalize" not in mine:  # TRL's figures are sums whatever its loss
        names = {
            "margin": "margins",
            "accuracy": "accuracies",
            "chosen_reward": "chosen",
            "rejected_reward": "rejected",
        }
        assert {name: step.figures[name] for name in names} == pytest.approx(
            {name: metrics[f"rewards/{other}"] for name, other in names.items()}, abs=1e-4
        )


@WHOLE_AND_SPLIT
@pytest.mark.parametrize(
    ("mine", "theirs"),
    [
        ({"importance_cap": None}, {}),
        ({"importance_cap": None, "average": "sequence", "kl_weight": 0.5}, {"loss_type": "grpo", "beta": 0.5}),
        (oracles.EVERY_GRPO_OPTION, oracles.EVERY_TRL_OPTION),
    ],
    ids=["plain", "sequence-kl", "all"],
)
def test_grpo_agrees_with_trl(three, tmp_path, mine, theirs, tokens):
    found = ours(three, tmp_path, loss="grpo", grpo=mine, micro_batch_tokens=tokens)
    expected = oracles.trl_grpo(three, **theirs)
    oracles.assert_agree(found, expected)
    figures, metrics = found[0].figures, expected[2]
    names = {"entropy": "entropy", "clipped": "clip_ratio/region_mean"}
    names |= {"kl": "kl"} if "beta" in theirs else {}
    names |= {"sampler_gap": "sampling/sampling_logp_difference/mean"} if "cap" in theirs else {}
    assert [figures[name] for name in names] == pytest.approx([metrics[name] for name in names.values()], abs=1e-5)
    assert metrics["clip_ratio/low_mean"] > 0 and metrics["clip_ratio/high_mean"] > 0 and figures["clipped"] < 0.5


def test_sft_agrees_with_trl(three, tmp_path):
    oracles.assert_agree(ours(three, tmp_path), oracles.trl_sft(three))


def output(logprobs, **fields):
    leaf = torch.tensor(logprobs, requires_grad=True)
    return Output(Example([0], [1] * len(logprobs), **fields), leaf, torch.zeros(len(logprobs)))


def test_label_smoothing_in_a_worked_example():
    # Log-ratios of 1 and -1 under a beta of ln(3)/2 give the margin ln 3, so sigmoid(margin) is 3/4.
    chosen = output([-1.0, -2.0], reference_logprobs=[-1.5, -2.5])
    rejected = output([-3.0], reference_logprobs=[-2.0])
    beta = math.log(3) / 2
    loss = PreferenceLoss(Train(dpo={"beta": beta, "label_smoothing": 0.1}), [(chosen.example, rejected.example)])
    share, _ = loss.share([chosen, rejected])
    share.backward()
    assert share.item() == pytest.approx(-0.9 * math.log(3 / 4) - 0.1 * math.log(1 / 4))
    slope = beta * (3 / 4 - 0.9)
    assert [*chosen.logprobs.grad.tolist(), *rejected.logprobs.grad.tolist()] == pytest.approx([slope, slope, -slope])


def test_grpo_in_a_worked_example():
    # Ratios of 1, 1.5 and 0.5, of which an advantage of 2 clips the second. The weights are 4 (capped at 2), 1 and 0.5.
    old, log = [-2.0] * 3, math.log
    answer = output([-2, -2 + log(1.5), -2 + log(0.5)], advantage=2, old_logprobs=old)
    answer.example.sampler_logprobs = [-2 - log(4), -2, -2 - log(0.5)]
    share, _ = PolicyLoss(Train(), [(answer.example,)]).share([answer])
    share.backward()
    assert share.item() == pytest.approx(-2 * (2 * 1 + 1 * 1.2 + 0.5 * 0.5) / 3)
    assert answer.logprobs.grad.tolist() == pytest.approx([-2 * 2 / 3, 0, -2 * 0.5 * 0.5 / 3])


@pytest.mark.parametrize("tokens", [2048, 50])
def test_group_dpo_takes_one_backward_pass_through_each_answer(three, tmp_path, tokens):
    trainer = Trainer(
        settings(device="cpu", train={"loss": "dpo", "micro_batch_tokens": tokens}), three.start, tmp_path
    )
    trainer.recall(0, trainer.measure(range(trainer.begin(oracles.ANSWERS, 0, 0).to_measure)))
    predicted = {True: 0, False: 0}

    def count(module, arguments, output):
        predicted[torch.is_grad_enabled()] += output.shape[-2]

    trainer._backend.model.get_output_embeddings().register_forward_hook(count)
    trainer.step(0)
    # The group of four that does not fit 50 tokens is measured first.
    lengths = [len(each.token_ids) for each in oracles.ANSWERS]
    assert predicted == {True: sum(lengths), False: 0 if tokens == 2048 else sum(lengths[:4])}


def test_with_lora_the_reference_is_the_model_without_its_adapter(three, tmp_path):
    train = {"loss": "dpo", "lora": {}, "learning_rate": 0.01}
    trainer = Trainer(settings(device="cpu", train=train), three.start, tmp_path)
    trainer.begin(oracles.ANSWERS, 0, 0)
    trainer.recall(0, before := trainer.measure(range(6)))
    trainer.step(0)
    trainer.begin(oracles.ANSWERS, 0, steps_before=1)
    assert trainer.measure(range(6)) == before
    trainer.recall(0, before)
    assert trainer.step(0).figures["margin"] > 0.01


def test_a_pair_that_loses_an_answer_is_dropped_whole(three, tmp_path):
    trainer = Trainer(settings(device="cpu", train={"loss": "dpo"}), three.start, tmp_path)
    work = trainer.begin([*oracles.ANSWERS, oracles.answer(2, 0, 300, beats=[1]), oracles.answer(2, 1, 5)], 0, 0)
    assert (work.examples, work.dropped) == (5, {"too_long": 1, "lost_its_pair": 1})
