"""A model with a layer that only some batches reach, as the experts of many mixtures are."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support import models
from tests.support.data import sample

REACHED, NOT_REACHED = [sample("a?"), sample("b?")], [sample("aa"), sample("bb")]

_CODE = """
import torch
from transformers import LlamaForCausalLM


class WithExpert(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.expert = torch.nn.Linear(config.hidden_size, config.hidden_size, bias=False)

    def forward(self, input_ids, logits_to_keep=0, **inputs):
        hidden = self.model.embed_tokens(input_ids)
        if (input_ids == {token}).any():
            hidden = hidden + self.expert(hidden)
        return super().forward(inputs_embeds=hidden, logits_to_keep=logits_to_keep, **inputs)
"""


def save(folder):
    models.save(models.random_model(), folder)
    (folder / "expert.py").write_text(_CODE.format(token=models.tokenizer().convert_tokens_to_ids("?")))
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["WithExpert"], "auto_map": {"AutoModelForCausalLM": "expert.WithExpert"}}
    (folder / "config.json").write_text(json.dumps(config))
    weights = folder / "model.safetensors"
    save_file(load_file(weights) | {"expert.weight": torch.eye(32)}, folder / "new", {"format": "pt"})
    (folder / "new").replace(weights)
    return folder
