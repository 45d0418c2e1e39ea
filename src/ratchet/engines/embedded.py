"""The `transformers` engine: samples from a model in this process."""

import random
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Protocol

import torch

from ratchet import progress
from ratchet.engines.choose import choose
from ratchet.engines.packed import PackedBatch, fill_gaps
from ratchet.engines.padded import PaddedBatch
from ratchet.engines.protocol import Completion, Request
from ratchet.models.chat import ChatFormat
from ratchet.models.device import Placement, out_of_memory_advice, release_memory
from ratchet.models.load import load_weights
from ratchet.models.locate import ModelFolder
from ratchet.models.packing import can_pack
from ratchet.recipe import Recipe
from ratchet.recipe.generate import Sampling
from ratchet.records import FinishReason, Image

_Key = tuple[tuple[int, ...], tuple[Image, ...]]
"""Equal for prompts that the model cannot tell apart."""


@dataclass
class _Answer:
    request: Request
    random: random.Random
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    @property
    def prompt(self) -> _Key:
        images = self.request.with_images.images if self.request.with_images else ()
        return tuple(self.request.token_ids), tuple(images)

    @property
    def seen(self) -> list[int]:
        return self.request.token_ids + self.token_ids

    @property
    def completion(self) -> Completion:
        assert self.finish_reason
        return Completion(self.token_ids, self.logprobs, self.finish_reason)


class Batch(Protocol):
    """The texts being written, one a row, with what the model remembers of them."""

    takes_latecomers: bool
    """Whether rows can be added while others are under way."""

    def add(self, prompts: Sequence[Request]) -> torch.Tensor:
        """Append a row for each. Returns the logits of their first tokens."""

    def keep(self, rows: Sequence[int]) -> None:
        """Go on with these rows, in the order of `fill_gaps`. One that is named again is copied."""

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        """Extend each row by its token. Returns the logits of the next."""


