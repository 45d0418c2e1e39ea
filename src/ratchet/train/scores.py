"""The forward pass of a reward model in training."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from transformers.modeling_outputs import TokenClassifierOutput

from ratchet import progress
from ratchet.models.batches import pad
from ratchet.models.packing import Packed, logits_at
from ratchet.records import Example
from ratchet.train.backend import Backend
from ratchet.train.logprobs import DUMMY
from ratchet.train.micro_batches import MicroBatchItem, TokenBudget, assign_to_ranks


def score_every_token(classifier: Any) -> None:
    """A classifier's own `forward` gives one score for a row, and a packed row holds many conversations."""
    classifier.forward = partial(_forward, classifier)
    classifier.scores_every_token = True


def is_reward_model(backend: Backend) -> bool:
    return getattr(backend.model, "scores_every_token", False)


def scores(backend: Backend, examples: Sequence[Example]) -> torch.Tensor:
    """The head's output at each example's last token, in float32."""
    progress.pulse()
    rows, device = [each.prompt_token_ids + each.token_ids for each in examples], backend.placement.device
    if backend.packs:
        packed = Packed(rows, device)
        return logits_at(backend.forward, packed)[[places[-1] for places in packed.places], 0].float()
    ids, mask = pad(rows, device)
    logits = backend.forward(input_ids=ids, attention_mask=mask, use_cache=False).logits
    return logits[range(len(rows)), [len(row) - 1 for row in rows], 0].float()


@torch.no_grad()
def compute_scores(backend: Backend, examples: Sequence[Example]) -> dict[Example, float]:
    """Without gradients. The ranks share the work, and each gets all results."""
    budget = TokenBudget(backend.settings.micro_batch_tokens, backend.packs)
    places = {example: place for place, example in enumerate(examples)}
    found: dict[int, float] = {}
    for micro_batch in assign_to_ranks([MicroBatchItem([each], []) for each in examples], backend.ranks, budget):
        mine = [item.examples[0] for item in micro_batch]
        found.update(zip((places[each] for each in mine), scores(backend, mine or [DUMMY]).tolist(), strict=False))
    return {examples[place]: score for part in backend.ranks.gather(found) for place, score in part.items()}


def _forward(classifier: Any, logits_to_keep: object = None, labels: object = None, **inputs: Any) -> Any:
    given = {name: value for name, value in inputs.items() if value is not None}  # peft passes every keyword
    return TokenClassifierOutput(logits=classifier.score(classifier.base_model(**given).last_hidden_state))
