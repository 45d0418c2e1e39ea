"""Linear layers for one packed row of float32 tokens on a CPU, where they are most of the time."""

from typing import Any

import torch

from ratchet.models.products import add_gradient, limit_kept_kernels, times


def suit_to_cpu(model: Any) -> None:
    """For an architecture that can be packed, and only unsharded: weights' gradients bypass autograd's hooks."""
    if model.device.type != "cpu":
        return
    limit_kept_kernels()
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = _Linear
    embeddings, output = model.get_input_embeddings(), model.get_output_embeddings()
    # The output layer has made their gradient by then, and a few rows are added to it.
    embeddings.sparse = output is not None and embeddings.weight is output.weight


class _Linear(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.shape[:-2] != (1,) or input.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        tokens = input.squeeze(0)
        output = _Product.apply(tokens, self.weight) if torch.is_grad_enabled() else times(tokens, self.weight)
        return (output if self.bias is None else output + self.bias)[None]


class _Product(torch.autograd.Function):
    """Adds to the weight's gradient in place. Autograd would make another of that size for each micro-batch."""

    @staticmethod
    def forward(context: Any, tokens: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(tokens if weight.requires_grad else None)
        context.weight = weight
        return times(tokens, weight)

    @staticmethod
    def backward(context: Any, by_output: torch.Tensor) -> Any:
        [tokens], weight = context.saved_tensors, context.weight
        if weight.requires_grad:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            add_gradient(weight.grad, by_output, tokens)
        return times(by_output, weight.T) if context.needs_input_grad[0] else None, None
