"""Picks each row's next token from its logits."""

import torch

from ratchet.recipe.sections import Sampling

_LIKELY = 1024


def choose(
    logits: torch.Tensor, uniform: torch.Tensor, seen: torch.Tensor | None, sampling: Sampling
) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens and their log-probs, for logits of shape [rows, vocabulary].

    Each row's randomness is its one number in `uniform`, so it does not depend on the other rows. `seen` marks the
    tokens under the repetition penalty. The log-probs ignore that penalty, top-k and top-p.
    """
    logits = logits.float().nan_to_num(nan=0.0, posinf=1e30, neginf=-1e30)  # a ruined model must still be measured
    scaled = scores = logits / (sampling.temperature or 1.0)
    if seen is not None:
        penalty = sampling.repetition_penalty
        scores = torch.where(seen, torch.where(scaled < 0, scaled * penalty, scaled / penalty), scaled)
    tokens = _sample(scores, uniform, sampling) if sampling.temperature else scores.argmax(-1, keepdim=True)
    return tokens[:, 0], scaled.log_softmax(-1).gather(-1, tokens)[:, 0]


def _sample(scores: torch.Tensor, uniform: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    vocabulary = scores.shape[-1]
    if sampling.top_k:
        scores, candidates = scores.topk(min(sampling.top_k, vocabulary))
        probabilities = scores.softmax(-1)
    elif sampling.top_p < 1:
        # Sorting a whole vocabulary is slow, and rarely needed.
        probabilities, candidates = scores.softmax(-1).topk(min(_LIKELY, vocabulary))
        if (probabilities.sum(-1) < sampling.top_p).any():
            probabilities, candidates = scores.softmax(-1).sort(descending=True)
    else:
        return _invert(scores.softmax(-1), uniform)
    beyond = probabilities.cumsum(-1) - probabilities >= sampling.top_p
    return candidates.gather(-1, _invert(probabilities.masked_fill(beyond, 0), uniform))


def _invert(weights: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
    """The first index whose cumulative weight reaches a share of the total in (0, 1]: never one of no weight."""
    cumulative = weights.cumsum(-1)
    targets = uniform[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, targets).clamp(max=weights.shape[-1] - 1)
