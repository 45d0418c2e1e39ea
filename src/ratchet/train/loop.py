"""The training loop."""

import math
import random
from collections.abc import Iterator, Sequence

from ratchet import progress
from ratchet.errors import RatchetError
from ratchet.models.batches import by_token_budget
from ratchet.models.device import out_of_memory_advice
from ratchet.recipe.sections import Train
from ratchet.records import Example, Step
from ratchet.seeds import derive_seed
from ratchet.train.backend import Backend
from ratchet.train.logprobs import answer_logprobs
from ratchet.train.loss import Loss
from ratchet.train.sft import SupervisedLoss

LOSSES: dict[str, type[Loss]] = {"sft": SupervisedLoss}


def train(examples: Sequence[Example], backend: Backend, settings: Train, seed: int, steps_before: int) -> list[Step]:
    """Train on the examples in an order that `seed` fixes. The warm-up counts the `steps_before` these."""
    loss = LOSSES[settings.loss]()
    steps = []
    with out_of_memory_advice("Lower train.micro_batch_tokens or set train.gradient_checkpointing"):
        for number, batch in enumerate(_batches(examples, settings, seed), steps_before + 1):
            learning_rate = settings.learning_rate * min(1.0, number / max(settings.warmup_steps, 1))
            value = _accumulate(batch, backend, loss, settings.micro_batch_tokens)
            norm = backend.step(learning_rate)
            if not (math.isfinite(value) and math.isfinite(norm)):
                raise RatchetError(
                    f"Training diverged at step {number}: the loss is {value:g} and the gradient's norm {norm:g}. "
                    "No model was saved. Lower train.learning_rate."
                )
            steps.append(Step(number, value, norm, learning_rate, len(batch), sum(map(len, batch))))
            progress.advance(len(batch))
    return steps


def _batches(examples: Sequence[Example], settings: Train, seed: int) -> Iterator[list[Example]]:
    for epoch in range(settings.epochs):
        # Of the random module's methods, only random() is promised to be the same in every Python.
        shuffler = random.Random(derive_seed(seed, "epoch", epoch))
        order = sorted(examples, key=lambda _: shuffler.random())
        for start in range(0, len(order), settings.batch_size):
            yield order[start : start + settings.batch_size]


def _accumulate(batch: list[Example], backend: Backend, loss: Loss, budget: int) -> float:
    count, value = loss.count(batch), 0.0
    for indices in by_token_budget([len(example) for example in batch], budget):
        micro_batch = [batch[index] for index in indices]
        with backend.placement.autocast():
            logprobs = answer_logprobs(backend.model, micro_batch, backend.placement.device)
        share = loss.total(micro_batch, logprobs) / count
        backend.backward(share)
        value += share.item()
    return value
