import json

import pytest
import torch
from torch._subclasses import FakeTensorMode
from transformers import AutoModelForSequenceClassification

from ratchet import InputError
from ratchet.models.locate import ModelFolder
from ratchet.models.reward_checkpoint import Checkpoint
from ratchet.models.spread import Spread
from tests.support import models
from tests.support.data import sample
from tests.support.rewards import ATHENE, OPENRLHF, build, value_model

SAMPLES = [sample(text) for text in ("Short", "A much longer answer than the others", "Middling one")]


def reward_model(folder, **config):
    model = models.random_model(auto_class=AutoModelForSequenceClassification, initializer_range=0.3, **config)
    return model, models.save(model, folder)


def classifier(folder, weights=True, **options):
    return build({"kind": "model", "model": str(folder), **options}, weights)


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


@pytest.mark.parametrize(
    ("head", "config", "start", "last", "mean", "std"),
    [
        ("score", OPENRLHF | {"value_head_prefix": "score", "mean": 0.5, "std": 2.0}, "", "", 0.5, 2),
        ("score", {"architectures": ["LlamaForSequenceClassification"], "normalize_reward": True}, "", "", 0, 1),
        ("value_head", OPENRLHF, "", "", 0, 1),
        ("critic", OPENRLHF | {"value_head_prefix": "critic"}, "", "", 0, 1),
        ("v_head", ATHENE, "<s>", "<other_end>", 0, 1),
    ],
)
def test_a_value_head_is_read_at_its_own_token_in_any_batch(tmp_path, head, config, start, last, mean, std):
    value_of = value_model(tmp_path, head, config)
    texts = [f"{start}<s><turn>u:Pick 100<end><turn>a:{each.response}<end>{last}" for each in SAMPLES]
    expected = [(value_of(text) - mean) / std for text in texts]
    for batch_tokens in (1, 4096):
        scores = [score.value for score in classifier(tmp_path, batch_tokens=batch_tokens).score(SAMPLES)]
        assert scores == pytest.approx(expected, abs=1e-5)
    assert len({round(value, 3) for value in expected}) == 3


@pytest.mark.parametrize(("ending", "read"), [("<end>\n", "<end>"), ("\n", " <end>")])
def test_a_text_for_openrlhfs_head_ends_on_one_end_token(tmp_path, ending, read):
    value_of = value_model(tmp_path, "value_head", OPENRLHF, template="{{ messages[-1].content + %r }}" % ending)  # noqa: UP031
    [score] = classifier(tmp_path).score([sample("Yes")])
    assert score.value == pytest.approx(value_of(f"Yes{read}"), abs=1e-5)


@pytest.mark.parametrize(
    ("head", "config", "options"),
    [
        ("score", {"architectures": ["LlamaForSequenceClassification"], "num_labels": 1}, {}),
        ("critic", {}, {"value_head_prefix": "critic"}),
        ("critic", {"value_head_prefix": "critic"}, {"value_head_prefix": "score"}),
    ],
)
def test_rendered_text_gets_one_start_token_and_keeps_its_end_token_when_cut(tmp_path, head, config, options):
    value_of = value_model(tmp_path, head, config)
    texts = [sample("A", prompt="Q: "), sample("A", prompt="<s>Q: "), sample("A long one", prompt="Q: ")]
    scores = list(classifier(tmp_path, reads="rendered", truncate_to=7, **options).score(texts))
    assert [score.value for score in scores] == pytest.approx([value_of("<s>Q: A <end>")] * 3, abs=1e-5)
    assert [score.truncated for score in scores] == [False, False, True]


@pytest.mark.parametrize("config", [OPENRLHF, OPENRLHF | {"value_head_prefix": "value_head"}, ATHENE])
def test_a_config_that_promises_a_value_head_is_not_enough(tmp_path, config):
    value_model(tmp_path, "other", config)
    with pytest.raises(InputError, match="no trained reward head"):
        classifier(tmp_path, weights=False)


def test_athenes_head_is_refused_without_its_class_token(tmp_path):
    value_model(tmp_path, "v_head", ATHENE)
    models.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="cls_token"):
        classifier(tmp_path, weights=False)


def test_laying_out_a_value_head_for_vllm_leaves_the_model_as_it_was(tmp_path):
    value_of = value_model(tmp_path / "model", "v_head", ATHENE)
    before = {file: file.read_bytes() for file in (tmp_path / "model").iterdir()}
    Checkpoint(ModelFolder("model", tmp_path / "model"), False).lay_out_as_classifier(tmp_path / "view")
    ordinary = AutoModelForSequenceClassification.from_pretrained(tmp_path / "view")
    assert ordinary(**models.tokenizer()(["Hi"], return_tensors="pt")).logits.item() == pytest.approx(
        value_of("<s>Hi"), abs=1e-5
    )
    assert before == {file: file.read_bytes() for file in (tmp_path / "model").iterdir()}


def test_a_spread_model_computes_across_its_devices_also_after_parking():
    """torch's fake tensors hold no numbers, but they refuse to mix devices as real ones do."""
    devices = [torch.device("meta", index) for index in range(2)]
    model = models.random_model(auto_class=AutoModelForSequenceClassification, num_hidden_layers=4, num_labels=1)
    with FakeTensorMode():
        model = AutoModelForSequenceClassification.from_config(model.config)
        spread = Spread(model, devices)
        for _ in range(2):
            spread.place()
            assert [layer.mlp.up_proj.weight.device.index for layer in model.model.layers] == [0, 0, 1, 1]
            ids = torch.ones(2, 5, dtype=torch.long, device=devices[0])
            assert model(input_ids=ids, attention_mask=ids).logits.device == devices[0]
            spread.park()
            assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {"cpu"}


def test_a_model_that_needs_token_types_is_refused_for_vllm(tmp_path):
    reward_model(tmp_path, num_labels=1)
    words = models.tokenizer(template=None)
    words.sep_token, words.init_kwargs["model_input_names"] = "<turn>", ["input_ids", "token_type_ids"]
    words.model_input_names = words.init_kwargs["model_input_names"]
    (tmp_path / "chat_template.jinja").unlink()
    words.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="token types"):
        classifier(tmp_path, weights=False, engine="vllm")