class EmbeddedEngine:
    """A prompt's answers share a row until they differ, and a finished answer's place goes to one that waits."""

    def __init__(
        self,
        model: Any,
        chat: ChatFormat,
        placement: Placement,
        recipe: Recipe,
        batch_setting: str = "generate.batch_size",
    ) -> None:
        """`model` is the trainer's, or None until `load` is called."""
        self._model = model
        self._chat = chat
        self._placement = placement
        self._batch_size = recipe.generate.batch_size
        self._advice = f"Lower {batch_setting}"
        self._trust = recipe.trust_remote_code
        self._banned: torch.Tensor | None = None

    def load(self, weights: ModelFolder) -> None:
        self._model = None  # the old weights leave the device before the new ones arrive
        self._model = load_weights(self._chat.auto_class, weights, self._placement.dtype, self._trust)
        self.unpark()

    def park(self) -> None:
        if self._model is not None:
            self._model.to("cpu")
            release_memory()

    def unpark(self) -> None:
        if self._model is not None:
            with out_of_memory_advice("Use the vllm engine, which can spread a model over several GPUs"):
                self._model.to(self._placement.device)

    def close(self) -> None:
        self._model = None

    def complete(self, shards: Iterable[Sequence[Request]], sampling: Sampling) -> Iterator[list[list[Completion]]]:
        for requests in shards:
            groups = [[_Answer(each, random.Random(seed)) for seed in each.seeds] for each in requests]
            with out_of_memory_advice(self._advice), torch.no_grad(), self._placement.autocast():
                self._decode(_queue(chain.from_iterable(groups), self._batch_size), sampling)
            yield [[answer.completion for answer in group] for group in groups]

    def _decode(self, waiting: deque[list[_Answer]], sampling: Sampling) -> None:
        batch = self._new_batch(min(self._batch_size, sum(map(len, waiting))))
        rows: list[list[_Answer]] = []
        logits = torch.empty(0, device=self._placement.device)
        while rows or waiting:
            progress.pulse()
            if groups := self._admit(waiting, sum(map(len, rows)), batch):
                first = batch.add([group[0].request for group in groups])
                logits = torch.cat([logits, first]) if rows else first
                rows += groups
            self._write_next_tokens(rows, logits, sampling)
            branches = list(map(_branches, rows))
            order = fill_gaps(list(map(len, branches)))
            if order != list(range(len(rows))):
                batch.keep(order)
            if rows := [branches[row].pop() for row in order]:
                logits = batch.step(torch.tensor([row[0].token_ids[-1] for row in rows], device=logits.device))

    def _new_batch(self, most_rows: int) -> Batch:
        model, device = self._model, self._placement.device
        return PackedBatch(model, device, most_rows) if can_pack(model) else PaddedBatch(model, self._chat, device)

    def _write_next_tokens(self, rows: list[list[_Answer]], logits: torch.Tensor, sampling: Sampling) -> None:
        answers = list(chain.from_iterable(rows))
        if len(answers) > len(rows):
            logits = logits[[number for number, row in enumerate(rows) for _ in row]]
        uniform = torch.tensor([1 - answer.random.random() for answer in answers], device=logits.device)
        seen = [answer.seen for answer in answers] if sampling.repetition_penalty != 1 else None
        tokens, logprobs = choose(logits, uniform, seen, sampling, self._padding(logits))
        for answer, token, logprob in zip(answers, tokens.tolist(), logprobs.tolist(), strict=True):
            answer.token_ids.append(token)
            answer.logprobs.append(logprob)
            if token in self._chat.end_ids or self._reached_stop_text(answer, sampling.stop):
                answer.finish_reason = "stop"
            elif len(answer.token_ids) >= (answer.request.max_tokens or sampling.max_new_tokens):
                answer.finish_reason = "length"
        progress.advance(sum(answer.finish_reason is not None for answer in answers))

    def _padding(self, logits: torch.Tensor) -> torch.Tensor | None:
        """The ids that the model could choose, and that stand for no token."""
        if self._banned is None:
            ids = sorted(id for id in self._chat.vocabulary.padding if id < logits.shape[-1])
            self._banned = torch.tensor(ids, dtype=torch.long, device=logits.device)
        return self._banned if len(self._banned) else None

    def _admit(self, waiting: deque[list[_Answer]], running: int, batch: Batch) -> list[list[_Answer]]:
        """The groups to start now. Their prompts take a pass of their own, so a few rows must be free for it to pay."""
        free, groups = self._batch_size - running, []
        if not running or (batch.takes_latecomers and free >= self._batch_size // 8):
            while waiting and len(waiting[0]) <= free:
                groups.append(waiting.popleft())
                free -= len(groups[-1])
        return groups

    def _reached_stop_text(self, answer: _Answer, stop: list[str]) -> bool:
        if not stop:
            return False
        window = max(len(text.encode()) for text in stop)  # a token holds at least one byte
        before = [*answer.request.token_ids[-4:], *answer.token_ids[-window - 4 : -window]]
        tail = self._chat.continuation(before, answer.token_ids[-window:])
        return any(text in tail for text in stop)


def _queue(answers: Iterable[_Answer], most: int) -> deque[list[_Answer]]:
    """Groups of at most so many answers to one prompt, those of like length together."""
    by_prompt: dict[_Key, list[_Answer]] = defaultdict(list)
    for answer in answers:
        by_prompt[answer.prompt].append(answer)
    groups = sorted(by_prompt.values(), key=lambda group: len(group[0].request.token_ids))
    return deque(group[start : start + most] for group in groups for start in range(0, len(group), most))


def _branches(row: list[_Answer]) -> list[list[_Answer]]:
    """Those of a row's answers that go on, by their newest token."""
    by_token = defaultdict(list)
    for answer in row:
        if answer.finish_reason is None:
            by_token[answer.token_ids[-1]].append(answer)
    return list(by_token.values())
