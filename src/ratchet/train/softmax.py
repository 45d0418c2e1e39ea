"""From logits to log-probs and entropy, a few rows at a time. Autograd would keep several tensors of their size."""

from collections.abc import Iterator
from typing import Any

import torch

from ratchet.train.sizes import SOFTMAX_ELEMENTS


def logprobs_and_entropy(
    logits: torch.Tensor, targets: torch.Tensor, temperature: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """In float32, for logits of shape [tokens, vocabulary]."""
    return _Softmax.apply(logits, targets, temperature)


class _Softmax(torch.autograd.Function):
    """With z the logits over the temperature, d log p(t) / dz = onehot(t) - p, and dH / dz = -p (log p + H)."""

    @staticmethod
    def forward(context: Any, logits: torch.Tensor, targets: torch.Tensor, temperature: float) -> Any:
        picked, entropy = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
        for rows, logprobs in _chunks(logits, temperature):
            picked[rows] = logprobs.gather(-1, targets[rows, None])[:, 0]
            entropy[rows] = -_probabilities(logprobs).mul_(logprobs).sum(-1)
        context.save_for_backward(logits, targets, entropy)
        context.temperature = temperature
        context.set_materialize_grads(False)
        return picked, entropy

    @staticmethod
    def backward(context: Any, by_picked: torch.Tensor | None, by_entropy: torch.Tensor | None) -> Any:
        logits, targets, entropy = context.saved_tensors
        by_picked = torch.zeros_like(entropy) if by_picked is None else by_picked / context.temperature
        gradient = torch.empty_like(logits)
        for rows, logprobs in _chunks(logits, context.temperature):
            probabilities, factor = _probabilities(logprobs), -by_picked[rows, None]
            if by_entropy is not None:
                factor = factor - by_entropy[rows, None] / context.temperature * (logprobs + entropy[rows, None])
            gradient[rows] = probabilities.mul_(factor).scatter_add_(-1, targets[rows, None], by_picked[rows, None])
        return gradient, None, None


def _chunks(logits: torch.Tensor, temperature: float) -> Iterator[tuple[slice, torch.Tensor]]:
    size = max(SOFTMAX_ELEMENTS[logits.device.type] // logits.shape[-1], 1)
    for start in range(0, len(logits), size):
        chunk = logits[rows := slice(start, start + size)].float()
        yield rows, (chunk if temperature == 1 else chunk / temperature).log_softmax(-1)


def _probabilities(logprobs: torch.Tensor) -> torch.Tensor:
    """Also raises the lowest log-probs: a masked token's would give 0 times infinity, and a CPU is slow near 0."""
    return logprobs.clamp_(min=-50).exp()
