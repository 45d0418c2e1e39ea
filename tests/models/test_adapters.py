"""A PEFT adapter's folder, given as a model."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

import ratchet
from ratchet import InputError
from ratchet.models.chat import ChatFormat
from ratchet.models.locate import locate_model
from ratchet.runtime.adapters import merged
from ratchet.train.lora import add_adapter
from tests.support import models, vision
from tests.support.data import read_rows, settings, write_recipe, write_rows

IDS = torch.tensor([[0, 20, 30, 40]])
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(embedding|tie_word)")]


def adapter_on(base, folder, auto_class=AutoModelForCausalLM, rows=None, load=None, **options):
    import peft

    torch.manual_seed(0)
    model = auto_class.from_pretrained(base, **load or {})
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    options = {"r": 2, "lora_alpha": 1, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | options
    model = peft.get_peft_model(model, peft.LoraConfig(**options)).eval()
    model.save_pretrained(folder, save_embedding_layers=bool(rows))
    return model


def edit(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_run_starts_from_base_and_adapter_and_exports_them_whole(tiny_model, tmp_path, bare, cli):
    expected = adapter_on(tiny_model, tmp_path / "adapter")(IDS).logits
    recipe = write_recipe(tmp_path, tmp_path / "adapter")
    cli("check", recipe)
    cli("run", recipe, "--set", "iterations=1", "--set", "select.min_reward=0", "--set", "train.learning_rate=1e-9")
    for iteration in (0, 1):
        ratchet.open_run("demo").export(tmp_path / str(iteration), iteration)
        assert not (tmp_path / str(iteration) / "adapter_config.json").exists()
        found = AutoModelForCausalLM.from_pretrained(tmp_path / str(iteration))(IDS).logits
        assert torch.allclose(found, expected, atol=1e-4)
    assert not torch.allclose(AutoModelForCausalLM.from_pretrained(tiny_model)(IDS).logits, expected, atol=1e-2)


def test_the_fingerprint_covers_the_adapter_and_its_base(tiny_model, tmp_path):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    adapter_on(base, adapter := tmp_path / "adapter")
    edit(adapter, base_model_name_or_path="../base")
    first = locate_model(str(adapter))
    digests = {first.digest()}
    models.save(models.random_model(), base)
    digests.add(locate_model(str(adapter)).digest())
    with pytest.raises(InputError, match="base has changed"):
        first.require_unchanged()
    edit(adapter, lora_alpha=2)
    assert len(digests | {locate_model(str(adapter)).digest()}) == 3


def test_an_adapters_own_tokenizer_and_larger_table_are_used(tmp_path, inline, cli):
    base = models.save(models.random_model(), tmp_path / "base")
    adapter_on(base, tmp_path / "adapter", rows=261)
    (words := models.tokenizer("<new>" + models.TEMPLATE)).add_tokens(["<new>"])
    words.save_pretrained(tmp_path / "adapter")
    write_rows("rows.jsonl", [{"prompt": "Q", "response": "A"}])
    cli("train", "rows.jsonl", "--model", "adapter", "--output", "trained", "--set", "train.learning_rate=1e-9")
    assert AutoTokenizer.from_pretrained("trained").chat_template.startswith("<new>")
    saved = load_file("adapter/adapter_model.safetensors")["base_model.model.model.embed_tokens.weight"]
    assert torch.allclose(load_file("trained/model.safetensors")["model.embed_tokens.weight"], saved, atol=1e-6)


def test_an_adapter_can_be_a_reward_model(tiny_model, tmp_path, inline, cli):
    load = {"num_labels": 1}
    model = adapter_on(tiny_model, "reward", AutoModelForSequenceClassification, load=load, task_type="SEQ_CLS")
    write_rows("rows.jsonl", [{"prompt": "Q", "response": "A"}])
    cli("score", "rows.jsonl", "--output", "scored.jsonl", "--set", "score.rewards=[{kind: model, model: ./reward}]")
    ids = models.tokenizer().encode("<s><turn>u:Q<end><turn>a:A<end>", add_special_tokens=False)
    assert read_rows("scored.jsonl")[0]["reward"] == pytest.approx(model(torch.tensor([ids])).logits.item(), abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model_name_or_path": "/absent"}, "names the base model /absent"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "adapter"}, "its own base"),
        ({"target_modules": ["q_proj", "k_proj"]}, "does not fit"),
        ({"r": 3}, "size mismatch"),
    ],
)
def test_an_adapter_that_cannot_be_applied_gets_one_error(tiny_model, tmp_path, inline, cli, changes, message):
    adapter_on(tiny_model, tmp_path / "adapter")
    edit(tmp_path / "adapter", **changes)
    write_rows("rows.jsonl", [{"prompt": "Q"}])
    result = cli("generate", "rows.jsonl", "--model", "adapter", "--output", "out.jsonl", code=2)
    assert message in " ".join(result.err.split())


@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
def test_an_adapter_on_one_of_two_tied_layers_is_merged_into_that_one_alone(tiny_model, tmp_path, inline, target):
    expected = adapter_on(tiny_model, tmp_path / "adapter", target_modules=[target])(IDS).logits
    whole = merged(locate_model(str(tmp_path / "adapter")), settings(device="cpu"), tmp_path)
    assert torch.allclose(AutoModelForCausalLM.from_pretrained(whole.path)(IDS).logits, expected, atol=1e-3)


def test_so_is_one_that_ratchet_trains(tiny_model, tmp_path, inline, cli):
    import peft

    write_rows("rows.jsonl", [{"prompt": "Q", "response": "A"}])
    train = "train={learning_rate: 0.1, lora: {rank: 2, target_modules: [lm_head]}}"
    cli("train", "rows.jsonl", "--model", tiny_model, "--output", "trained", "--set", train)
    trained = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), "trained/adapter")
    assert torch.allclose(AutoModelForCausalLM.from_pretrained("trained")(IDS).logits, trained(IDS).logits, atol=1e-4)
    recipe = settings(train, "generate.engine=vllm")
    with pytest.raises(InputError, match="tied"):
        add_adapter(AutoModelForCausalLM.from_pretrained(tiny_model), recipe)


def test_an_adapter_on_a_vision_model_keeps_its_processor(tmp_path, inline):
    vision.save("llava", base := tmp_path / "base")
    expected = adapter_on(base, tmp_path / "adapter", AutoModelForImageTextToText)(input_ids=IDS).logits
    whole = merged(locate_model(str(tmp_path / "adapter")), settings(device="cpu"), tmp_path)
    assert ChatFormat(whole, settings()).images
    assert torch.allclose(AutoModelForImageTextToText.from_pretrained(whole.path)(IDS).logits, expected, atol=1e-4)
