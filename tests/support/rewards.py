"""Rewards to score with, and reward models in other projects' layouts."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModel

from ratchet.models.locate import locate_model
from ratchet.preflight.inputs import locate_models
from ratchet.roles.build import reward as build_reward
from ratchet.runtime.workers import start_workers
from tests.support import models
from tests.support.data import settings

OPENRLHF = {"architectures": ["RewardModel"], "auto_map": {"AutoModel": "absent.RewardModel"}}
ATHENE = {"architectures": ["CustomAutoModelForSequenceClassification"]}


def python(source, **options):
    Path("reward.py").write_text(source)
    return {"kind": "python", "function": "reward.py:reward", **options}


def scored(samples, *rewards, **sections):
    recipe = settings(device="cpu", score={"rewards": list(rewards)}, **sections)
    with start_workers(recipe, locate_models("", recipe.score.rewards, {}), ["scorer"]) as workers:
        return workers.scorer.score(samples, recipe.score.rewards)


def build(reward, weights=True, **sections):
    """A reward that asks a model, in this process."""
    recipe = settings(device="cpu", score={"rewards": [reward]}, **sections)
    [own] = recipe.score.rewards
    built = build_reward(own, own.local_model and locate_model(own.local_model), recipe)
    built.prepare(weights)
    return built


def value_model(folder, head, config, template=models.TEMPLATE):
    """Saves a decoder with one linear layer on top. Returns what that layer gives at a text's last token."""
    body, words = (
        models.random_model(auto_class=AutoModel, initializer_range=0.3, head_dim=32),
        models.tokenizer(template),
    )
    weight = torch.randn(1, body.config.hidden_size)
    words.cls_token = "<other_end>"
    words.save_pretrained(folder)
    tensors = {f"model.{name}": tensor for name, tensor in body.state_dict().items()} | {f"{head}.weight": weight}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(body.config.to_diff_dict() | config))

    def value_of(text):
        ids = torch.tensor([words.encode(text, add_special_tokens=False)])
        return (body(ids).last_hidden_state[0, -1] @ weight[0]).item()

    return value_of
