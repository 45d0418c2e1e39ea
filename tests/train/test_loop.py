import copy
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from ratchet import InputError, RatchetError
from ratchet.blend.filter import wanted_rows
from ratchet.files.examples import read_examples
from ratchet.models.batches import by_token_budget
from ratchet.models.chat import ChatFormat
from ratchet.models.device import Placement
from ratchet.models.locate import locate_model
from ratchet.recipe.generate import Sampling
from ratchet.recipe.sources import Source
from ratchet.recipe.train import Train
from ratchet.records import Example
from ratchet.roles.trainer import Trainer
from ratchet.store.location import open_store
from ratchet.train.examples import to_examples
from ratchet.train.export import seal
from ratchet.train.logprobs import recompute_activations
from ratchet.train.loop import TrainingLoop
from ratchet.train.losses import LOSSES, built_in_loss
from ratchet.train.ranks import Ranks
from ratchet.train.single import SingleBackend
from tests.support import models
from tests.support.data import sample, settings, write_rows

CPU = Placement(torch.device("cpu"), torch.float32)
SHORT_AND_LONG = [Example([0, 9, 8], [7, 6, 5, 4, models.END]), Example([0, 9], [*range(10, 59), models.END])]


def run(model, examples, steps_before=0, seed=0, **options):
    """The steps, and the gradient that each gave the optimizer."""
    options = Train(**{"max_grad_norm": None} | options)
    backend, gradients = SingleBackend(copy.deepcopy(model), CPU, options, Ranks()), []
    if options.gradient_checkpointing:
        recompute_activations(backend.model)
    backend.optimizer.register_step_pre_hook(lambda *_: gradients.append(gradient(backend.model)))
    loop = TrainingLoop(examples, built_in_loss(options), backend, seed, steps_before, Sampling())
    return [loop.step(index) for index in range(len(loop.batches))], gradients


def gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def policy(folder, scratch, *overrides):
    return Trainer(settings("device=cpu", *overrides), locate_model(str(folder)), scratch)


@pytest.mark.parametrize("options", [{}, {"micro_batch_tokens": 1}, {"gradient_checkpointing": True}], ids=str)
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_gradient_is_that_of_the_answers_tokens_however_the_step_is_split(kind, options):
    model = models.random_model(kind)
    [step], [found] = run(model, SHORT_AND_LONG, **options)
    expected = 0
    for example in SHORT_AND_LONG:
        ids = torch.tensor([example.prompt_token_ids + example.token_ids])
        labels = torch.tensor([[-100] * len(example.prompt_token_ids) + example.token_ids])
        expected += model(input_ids=ids, labels=labels).loss * len(example.token_ids) / 55
    expected.backward()
    assert step.loss == pytest.approx(expected.item(), abs=1e-5)
    torch.testing.assert_close(found, gradient(model), atol=1e-6, rtol=1e-4)


def test_gradient_checkpointing_computes_layers_twice():
    calls, model = [], models.random_model()
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    run(model, SHORT_AND_LONG, gradient_checkpointing=True)
    assert len(calls) == 2


def test_micro_batches_keep_to_the_token_budget():
    assert list(by_token_budget([10, 50, 20, 200, 10, 40], 100)) == [[3], [1, 5], [2, 0, 4]]


def test_gradients_are_clipped():
    [step], [clipped] = run(models.random_model(), SHORT_AND_LONG, max_grad_norm=0.01)
    assert step.grad_norm > 0.1
    assert clipped.norm().item() == pytest.approx(0.01, rel=1e-3)


def test_the_warm_up_goes_on_across_iterations_and_every_row_is_used_once_an_epoch():
    examples = [Example([0], [5] * 2**power) for power in range(5)]
    steps, _ = run(models.random_model(), examples, 1, batch_size=2, epochs=2, warmup_steps=4, learning_rate=0.004)
    assert [step.learning_rate for step in steps] == pytest.approx([0.002, 0.003] + [0.004] * 4)
    assert [step.examples for step in steps] == [2, 2, 1] * 2
    assert sum(step.tokens for step in steps[:3]) == sum(step.tokens for step in steps[3:]) == 36
    assert [step.tokens for step in steps[:3]] != [step.tokens for step in steps[3:]]


def test_a_text_answer_is_its_tokens_and_one_end_token_with_its_reasoning(tiny_model):
    chat = ChatFormat(locate_model(str(tiny_model)), settings())
    samples = [sample("<think>hm</think>4"), sample("4<end>"), sample("4", finish_reason="length"), sample("4" * 300)]
    examples, dropped = to_examples(samples, chat)
    assert [chat.decode(each.token_ids) for each in examples] == ["<think>hm</think>4<end>", "4<end>", "4"]
    assert dropped == {"too_long": [samples[3].place]}


