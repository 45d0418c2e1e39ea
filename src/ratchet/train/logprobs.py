"""The forward pass of training."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from ratchet.models.batches import pad
from ratchet.records import Example
from ratchet.train.backend import layers


def answer_logprobs(
    model: Callable[..., Any], examples: Sequence[Example], device: torch.device, temperature: float = 1.0
) -> list[torch.Tensor]:
    """For each example, the log-probs of its answer's tokens. Logits are computed at those positions alone."""
    ids, _ = pad([example.prompt_token_ids + example.token_ids for example in examples], device)
    predicts_answer = torch.zeros_like(ids[:, :-1], dtype=torch.bool)
    for row, example in enumerate(examples):
        predicts_answer[row, len(example.prompt_token_ids) - 1 : len(example) - 1] = True
    # Padding comes last, where causal attention cannot see it, so no mask is needed.
    logits = model(input_ids=ids[:, :-1], use_cache=False, logits_to_keep=predicts_answer).logits.float()
    targets = ids[:, 1:][predicts_answer]
    if temperature != 1:
        logits = logits / temperature
    logprobs = -torch.nn.functional.cross_entropy(logits.view(len(targets), -1), targets, reduction="none")
    return list(logprobs.split([len(example.token_ids) for example in examples]))


def recompute_activations(model: torch.nn.Module) -> None:
    """Gradient checkpointing. transformers' own works only in training mode, which would turn dropout on."""
    for layer in layers(model):
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
