"""The forward pass of training."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

from ratchet import progress
from ratchet.calls import to_rows
from ratchet.models.batches import pad
from ratchet.models.packing import Packed, logits_at
from ratchet.models.vision import Sight
from ratchet.records import Example
from ratchet.train.backend import Backend, layers
from ratchet.train.long_episodes import whole_of
from ratchet.train.micro_batches import MicroBatchItem, TokenBudget, assign_to_ranks, parts_of
from ratchet.train.output_layer import logprobs_from

Forward = Callable[..., Any]

DUMMY = Example([0], [0, 0])
"""For a rank that has nothing to compute, and must still make the collective calls that the others wait for."""


class Output(NamedTuple):
    """For each token of one response."""

    logprobs: torch.Tensor
    entropy: torch.Tensor


class _Input(NamedTuple):
    """One row of an example."""

    ids: list[int]
    predicting: list[int]
    """The places that are followed by one of the model's own tokens."""
    example: Example


def outputs(
    model: Forward, examples: Sequence[Example], device: torch.device, temperature: float = 1.0, packed: bool = False
) -> list[Output]:
    """Logits are computed only where they predict a response's token."""
    progress.pulse()
    rows = [row for example in examples for row in _inputs(example) if row.predicting]
    forward = partial(_packed_logits if packed else _padded_logits, model, rows, device)
    targets = torch.tensor([token for example in examples for token in example.token_ids], device=device)
    sizes = [len(example.token_ids) for example in examples]
    logprobs, entropy = logprobs_from(forward, targets, temperature)
    return list(map(Output, logprobs.split(sizes), entropy.split(sizes)))


def response_logprobs(
    model: Forward, examples: Sequence[Example], device: torch.device, temperature: float = 1.0, packed: bool = False
) -> list[torch.Tensor]:
    return [output.logprobs for output in outputs(model, examples, device, temperature, packed)]


def compute_logprobs(
    model: Forward, backend: Backend, examples: Sequence[Example], temperature: float
) -> dict[Example, list[float]]:
    return {each: found[0] for each, found in compute_outputs(model, backend, examples, temperature).items()}


@torch.no_grad()
def compute_outputs(
    model: Forward, backend: Backend, examples: Sequence[Example], temperature: float
) -> dict[Example, tuple[list[float], list[float]]]:
    """Log-probs and entropies without gradients. The ranks share the work, and each gets all results."""
    budget = TokenBudget(backend.settings.micro_batch_tokens, backend.packs)
    parts = [part for example in dict.fromkeys(examples) for part in parts_of(example, budget)]
    places = {part: place for place, part in enumerate(parts)}
    found: dict[int, list[list[float]]] = {}
    for micro_batch in assign_to_ranks([MicroBatchItem([part], []) for part in parts], backend.ranks, budget):
        mine = [item.examples[0] for item in micro_batch]
        made = outputs(model, mine or [DUMMY], backend.placement.device, temperature, backend.packs)
        found |= {places[part]: torch.stack(output).tolist() for part, output in zip(mine, made, strict=False)}
    joined = {example: (list[float](), list[float]()) for example in examples}
    for place, (logprobs, entropy) in sorted(each for share in backend.ranks.gather(found) for each in share.items()):
        joined[whole_of(parts[place])][0].extend(logprobs)
        joined[whole_of(parts[place])][1].extend(entropy)
    return joined


def _inputs(example: Example) -> list[_Input]:
    """The loss mask is applied here, for every loss and backend."""
    rows = to_rows(example.prompt_token_ids, example.token_ids, example.calls)
    return [_Input(row.ids[:-1], [place - 1 for span in row.own for place in span], example) for row in rows]


def _packed_logits(model: Forward, rows: Sequence[_Input], device: torch.device) -> torch.Tensor:
    packed = Packed([row.ids for row in rows], device)
    predicting = [places[each] for places, row in zip(packed.places, rows, strict=True) for each in row.predicting]
    return logits_at(model, packed, torch.tensor(predicting, device=device))


def _padded_logits(model: Forward, rows: Sequence[_Input], device: torch.device) -> torch.Tensor:
    ids, _ = pad([row.ids for row in rows], device)
    predicting = torch.zeros(ids.shape, dtype=torch.bool)
    for number, row in enumerate(rows):
        predicting[number, row.predicting] = True
    # Padding comes last, where causal attention cannot see it, so no mask is needed.
    inputs: dict[str, Any] = {"input_ids": ids, "use_cache": False, "logits_to_keep": predicting.to(device)}
    if any(row.example.images for row in rows):
        inputs["sight"] = Sight([row.example.images() if row.example.images else None for row in rows])
    return model(**inputs).logits.flatten(0, -2)


def recompute_activations(model: torch.nn.Module) -> None:
    """Gradient checkpointing. transformers' own works only in training mode, which would turn dropout on."""
    for layer in layers(model):
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
