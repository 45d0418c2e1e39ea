"""The training loop, for every loss and backend."""

import math
import random
from collections.abc import Iterator, Sequence

import torch

from ratchet import progress
from ratchet.errors import RatchetError
from ratchet.models.batches import by_token_budget
from ratchet.models.device import out_of_memory_advice
from ratchet.recipe.sections import Train
from ratchet.records import Example, Step
from ratchet.seeds import derive_seed
from ratchet.train.backend import SHARD_MORE, Backend
from ratchet.train.logprobs import answer_logprobs
from ratchet.train.loss import Loss
from ratchet.train.sft import SupervisedLoss

LOSSES: dict[str, type[Loss]] = {"sft": SupervisedLoss}


class TrainingLoop:
    """One stage's steps. `seed` fixes their order, so any of them can be the first after a resume."""

    def __init__(self, examples: Sequence[Example], backend: Backend, settings: Train, seed: int, steps_before: int):
        self.batches = list(_batches(examples, settings, seed))
        self._backend = backend
        self._settings = settings
        self._steps_before = steps_before
        self._loss = LOSSES[settings.loss]()

    def step(self, index: int) -> Step:
        batch, number = self.batches[index], self._steps_before + index + 1
        learning_rate = self._settings.learning_rate * min(1.0, number / max(self._settings.warmup_steps, 1))
        with out_of_memory_advice("Lower train.micro_batch_tokens or set train.gradient_checkpointing"):
            loss = self._accumulate(batch)
        with out_of_memory_advice(SHARD_MORE):  # the optimizer's moments are made here
            norm = self._backend.step(learning_rate)
        if not (math.isfinite(loss) and math.isfinite(norm)):
            raise RatchetError(
                f"Training diverged at step {number}: the loss is {loss:g} and the gradient's norm {norm:g}. "
                "No model was saved. Start anew with a lower train.learning_rate."
            )
        progress.advance(len(batch))
        return Step(number, loss, norm, learning_rate, len(batch), sum(map(len, batch)))

    def _accumulate(self, batch: list[Example]) -> float:
        """Add up the gradient of the whole batch's loss, and return that loss."""
        backend, ranks = self._backend, self._backend.ranks
        by_length = sorted(batch, key=len)
        plans = [self._micro_batches(by_length[rank :: ranks.size]) for rank in range(ranks.size)]
        count, loss = self._loss.count(batch), 0.0
        for micro_batch in plans[ranks.rank]:
            logprobs = answer_logprobs(backend.forward, micro_batch, backend.placement.device)
            share = self._loss.total(micro_batch, logprobs) / count
            backend.backward(share * ranks.size)  # the backend averages over ranks, and the shares should add up
            loss += share.item()
        for _ in range(max(map(len, plans)) - len(plans[ranks.rank])):
            _weightless_pass(backend)
        return sum(ranks.gather(loss))

    def _micro_batches(self, examples: list[Example]) -> list[list[Example]]:
        packed = by_token_budget([len(example) for example in examples], self._settings.micro_batch_tokens)
        return [[examples[index] for index in indices] for indices in packed]


def idle_step(backend: Backend) -> None:
    """A step that leaves the weights as they are."""
    _weightless_pass(backend)
    backend.step(learning_rate=0.0)


def _weightless_pass(backend: Backend) -> None:
    """Adds nothing to the gradients, but makes the collective calls that the other ranks are waiting for."""
    logprobs = answer_logprobs(backend.forward, [Example([0], [0, 0])], backend.placement.device)
    backend.backward(torch.cat(logprobs).sum() * 0)


def _batches(examples: Sequence[Example], settings: Train, seed: int) -> Iterator[list[Example]]:
    for epoch in range(settings.epochs):
        # Of the random module's methods, only random() is promised to be the same in every Python.
        shuffler = random.Random(derive_seed(seed, "epoch", epoch))
        order = sorted(examples, key=lambda _: shuffler.random())
        for start in range(0, len(order), settings.batch_size):
            yield order[start : start + settings.batch_size]