@pytest.mark.parametrize("loss", ["sft", "dpo"])
def test_a_conversations_last_reply_keeps_the_reasoning_that_its_template_strips(tiny_model, tmp_path, loss):
    replies = ["<think>hm</think>4", "<think>oh</think>4"]
    good, bad = ([{"role": "user", "content": "Q"}, {"role": "assistant", "content": each}] for each in replies)
    row = {"messages": good} if loss == "sft" else {"chosen": good, "rejected": bad}
    source, dropped = Source(path=str(write_rows(tmp_path / "a.jsonl", [row]))), Counter()
    chat = ChatFormat(locate_model(str(tiny_model)), settings())
    examples, _ = to_examples(
        read_examples(wanted_rows(source, dropped), source, LOSSES[loss].trains_on, dropped), chat
    )
    assert [(chat.decode(each.prompt_token_ids), chat.decode(each.token_ids)) for each in examples] == [
        ("<s><turn>u:Q<end><turn>a:", f"{reply}<end>") for reply in replies[: len(row)]
    ]


@pytest.mark.parametrize("edit", [{"token_ids": [9999]}, {"response": "4"}, {"prompt": "Pick 101"}], ids=str)
def test_token_ids_that_do_not_spell_the_text_are_refused(tiny_model, edit):
    chat = ChatFormat(locate_model(str(tiny_model)), settings())
    ids = {"prompt_token_ids": chat.prompt_ids(sample()), "token_ids": chat.answer_ids("42", finished=True)}
    assert to_examples([sample("42", **ids)], chat)[0]
    with pytest.raises(InputError, match="another model's"):
        to_examples([sample(**{"response": "42"} | ids | edit)], chat)


def test_a_loss_that_is_not_finite_fails_the_stage():
    model = models.random_model()
    model.lm_head.weight.data[0, 0] = torch.nan
    with pytest.raises(RatchetError, match=r"diverged at step 1.*the model itself"):
        run(model, SHORT_AND_LONG)


def test_a_tiny_learning_rate_moves_a_bfloat16_checkpoint(tmp_path):
    start = models.save(models.random_model().bfloat16(), tmp_path / "start")
    trainer = policy(start, tmp_path, "train.learning_rate=5e-7")
    trainer.begin([sample()], seed=0, steps_before=0)
    trainer.step(0)
    trainer.save_model(tmp_path / "out")
    before, after = (AutoModelForCausalLM.from_pretrained(each).lm_head.weight for each in (start, tmp_path / "out"))
    assert (before.float() != after).float().mean() > 0.9


def test_one_process_that_computes_in_bfloat16_keeps_a_tiny_step_in_its_resume_state(tmp_path):
    start, store = models.save(models.random_model().bfloat16(), tmp_path / "start"), open_store("store")
    trainer = policy(start, tmp_path, "train.learning_rate=5e-7", "precision=bfloat16")
    trainer.begin([sample()], seed=0, steps_before=0)
    trainer.step(0)
    [part] = trainer.save_state(store, "state")
    before, after = load_file(start / "model.safetensors"), load_file(store.locate(part.key))
    assert (before["lm_head.weight"].float() != after["weight/lm_head.weight"]).float().mean() > 0.9


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_checkpoint_goes_on_exactly_as_the_trainer_that_saved_it(tiny_model, tmp_path, precision):
    store, samples = open_store("store"), [sample("2"), sample("3")]
    first, second = (policy(tiny_model, tmp_path, f"precision={precision}") for _ in range(2))
    first.begin(samples, 0, 0)
    first.step(0)
    before = first.save_model(tmp_path / "before")
    second.restore(store, first.save_state(store, "one"), steps=1)
    for each in (first, second):
        each.begin(samples, 1, 1)
        each.step(0)
    assert first.save_state(store, "a")[0].sha256 == second.save_state(store, "b")[0].sha256
    assert first.save_model(tmp_path / "a") == second.save_model(tmp_path / "b") != before
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "a")
    assert exported.dtype == getattr(torch, precision)
    assert exported.lm_head.weight is exported.model.embed_tokens.weight


@pytest.mark.parametrize(
    ("tensors", "removed", "message"),
    [
        ({"lm_head.weight": torch.empty(0)}, None, "is empty"),
        ({"lm_head.weight": torch.tensor([torch.inf])}, None, "not finite"),
        ({"q_proj.lora_A.weight": torch.ones(1)}, None, "not merged"),
        ({}, "tokenizer_config.json", "no tokenizer"),
        ({}, "model.safetensors", "no weights"),
    ],
)
def test_an_export_that_others_could_not_use_fails(tmp_path, tensors, removed, message):
    weights = models.save(models.random_model(), tmp_path) / "model.safetensors"
    save_file({name: each.clone() for name, each in load_file(weights).items()} | tensors, weights)
    if removed:
        (tmp_path / removed).unlink()
    with pytest.raises(RatchetError, match=message):
        seal(tmp_path)
