"""Each loss and its gradient, against TRL's or a worked example."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from ratchet.recipe.train import Train
from ratchet.records import Example
from ratchet.roles.trainer import Trainer
from ratchet.select.stage import select
from ratchet.store.location import open_store
from ratchet.train.losses import built_in_loss
from ratchet.train.losses.base import Batch, Needs, Response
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


@pytest.mark.parametrize("loss", oracles.VARIANTS)
def test_a_variant_of_grpo_agrees_with_trl_whole_and_split(three, tmp_path, loss):
    mine, theirs = oracles.VARIANTS[loss]
    expected = oracles.trl_grpo(three, **theirs)
    for tokens in (2048, 1):
        found = ours(three, tmp_path, loss=loss, micro_batch_tokens=tokens, **mine)
        oracles.assert_agree(found, expected)
        assert 0 < found[0].figures["clipped"] < 1


def test_leave_one_out_gives_the_advantages_and_the_gradient_of_trls_rloo(three, tmp_path):
    scored = [replace(each, reward=reward) for each, reward in zip(oracles.ANSWERS, [1, 0.25, -2, 0.5], strict=False)]
    advantages, (_, expected, _) = oracles.trl_rloo(three, scored)
    # RLOO sums over a response's tokens, which is Dr. GRPO's loss with a length of 1.
    sections = oracles.sections({"loss": "dr_grpo", "grpo": {"importance_cap": None}})
    sections["generate"]["max_new_tokens"] = 1
    recipe = settings(device="cpu", select={"method": "rloo"}, **sections)
    kept = select(scored, recipe.select).kept
    assert [each.advantage for each in kept] == pytest.approx(advantages, abs=1e-6)
    on_policy = SimpleNamespace(old=three.current, current=three.current)
    _, gradient = oracles.first_step(Trainer(recipe, three.start, tmp_path), on_policy, open_store("store"), kept)
    torch.testing.assert_close(gradient, expected, atol=1e-5, rtol=0)


def test_sft_agrees_with_trl(three, tmp_path):
    oracles.assert_agree(ours(three, tmp_path), oracles.trl_sft(three))


def test_sft_on_conversations_agrees_with_trl(three, tmp_path):
    trainer = Trainer(settings(device="cpu", **oracles.sections({})), three.start, tmp_path)
    found = oracles.first_step(trainer, three, open_store("store"), oracles.CONVERSATIONS)
    oracles.assert_agree(found, oracles.trl_conversations(three))


def differentiate(train, *examples):
    """The loss of one response or pair, each given as (log-probs, fields), and its gradient by those log-probs."""
    loss, leaves = built_in_loss(train), [torch.tensor(logprobs, requires_grad=True) for logprobs, _ in examples]
    responses = [
        Response(Example([0], [1] * len(leaf), **fields), Needs.model_validate(loss), leaf, torch.zeros(len(leaf)))
        for leaf, (_, fields) in zip(leaves, examples, strict=True)
    ]
    value = loss.compute(responses, Batch(step=1, size=1, tokens=len(leaves[0]), max_new_tokens=8))
    return value.item(), torch.cat(torch.autograd.grad(value, leaves)).tolist()


def test_label_smoothing_in_a_worked_example():
    # Log-ratios of 1 and -1 under a beta of ln(3)/2 give the margin ln 3, so sigmoid(margin) is 3/4.
    chosen, rejected = ([-1.0, -2.0], {"reference_logprobs": [-1.5, -2.5]}), ([-3.0], {"reference_logprobs": [-2.0]})
    beta = math.log(3) / 2
    loss, gradient = differentiate(Train(loss="dpo", dpo={"beta": beta, "label_smoothing": 0.1}), chosen, rejected)
    assert loss == pytest.approx(-0.9 * math.log(3 / 4) - 0.1 * math.log(1 / 4))
    slope = beta * (3 / 4 - 0.9)
    assert gradient == pytest.approx([slope, slope, -slope])


def test_grpo_in_a_worked_example():
    # Ratios of 1, 1.5 and 0.5, of which an advantage of 2 clips the second. The weights are 4 (capped at 2), 1 and 0.5.
    log = math.log
    fields = {"advantage": 2, "old_logprobs": [-2.0] * 3, "sampler_logprobs": [-2 - log(4), -2, -2 - log(0.5)]}
    loss, gradient = differentiate(Train(loss="grpo"), ([-2, -2 + log(1.5), -2 + log(0.5)], fields))
    assert loss == pytest.approx(-2 * (2 * 1 + 1 * 1.2 + 0.5 * 0.5) / 3)
    assert gradient == pytest.approx([-2 * 2 / 3, 0, -2 * 0.5 * 0.5 / 3])


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "gspo", "cispo", "distill"])
def test_under_a_lag_the_expected_gradient_is_the_on_policy_one(name):
    loss = built_in_loss(Train(loss=name, grpo={"kl_weight": 0.5}))
    logits, older = torch.tensor([0.0, 0.5, -0.3], requires_grad=True), torch.tensor([0.3, 0.1, 0.0]).log_softmax(0)

    def expected_gradient(sampler):
        own, total = logits.log_softmax(0), 0
        for token, advantage in enumerate([1.0, -2.0, 0.5]):
            example = Example([0], [token], advantage=advantage, sampler_logprobs=[sampler[token].item()])
            example.reference_logprobs, example.teacher_logprobs = [-0.4 * (token + 1)], [-1.0]
            response = Response(example, Needs.model_validate(loss), own[[token]], torch.zeros(1))
            total += sampler[token].exp() * loss.compute([response], Batch(1, 1, 1, 1, lags=True))
        return torch.autograd.grad(total, logits)

    torch.testing.assert_close(expected_gradient(older), expected_gradient(logits.detach().log_softmax(0)))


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
