"""Three episodes, and their distillation loss computed directly: a forward pass for each call."""

import torch

from ratchet.calls import from_calls
from ratchet.records import Example
from tests.support import models
from tests.support.data import sample

_EXTENDED = [([0, 9], [7, 6, 1]), ([0, 9, 7, 6, 1, 20, 21], [8, 1])]
EPISODES = [[([0, 9], [7, 30, 31, 1])], _EXTENDED, [*_EXTENDED, ([0, 9, 6, 1, 22], [5, 1])]]
"""One call; two in one row; and a third after history was rewritten."""
ADVANTAGES = [1.0, 0.0, -0.4]


def teacher():
    return models.random_model(seed=5, vocab_size=261, initializer_range=0.2)


def one_by_one(model, calls):
    found = []
    for seen, written in calls:
        logprobs = model(input_ids=torch.tensor([seen + written])).logits[0, len(seen) - 1 : -1].log_softmax(-1)
        found.append(logprobs[range(len(written)), written])
    return torch.cat(found)


def examples():
    return [Example(**from_calls(calls)._asdict()) for calls in EPISODES]


def samples(student):
    def scored(k, calls):
        own, taught = (one_by_one(model, calls).tolist() for model in (student, teacher()))
        fields = from_calls(calls)._asdict() | {"logprobs": own, "teacher_logprobs": taught}
        return sample(k=k, origin="sampled", advantage=ADVANTAGES[k], **fields)

    return [scored(k, calls) for k, calls in enumerate(EPISODES)]


def directly(student, weight):
    """The mean over tokens of weight * (log p - log q) - A, and REINFORCE's gradient for that cost."""
    own, taught = (torch.cat([one_by_one(model, calls) for calls in EPISODES]) for model in (student, teacher()))
    advantages = [each for each, calls in zip(ADVANTAGES, EPISODES, strict=True) for _, ids in calls for _ in ids]
    cost = (weight * (own - taught) - torch.tensor(advantages)).detach()
    gradients = torch.autograd.grad((cost * own).mean(), list(student.parameters()))
    return cost.mean().item(), torch.cat([each.flatten() for each in gradients])
