"""A tokenizer and an embedding table of different sizes."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from ratchet import InputError
from ratchet.engines.transformers.engine import TransformersEngine
from ratchet.generate.stage import generate, preview
from ratchet.models.chat import ChatFormat
from ratchet.models.device import Placement
from ratchet.models.locate import locate_model
from ratchet.recipe.generate import Sampling
from ratchet.train.examples import to_examples
from ratchet.train.logprobs import response_logprobs
from tests.support import models
from tests.support.data import draw, sample, settings
from tests.support.rewards import build

CPU = Placement(torch.device("cpu"), torch.float32)


def with_added_token(model, folder, template=models.TEMPLATE, **special):
    model.save_pretrained(folder)
    words = models.tokenizer(template)
    words.add_tokens(["<new>"])
    words.add_special_tokens(special)
    words.save_pretrained(folder)
    return folder


def chat_of(folder):
    return ChatFormat(locate_model(str(folder)), settings())


@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_k": 5}, {"top_p": 0.5, "repetition_penalty": 1.2}])
def test_the_padding_of_a_table_is_never_sampled(tmp_path, options):
    model = models.random_model(vocab_size=1024, initializer_range=0.3)
    chat, sampling = chat_of(models.save(model, tmp_path)), Sampling(n=3, max_new_tokens=8, **options)
    [outcome] = generate([[draw()]], TransformersEngine(model, chat, CPU, settings()), chat, sampling, 0)
    assert max(id for each in outcome.kept for id in each.token_ids) < 260
    examples, _ = to_examples(outcome.kept, chat)
    found = response_logprobs(model, examples, CPU.device, sampling.temperature or 1)
    for each, logprobs in zip(outcome.kept, found, strict=True):
        assert each.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)


def test_nor_is_it_trained_on(tmp_path):
    chat = chat_of(models.save(models.random_model(vocab_size=300), tmp_path))
    ids = {"prompt_token_ids": chat.prompt_ids(sample()), "token_ids": [299, *chat.answer_ids("1", True)]}
    for each in (sample(**ids, origin="sampled"), sample(**ids)):
        assert to_examples([each], chat) == ([], {"unknown_token": [each.place]})


def test_text_with_a_token_that_has_no_embedding_is_left_out_under_its_own_reason(tmp_path):
    model = models.random_model()
    chat, sampling = chat_of(with_added_token(model, tmp_path)), Sampling(n=1, max_new_tokens=2)
    draws = [draw("a <new> one"), draw(number=1)]
    [outcome] = generate([draws], TransformersEngine(model, chat, CPU, settings()), chat, sampling, 0)
    assert (len(outcome.kept), outcome.drop_counts) == (1, {"unknown_token": 1})
    examples, left_out = to_examples([sample("<new>"), sample(prompt="<new>"), sample()], chat)
    assert len(examples) == 1 and len(left_out["unknown_token"]) == 2
    *_, warning = preview(draws, chat, sampling).warnings
    assert "'<new>'" in warning and "resize_token_embeddings" in warning


@pytest.mark.parametrize(
    ("rows", "special", "warns"), [(260, False, True), (260, True, False), (280, False, False), (999, False, True)]
)
def test_sizes_that_are_unusually_far_apart_get_a_warning(tmp_path, rows, special, warns):
    with_added_token(models.random_model(vocab_size=rows), tmp_path, **({"pad_token": "<new>"} if special else {}))
    found = preview([draw()], chat_of(tmp_path), Sampling(max_new_tokens=2)).warnings
    assert [f"261 tokens, and its embedding table {rows} rows" in each for each in found] == [True] * warns


@pytest.mark.parametrize("where", ["template", "end", "vocabulary"])
def test_a_model_that_lacks_tokens_of_every_exchange_is_refused(tmp_path, where):
    model = models.random_model(vocab_size=40 if where == "vocabulary" else 260, eos_token_id=None)
    template = {"template": "<new>" + models.TEMPLATE, "end": None, "vocabulary": models.TEMPLATE}[where]
    with_added_token(model, tmp_path, template, **({"eos_token": "<new>"} if where == "end" else {}))
    with pytest.raises(InputError, match=r"tokenizer has 261 tokens.*resize_token_embeddings"):
        chat_of(tmp_path)


def test_a_reward_model_leaves_such_a_text_unscored(tmp_path):
    model = models.random_model(auto_class=AutoModelForSequenceClassification, num_labels=1)
    reward = build({"kind": "model", "model": str(with_added_token(model, tmp_path))})
    unknown, known = reward.score([sample("<new>"), sample()])
    assert unknown.unscored.startswith("unknown_token") and known.value is not None
