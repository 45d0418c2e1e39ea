import pytest
import torch
from transformers import AutoModelForImageTextToText

from ratchet.models.packing import ARCHITECTURES, can_pack
from ratchet.train.logprobs import outputs
from ratchet.train.output_layer import chunk_output_layer
from tests.models.test_packing import CPU, EXAMPLES, SETTINGS
from tests.support import models, vision

OTHERS = {
    "cohere": {"logit_scale": 0.3},
    "gemma2": {"final_logit_softcapping": 2.0},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
}


def measured(model):
    """Also the most logits that were kept for the backward pass."""
    kept = [0]

    def note(tensor):
        if tensor.shape[-1:] == (model.get_output_embeddings().out_features,) and len(tensor) != 32:  # not the weight
            kept.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        found = outputs(model, EXAMPLES, CPU, 0.7, can_pack(model))
    values = torch.cat([torch.cat(each) for each in found])
    loss = values @ torch.linspace(0, 0.1, len(values))
    return (values, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)), max(kept)


def assert_chunks_change_nothing(model, monkeypatch):
    monkeypatch.setattr("ratchet.train.output_layer.MOST_LOGITS", 1400)
    whole, kept_whole = measured(model)
    chunk_output_layer(model)
    chunked, kept = measured(model)
    torch.testing.assert_close(chunked, whole, atol=3e-5, rtol=1e-4)
    return kept < kept_whole / 4


@pytest.mark.parametrize("kind", [*ARCHITECTURES, *OTHERS])
def test_chunks_give_the_same_logprobs_entropy_and_gradients_and_keep_no_logits(kind, monkeypatch):
    model = models.random_model(kind, initializer_range=0.2, **(SETTINGS | OTHERS).get(kind, {}))
    assert assert_chunks_change_nothing(model, monkeypatch)


@pytest.mark.parametrize("kind", vision.KINDS)
def test_so_they_do_in_a_model_for_images(kind, tmp_path, monkeypatch):
    model = AutoModelForImageTextToText.from_pretrained(vision.save(kind, tmp_path))
    assert assert_chunks_change_nothing(model, monkeypatch)


def test_a_model_that_needs_more_of_its_output_layer_still_trains(monkeypatch):
    assert not assert_chunks_change_nothing(models.random_model("mamba"), monkeypatch)
