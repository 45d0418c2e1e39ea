"""Picks each row's next token from its logits."""

from collections.abc import Sequence

import torch

from ratchet.models.batches import pad
from ratchet.recipe.generate import Sampling

_LIKELY = 1024
_BLOCK = 256


def choose(
    logits: torch.Tensor,
    uniform: torch.Tensor,
    seen: Sequence[list[int]] | None,
    sampling: Sampling,
    banned: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens and their log-probs, for logits of shape [rows, vocabulary], which are overwritten.

    Each row's randomness is its one number in `uniform`, so it does not depend on the other rows. `seen` lists the
    tokens under the repetition penalty, and `banned` ids are never chosen. The log-probs ignore those two, top-k
    and top-p.
    """
    scaled = logits.float().contiguous()
    scaled.nan_to_num_(nan=0.0, posinf=1e30, neginf=-1e30)  # a ruined model must still be measured
    if sampling.temperature not in (0, 1):
        scaled /= sampling.temperature
    scaled -= (peak := scaled.amax(-1, keepdim=True))
    weights = scaled.exp()
    totals = weights.sum(-1, keepdim=True)
    scores = scaled if seen is None else _penalized(scaled + peak, seen, sampling.repetition_penalty)
    if banned is not None:
        scores = scores.index_fill(-1, banned, -torch.inf)
    if sampling.temperature:
        tokens = _sample(weights if scores is scaled else scores.softmax(-1), uniform, sampling)
    else:
        tokens = scores.argmax(-1, keepdim=True)
    return tokens[:, 0], (scaled.gather(-1, tokens) - totals.log())[:, 0]


def _penalized(scores: torch.Tensor, seen: Sequence[list[int]], penalty: float) -> torch.Tensor:
    ids, real = pad(seen, scores.device)
    ids = torch.where(real.bool(), ids, ids[:, :1])
    before = scores.gather(-1, ids)
    return scores.scatter_(-1, ids, torch.where(before < 0, before * penalty, before / penalty))


def _sample(weights: torch.Tensor, uniform: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    if not sampling.top_k and sampling.top_p == 1:
        return _invert_by_blocks(weights, uniform)
    # Sorting a whole vocabulary is slow, and rarely needed.
    likely, candidates = weights.topk(min(sampling.top_k or _LIKELY, weights.shape[-1]))
    enough = sampling.top_p * (likely if sampling.top_k else weights).sum(-1, keepdim=True)
    if (likely.sum(-1, keepdim=True) < enough).any():
        likely, candidates = weights.sort(descending=True)
    beyond = likely.cumsum(-1) - likely >= enough
    return candidates.gather(-1, _invert(likely.masked_fill(beyond, 0), uniform[:, None])[0])


def _invert_by_blocks(weights: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
    """First a block and then a token in it, because a running sum over the vocabulary is slow."""
    if spare := -weights.shape[-1] % _BLOCK:
        weights = torch.nn.functional.pad(weights, (0, spare))
    blocks = weights.unflatten(-1, (-1, _BLOCK))
    block, within = _invert(blocks.sum(-1), uniform[:, None])
    return block * _BLOCK + _invert(blocks.take_along_dim(block[..., None], 1)[:, 0], within)[0]


def _invert(weights: torch.Tensor, share: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The first index whose cumulative weight reaches a share of the total, and the share of its own that this takes.

    Shares are in (0, 1], so the index is never one of no weight.
    """
    cumulative = torch.nn.functional.pad(weights.cumsum(-1), (1, 0))
    target = share * cumulative[:, -1:]
    index = torch.searchsorted(cumulative, target).clamp(1, weights.shape[-1]) - 1
    before, after = cumulative.gather(-1, index), cumulative.gather(-1, index + 1)
    return index, (target - before) / (after - before)
