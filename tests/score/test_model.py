import json

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from ratchet import InputError
from ratchet.models.locate import locate_model
from ratchet.recipe.rewards import ModelReward
from ratchet.score.model import Classifier
from tests.support import models
from tests.support.data import sample, settings

SAMPLES = [sample(text) for text in ("Short", "A much longer answer than the others", "Middling one")]


def reward_model(folder, **config):
    model = models.random_model(auto_class=AutoModelForSequenceClassification, initializer_range=0.3, **config)
    return model, models.save(model, folder)


def classifier(folder, weights=True, **options):
    options = ModelReward(kind="model", model=str(folder), **options)
    reward = Classifier(options, locate_model(str(folder)), settings(device="cpu"))
    reward.prepare(weights)
    return reward


def logits_alone(model, response):
    ids = models.tokenizer().encode(f"<s><turn>u:Pick 100<end><turn>a:{response}<end>", add_special_tokens=False)
    return model(torch.tensor([ids])).logits[0]


@pytest.mark.parametrize("pad", [models.END, None])
def test_an_answer_scores_the_same_alone_and_in_a_padded_batch(tmp_path, pad):
    model, folder = reward_model(tmp_path, num_labels=1, pad_token_id=pad)
    expected = [logits_alone(model, each.response).item() for each in SAMPLES]
    for batch_tokens in (1, 4096):
        scores = [score.value for score in classifier(folder, batch_tokens=batch_tokens).score(SAMPLES)]
        assert scores == pytest.approx(expected, abs=1e-5)
    assert len({round(value, 3) for value in expected}) == 3


def test_of_several_labels_the_recipe_names_one(tmp_path):
    model, folder = reward_model(tmp_path, id2label={0: "BAD", 1: "GOOD"})
    [score] = classifier(folder, label="good").score(SAMPLES[:1])
    assert score.value == pytest.approx(logits_alone(model, "Short").softmax(-1)[1].item(), abs=1e-5)
    with pytest.raises(InputError, match="labels BAD, GOOD"):
        classifier(folder)
    with pytest.raises(InputError, match="no label 'fine'"):
        classifier(folder, label="fine")


def test_a_text_that_is_too_long_is_unscored_and_not_truncated(tmp_path):
    long, short = classifier(reward_model(tmp_path, num_labels=1)[1]).score([sample("x" * 300), sample()])
    assert long.value is None and long.unscored.startswith("too_long")
    assert short.value is not None


@pytest.mark.parametrize("claims", ["LlamaForCausalLM", "LlamaForSequenceClassification"])
def test_a_checkpoint_with_no_trained_head_is_refused_without_loading_it(tmp_path, claims):
    config = models.save(models.random_model(num_labels=1), tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": [claims]}))
    with pytest.raises(InputError, match="no trained reward head"):
        classifier(tmp_path, weights=False)
