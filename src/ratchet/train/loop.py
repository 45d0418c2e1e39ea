"""The training loop, for every loss and backend."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pkgutil import resolve_name

import torch

from ratchet import progress
from ratchet.models.device import out_of_memory_advice
from ratchet.recipe.train import LOSSES, Train
from ratchet.records import Example, Step
from ratchet.seeds import derive_seed
from ratchet.train.backend import SHARD_MORE, Backend
from ratchet.train.divergence import Diverged, cause
from ratchet.train.logprobs import FILLER, answer_logprobs, measure, outputs
from ratchet.train.loss import Case, Loss, Output
from ratchet.train.pieces import Budget, Piece, cut, deal

SMALLER_MICRO_BATCHES = "Lower train.micro_batch_tokens or set train.gradient_checkpointing"

Figures = dict[str, list[torch.Tensor]]


class TrainingLoop:
    """One stage's steps. `seed` fixes their order, so any of them can be the first after a resume."""

    def __init__(
        self, examples: Sequence[Example], backend: Backend, seed: int, steps_before: int, temperature: float = 1.0
    ) -> None:
        """`temperature` is the sampler's."""
        self._backend = backend
        self._settings = backend.settings
        self._budget = Budget(self._settings.micro_batch_tokens, backend.packs)
        self._loss: type[Loss] = resolve_name(LOSSES[self._settings.loss].implementation)
        runs = self._loss.arrange(examples)
        self.cases = [case for run in runs for case in run]
        self.examples = list(dict.fromkeys(example for case in self.cases for example in case))
        self.batches = list(_batches(runs, self._settings, seed))
        self._steps_before = steps_before
        self.temperature = temperature if self._loss.at_sampling_temperature else 1.0
        self.needs_old = self._loss.compares_with_old and len(self.batches) > 1

    def step(self, index: int) -> Step:
        batch, number = self.batches[index], self._steps_before + index + 1
        learning_rate = self._settings.learning_rate * min(1.0, number / max(self._settings.warmup_steps, 1))
        pieces = list(cut(batch, self._budget))
        with out_of_memory_advice(SMALLER_MICRO_BATCHES):
            loss, figures = self._accumulate(self._loss(self._settings, batch), pieces)
        with out_of_memory_advice(SHARD_MORE):  # the optimizer's moments are made here
            norm = self._backend.step(learning_rate)
        if not (math.isfinite(loss) and math.isfinite(norm)):
            why = cause([each for case in batch for each in case], self._settings, self.temperature, number > 1)
            raise Diverged(
                f"Training diverged at step {number}: the loss is {loss:g} and the gradient's norm {norm:g}. "
                f"No model was saved. {why}"
            )
        progress.advance(len(batch))
        tokens = sum(len(example) for piece in pieces for example in piece.examples)
        return Step(number, loss, norm, learning_rate, len(batch), tokens, figures)

    def _accumulate(self, loss: Loss, pieces: list[Piece]) -> tuple[float, dict[str, float]]:
        """Add up the gradient of the whole step's loss. Returns that loss, and the mean of each figure."""
        backend, device = self._backend, self._backend.placement.device
        apart = [piece.examples[0] for piece in pieces if piece.is_partial]
        measured = measure(backend.forward, backend, apart, self.temperature) if apart else {}
        held = {
            each: Output(each, torch.tensor(known, device=device), torch.empty(0)) for each, known in measured.items()
        }
        figures: Figures = defaultdict(list)
        for micro_batch in deal(pieces, backend.ranks, self._budget):
            if not micro_batch:
                _weightless_pass(backend)
                continue
            examples = [example for piece in micro_batch for example in piece.examples]
            live = {
                each.example: each
                for each in outputs(backend.forward, examples, device, self.temperature, backend.packs)
            }
            figures["entropy"] += [output.entropy.detach() for output in live.values()]
            shares = [share for piece in micro_batch for share in _shares(loss, piece, live, held, figures)]
            backend.backward(torch.stack(shares).sum() * backend.ranks.size)  # the backend averages over ranks
        return _over_ranks(figures, backend)


def idle_step(backend: Backend) -> None:
    """A step that leaves the weights as they are."""
    _weightless_pass(backend)
    backend.step(learning_rate=0.0)


def _shares(
    loss: Loss, piece: Piece, live: dict[Example, Output], held: dict[Example, Output], figures: Figures
) -> Iterator[torch.Tensor]:
    for case in piece.cases:
        share, own = loss.share([live[each] if each in piece.examples else held[each] for each in case])
        if case[0] in piece.examples:  # a pair that is in two pieces is recorded once
            for name, values in (own | {"loss": share}).items():
                figures[name].append(values.detach().float().flatten())
        yield share


def _over_ranks(figures: Figures, backend: Backend) -> tuple[float, dict[str, float]]:
    joined = {name: torch.cat(parts) for name, parts in figures.items()}
    sums, counts = defaultdict[str, float](float), defaultdict[str, int](int)
    for part in backend.ranks.gather({name: (each.sum().item(), len(each)) for name, each in joined.items()}):
        for name, (total, count) in part.items():
            sums[name] += total
            counts[name] += count
    return sums.pop("loss"), {name: total / counts[name] for name, total in sums.items()}


def _weightless_pass(backend: Backend) -> None:
    [logprobs] = answer_logprobs(backend.forward, [FILLER], backend.placement.device, packed=backend.packs)
    backend.backward(logprobs.sum() * 0)


def _batches(runs: Sequence[list[Case]], settings: Train, seed: int) -> Iterator[list[Case]]:
    for epoch in range(settings.epochs):
        # Of the random module's methods, only random() is promised to be the same in every Python.
        shuffler = random.Random(derive_seed(seed, "epoch", epoch))
        order = [case for run in sorted(runs, key=lambda _: shuffler.random()) for case in run]
        for start in range(0, len(order), settings.batch_size):
            yield order[start : start + settings.batch_size]
