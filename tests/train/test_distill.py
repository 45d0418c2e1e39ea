"""The `distill` loss, and the teacher's log-probs that it rests on."""

import pytest
import torch

from ratchet.models.chat import ChatFormat
from ratchet.models.locate import locate_model
from ratchet.recipe.train import Train
from ratchet.records import Example
from ratchet.roles.teacher_scorer import TeacherScorer
from ratchet.train.examples import to_examples
from ratchet.train.losses import built_in_loss
from ratchet.train.losses.base import Batch, Needs, Response
from tests.support import distilling, models
from tests.support.data import settings
from tests.train.test_loop import run


@pytest.mark.parametrize("micro_batch_tokens", [1, 1000])
def test_the_loss_and_its_gradient_are_those_of_a_direct_computation(tmp_path, micro_batch_tokens):
    student = models.random_model()
    chat = ChatFormat(locate_model(str(models.save(student, tmp_path))), settings())
    examples, _ = to_examples(distilling.samples(student), chat)
    options = {"loss": "distill", "distill": {"weight": 0.7}, "micro_batch_tokens": micro_batch_tokens}
    [step], [found] = run(student, examples, **options)
    loss, gradient = distilling.directly(student, weight=0.7)
    assert step.loss == pytest.approx(loss, abs=1e-5)
    torch.testing.assert_close(found, gradient, atol=1e-5, rtol=1e-4)


def test_over_all_tokens_that_could_be_sampled_it_is_the_divergence_and_has_its_gradient():
    torch.manual_seed(0)
    logits, taught = torch.randn(6, requires_grad=True), torch.randn(6).log_softmax(0)
    own, loss, expectation = logits.log_softmax(0), built_in_loss(Train(loss="distill")), 0
    for token in range(6):
        example = Example([0], [token], teacher_logprobs=[taught[token].item()])
        response = Response(example, Needs.model_validate(loss), own[token, None], torch.empty(0))
        expectation += own[token].exp().item() * loss.compute([response], Batch(1, 1, 1, 1))
    divergence = torch.nn.functional.kl_div(taught, own, log_target=True, reduction="sum")
    torch.testing.assert_close(expectation, divergence)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, logits, retain_graph=True) for each in (expectation, divergence))
    )


@pytest.mark.parametrize("kind", ["llama", "opt"], ids=["packed", "padded"])
def test_a_teacher_in_a_worker_sees_what_each_call_saw(tmp_path, kind):
    model = models.random_model(kind, initializer_range=0.2, init_std=0.2, ffn_dim=64, word_embed_proj_dim=32)
    folder = locate_model(str(models.save(model, tmp_path)))
    recipe = settings("device=cpu", "train.micro_batch_tokens=16", teacher={"model": folder.name})
    (scorer := TeacherScorer(recipe, folder, folder, tmp_path, 0, False)).unpark()
    *found, long = scorer.logprobs([*distilling.examples(), Example([5] * 250, [6] * 6)])
    assert long is None
    for logprobs, calls in zip(found, distilling.EPISODES, strict=True):
        assert logprobs == pytest.approx(distilling.one_by_one(model, calls).tolist(), abs=1e-5)
