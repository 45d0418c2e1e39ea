"""Applies the output layer to a chunk of tokens at a time, since logits can be the largest tensor of a step.

Each chunk is reduced to log-probs at once, and computed again in the backward pass. All chunks are within one call of
the layer, so sharded backends gather its weight once, whatever a rank's number of tokens.
"""

from collections.abc import Callable
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from ratchet.train.sizes import MOST_LOGITS
from ratchet.train.softmax import logprobs_and_entropy

Transform = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class _Request:
    targets: torch.Tensor
    temperature: float
    is_reduced: bool = False


_request: ContextVar[_Request | None] = ContextVar("request", default=None)


def logprobs_from(
    forward: Callable[[], torch.Tensor], targets: torch.Tensor, temperature: float
) -> tuple[torch.Tensor, ...]:
    """The targets' log-probs, and the entropy at each. `forward` runs a model, and returns a row for each target."""
    token = _request.set(request := _Request(targets, temperature))
    try:
        rows = forward()
    finally:
        _request.reset(token)
    return rows.unbind(-1) if request.is_reduced else logprobs_and_entropy(rows, targets, temperature)


def chunk_output_layer(model: Any) -> None:
    """Within `logprobs_from`. A model whose output layer is not a plain one, or has an adapter, is left as it is."""
    model = model.get_base_model() if hasattr(model, "peft_config") else model
    head, whole = model.get_output_embeddings(), model.forward
    if not isinstance(head, torch.nn.Linear) or not (finish := _after_the_layer(model, head)):
        return

    @wraps(whole)
    def forward(*arguments: Any, **inputs: Any) -> Any:
        request, reduced = _request.get(), []
        if request is None or len(request.targets) * head.out_features <= MOST_LOGITS:
            return whole(*arguments, **inputs)

        def set_aside(_: Any, given: Any, output: torch.Tensor) -> torch.Tensor:
            """The model would scale it like logits. This hook is the last, so the backend's have seen it."""
            reduced.append(output)
            return given[0].new_zeros(1, 1, head.out_features)

        head.forward = partial(_reduce, head, finish, request)  # type: ignore[method-assign]
        try:
            with head.register_forward_hook(set_aside):
                output = whole(*arguments, **inputs)
        finally:
            del head.forward
        [output.logits], request.is_reduced = reduced, True
        return output

    model.forward = forward


def _reduce(head: Any, finish: Transform, request: _Request, states: torch.Tensor) -> torch.Tensor:
    def of_chunk(states: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = finish(type(head).forward(head, states[None])).squeeze(0).contiguous()
        return torch.stack(logprobs_and_entropy(logits, targets, request.temperature), -1)[None]

    count = -(-len(request.targets) // max(MOST_LOGITS // head.out_features, 1))
    chunks = zip(states.flatten(0, -2).tensor_split(count), request.targets.tensor_split(count), strict=True)
    return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks], 1)


def _after_the_layer(model: Any, head: torch.nn.Linear) -> Transform | None:
    """What the model does to its logits, such as capping them: its own forward pass, with every layer left out."""
    names = list(model._modules)
    head_name = next((name for name in names if model._modules[name] is head), None)
    shell = copy(model)

    def finish(logits: torch.Tensor) -> torch.Tensor:
        shell.__dict__["_modules"] = dict.fromkeys(names, _Body(logits)) | {head_name: lambda _: logits}
        try:
            return own_forward(shell, input_ids=logits.new_zeros(1, 1, dtype=torch.long), use_cache=False).logits
        finally:
            shell.__dict__["_modules"] = {}

    own_forward, trial = type(model).forward, torch.zeros(1, 2, head.out_features)
    try:
        return finish if head_name and len(names) == 2 and finish(trial).shape == trial.shape else None
    except (AttributeError, TypeError, ValueError):  # it needs more of its layers than their outputs
        return None


class _Body:
    """Stands in for the layers before the output layer, and for their output."""

    def __init__(self, logits: torch.Tensor) -> None:
        self.last_hidden_state = logits.detach()

    def __call__(self, *_: Any, **__: Any) -> "_Body":
        return self

    def __getitem__(self, _: int) -> torch.Tensor:
        return self.last_hidden_state

    def __getattr__(self, _: str) -> None:
        return None
