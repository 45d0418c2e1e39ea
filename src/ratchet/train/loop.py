"""The training loop, for every loss and backend."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import torch

from ratchet import progress
from ratchet.models.device import out_of_memory_advice
from ratchet.recipe.generate import Generate, Sampling
from ratchet.recipe.train import Train
from ratchet.records import Example, Step
from ratchet.seeds import derive_seed
from ratchet.train.backend import SHARD_MORE, Backend
from ratchet.train.divergence import Diverged, cause
from ratchet.train.logprobs import DUMMY, compute_outputs, outputs, response_logprobs
from ratchet.train.long_episodes import start_of, whole_of
from ratchet.train.losses.base import Batch, Loss, Needs, Response
from ratchet.train.micro_batches import BatchItem, MicroBatchItem, TokenBudget, assign_to_ranks, split_batch
from ratchet.train.schedule import Schedule
from ratchet.train.scores import compute_scores, is_reward_model, scores

SMALLER_MICRO_BATCHES = "Lower train.micro_batch_tokens or set train.gradient_checkpointing"

Metrics = dict[str, list[torch.Tensor]]
_NOTHING = torch.empty(0)


class TrainingLoop:
    """One stage's steps. `seed` fixes their order, so any of them can be the first after a resume."""

    def __init__(
        self,
        examples: Sequence[Example],
        loss: Loss,
        backend: Backend,
        seed: int,
        steps_before: int,
        sampling: Sampling,
        earlier_steps: int = 0,
    ) -> None:
        self._backend = backend
        self._settings = backend.settings
        self._budget = TokenBudget(self._settings.micro_batch_tokens, backend.packs)
        self._loss = loss
        self.needs = Needs.model_validate(loss)
        blocks = _blocks(examples, self.needs)
        batches = list(_batches(blocks, self._settings, seed))
        self.schedule = Schedule.of_stage(self._settings, len(batches), steps_before, earlier_steps)
        self.batches = batches[: self.schedule.steps_left(steps_before)]
        self.steps_cut = len(batches) - len(self.batches)
        """Those that would come after the schedule's end."""
        reached = {item for batch in self.batches for item in batch}
        self.items = [item for block in blocks for item in block if item in reached]
        self.examples = list(dict.fromkeys(example for item in self.items for example in item))
        self.unreached = {example for block in blocks for item in block for example in item} - set(self.examples)
        self._steps_before = steps_before
        self._max_new_tokens = sampling.max_new_tokens
        self._lags = isinstance(sampling, Generate) and bool(sampling.lag)
        is_policy_gradient = self.needs.trains_on == "advantages"
        self.temperature = (sampling.temperature or 1.0) if is_policy_gradient else 1.0
        self.needs_old = is_policy_gradient and len(self.batches) > 1

    def step(self, index: int) -> Step:
        batch_items, number = self.batches[index], self._steps_before + index + 1
        tokens = sum(len(item[0].token_ids) for item in batch_items)
        batch = Batch(number, len(batch_items), tokens, self._max_new_tokens, lags=self._lags)
        learning_rate = self.schedule.rate(number)
        items = list(split_batch(batch_items, self._budget))
        with out_of_memory_advice(SMALLER_MICRO_BATCHES):
            loss, metrics = self._accumulate(batch, items)
        with out_of_memory_advice(SHARD_MORE):  # the optimizer's moments are made here
            norm = self._backend.step(learning_rate)
        examples = list(dict.fromkeys(whole_of(example) for item in items for example in item.examples))
        if not (math.isfinite(loss) and math.isfinite(norm)):
            why = cause(examples, self._settings, self.needs, self.temperature, number > 1)
            raise Diverged(
                f"Training diverged at step {number}: the loss is {loss:g} and the gradient's norm {norm:g}. "
                f"No model was saved. {why}"
            )
        progress.advance(batch.size)
        return Step(number, loss, norm, learning_rate, batch.size, sum(map(len, examples)), metrics)

    def _accumulate(self, batch: Batch, items: list[MicroBatchItem]) -> tuple[float, dict[str, float]]:
        """Add up the gradient of the batch loss. Returns that loss, and the mean of each metric."""
        backend = self._backend
        split_off = list(dict.fromkeys(whole_of(item.examples[0]) for item in items if item.is_partial))
        constant = self._constant(split_off) if split_off else {}
        metrics: Metrics = defaultdict(list)
        for micro_batch in assign_to_ranks(items, backend.ranks, self._budget):
            if not micro_batch:
                _zero_loss_pass(backend)
                continue
            live = self._live([example for item in micro_batch for example in item.examples], metrics)
            losses = [loss for item in micro_batch for loss in self._losses(item, batch, live, constant, metrics)]
            backend.backward(torch.stack(losses).sum() * backend.ranks.size)  # the backend averages over ranks
        return _over_ranks(metrics, backend)

    def _live(self, examples: list[Example], metrics: Metrics) -> dict[Example, Response]:
        backend = self._backend
        if self.needs.trains_reward_model:
            return self._scored(examples, scores(backend, examples))
        found = outputs(backend.forward, examples, backend.placement.device, self.temperature, backend.packs)
        metrics["entropy"] += [output.entropy.detach() for output in found]
        return {each: Response(each, self.needs, *output) for each, output in zip(examples, found, strict=True)}

    def _constant(self, examples: list[Example]) -> dict[Example, Response]:
        backend, tensor = self._backend, partial(torch.tensor, device=self._backend.placement.device)
        if self.needs.trains_reward_model:
            known = compute_scores(backend, examples)
            return self._scored(list(known), tensor(list(known.values())))
        found = compute_outputs(backend.forward, backend, examples, self.temperature)
        return {each: Response(each, self.needs, *map(tensor, found[each])) for each in examples}

    def _scored(self, examples: list[Example], found: torch.Tensor) -> dict[Example, Response]:
        pairs = zip(examples, found, strict=True)
        return {each: Response(each, self.needs, _NOTHING, _NOTHING, score) for each, score in pairs}

    def _losses(
        self,
        item: MicroBatchItem,
        batch: Batch,
        live: dict[Example, Response],
        constant: dict[Example, Response],
        metrics: Metrics,
    ) -> Iterator[torch.Tensor]:
        own = {whole_of(each): _within_whole(live[each], constant) for each in item.examples}
        for examples in item.batch_items:
            responses = [own[each] if each in own else constant[each] for each in examples]
            loss = self._loss.compute(responses, batch := replace(batch, metrics=[]))
            if examples[0] in own and not start_of(item.examples[0]):  # what is split is recorded only once
                for name, values in [*batch.metrics, ("loss", loss)]:
                    metrics[name].append(values.detach().float().flatten())
            yield loss


def _within_whole(part: Response, constant: dict[Example, Response]) -> Response:
    """Of a part of an episode, the whole episode, with a gradient through only the part's tokens."""
    if (example := whole_of(part.example)) is part.example:
        return part
    whole, start = constant[example], start_of(part.example)
    end = start + len(part.logprobs)
    logprobs, entropy = (
        torch.cat([rest[:start], own, rest[end:]])
        for rest, own in [(whole.logprobs, part.logprobs), (whole._entropy, part._entropy)]
    )
    return Response(example, whole.needs, logprobs, entropy)


def idle_step(backend: Backend) -> None:
    """A step that leaves the weights as they are."""
    _zero_loss_pass(backend)
    backend.step(learning_rate=0.0)


def _over_ranks(metrics: Metrics, backend: Backend) -> tuple[float, dict[str, float]]:
    joined = {name: torch.cat(parts) for name, parts in metrics.items()}
    sums, counts = defaultdict[str, float](float), defaultdict[str, int](int)
    for part in backend.ranks.gather({name: (each.sum().item(), len(each)) for name, each in joined.items()}):
        for name, (total, count) in part.items():
            sums[name] += total
            counts[name] += count
    loss = sums.pop("loss")
    # The journal is JSON, which has no NaN.
    return loss, {name: total / counts[name] for name, total in sums.items() if counts[name] and math.isfinite(total)}


def _zero_loss_pass(backend: Backend) -> None:
    if is_reward_model(backend):
        output = scores(backend, [DUMMY])
    else:
        [output] = response_logprobs(backend.forward, [DUMMY], backend.placement.device, packed=backend.packs)
    backend.backward(output.sum() * 0)


def _blocks(examples: Sequence[Example], needs: Needs) -> list[list[BatchItem]]:
    """The items that stay together when they are shuffled.

    A group's pairs share forward passes, and its advantages sum to zero, so their noise cancels within one step.
    """
    if needs.trains_on == "responses":
        return [[(example,)] for example in examples]
    groups = (group for _, group in groupby(examples, key=lambda example: example.group))
    if needs.trains_on == "pairs":
        return [[(chosen, rejected) for chosen in group for rejected in chosen.beats] for group in groups]
    return [[(example,) for example in group] for group in groups]


def _batches(blocks: Sequence[list[BatchItem]], settings: Train, seed: int) -> Iterator[list[BatchItem]]:
    for epoch in range(settings.epochs):
        # Of the random module's methods, only random() is promised to be the same in every Python.
        shuffler = random.Random(derive_seed(seed, "epoch", epoch))
        order = [item for block in sorted(blocks, key=lambda _: shuffler.random()) for item in block]
        for start in range(0, len(order), settings.batch_size):
            yield order[start : start + settings.batch_size]
