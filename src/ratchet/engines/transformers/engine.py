"""Samples from a model in this process, with continuous batching."""

import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import torch

from ratchet import progress
from ratchet.engines.protocol import Completion, Job, Request, TokenEngine
from ratchet.engines.transformers.next_token import choose
from ratchet.engines.transformers.packed import PackedBatch, fill_gaps
from ratchet.engines.transformers.padded import PaddedBatch
from ratchet.models.chat import ChatFormat
from ratchet.models.device import Placement, out_of_memory_advice, release_memory
from ratchet.models.load import load_weights
from ratchet.models.locate import ModelFolder
from ratchet.models.packing import can_pack
from ratchet.recipe import Recipe
from ratchet.records import Image

_Key = tuple[tuple[int, ...], tuple[Image, ...]]
"""Equal for prompts that the model cannot tell apart."""


class _Answer:
    def __init__(self, job: Job[Request, Completion]) -> None:
        self.job, self.request = job, job.request
        self.random = random.Random(job.request.seed)
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []

    @property
    def prompt(self) -> _Key:
        images = self.request.with_images.images if self.request.with_images else ()
        return tuple(self.request.token_ids), tuple(images)

    @property
    def seen(self) -> list[int]:
        return self.request.token_ids + self.token_ids


class TransformersEngine(TokenEngine):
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
        super().__init__()
        self._model = model
        self._chat = chat
        self._placement = placement
        self._batch_size = recipe.generate.batch_size
        self._advice = f"Lower {batch_setting}"
        self._trust = recipe.trust_remote_code
        self._banned: torch.Tensor | None = None
        self._batch: PackedBatch | PaddedBatch | None = None
        self._rows: list[list[_Answer]] = []
        self._waiting: deque[list[_Answer]] = deque()

    def load(self, weights: ModelFolder) -> None:
        self.close()  # the old weights leave the device before the new ones arrive
        self._model = load_weights(self._chat.auto_class, weights, self._placement.dtype, self._trust)
        self.unpark()

    def park(self) -> None:
        super().park()
        if self._model is not None:
            self._model.to("cpu")
            release_memory()

    def unpark(self) -> None:
        if self._model is not None:
            with out_of_memory_advice("Use the vllm engine, which can spread a model over several GPUs"):
                self._model.to(self._placement.device)

    def close(self) -> None:
        super().close()
        self._model = None

    def cancel(self) -> None:
        super().cancel()
        self._free_batch_if_idle()

    def run_until(self, condition: Callable[[], bool]) -> None:
        # Not around each step: autocast forgets its copies of the weights when its block ends.
        with out_of_memory_advice(self._advice), torch.no_grad(), self._placement.autocast():
            super().run_until(condition)

    def _start(self, jobs: list[Job[Request, Completion]]) -> None:
        self._free_batch_if_idle()
        self._waiting += _grouped(map(_Answer, jobs), self._batch_size)

    def _step(self) -> None:
        """One more token for each answer under way, and a first for those that find room."""
        if self._free_batch_if_idle():
            self._wait_for_news()
            return
        progress.pulse()
        model, device = self._model, self._placement.device
        if (batch := self._batch) is None:
            most = min(self._batch_size, sum(map(len, self._waiting)))
            batch = PackedBatch(model, device, most) if can_pack(model) else PaddedBatch(model, self._chat, device)
        branches = list(map(_branches, self._rows))
        order = fill_gaps(list(map(len, branches)))
        if order != list(range(len(self._rows))):
            batch.keep(order)
        rows, logits = [branches[row].pop() for row in order], []
        if rows:
            logits.append(batch.step(torch.tensor([row[0].token_ids[-1] for row in rows], device=device)))
        if groups := self._admit(sum(map(len, rows)), batch.takes_latecomers):
            logits.append(batch.add([group[0].request for group in groups]))
        self._batch, self._rows = batch, rows + groups
        if logits:
            self._write_next_tokens(torch.cat(logits) if logits[1:] else logits[0])
        self._free_batch_if_idle()

    def _free_batch_if_idle(self) -> bool:
        """Its memory is then free for others, and what comes next does not depend on what went before."""
        if is_idle := all(answer.job.done() for group in chain(self._rows, self._waiting) for answer in group):
            self._batch, self._rows, self._waiting = None, [], deque()
        return is_idle

    def _write_next_tokens(self, logits: torch.Tensor) -> None:
        by_sampling = defaultdict(list)
        for number, row in enumerate(self._rows):
            for answer in row:
                by_sampling[id(answer.request.sampling)].append((number, answer))
        for alike in by_sampling.values():
            numbers, answers = zip(*alike, strict=True)
            sampling = answers[0].request.sampling
            own = logits if len(by_sampling) == 1 and len(answers) == len(logits) else logits[list(numbers)]
            uniform = torch.tensor([1 - answer.random.random() for answer in answers], device=logits.device)
            seen = [answer.seen for answer in answers] if sampling.repetition_penalty != 1 else None
            tokens, logprobs = choose(own, uniform, seen, sampling, self._padding(logits))
            for answer, token, logprob in zip(answers, tokens.tolist(), logprobs.tolist(), strict=True):
                answer.token_ids.append(token)
                answer.logprobs.append(logprob)
                if token in self._chat.end_ids or self._reached_stop_text(answer, sampling.stop):
                    answer.job.finish(Completion(answer.token_ids, answer.logprobs, "stop"))
                elif len(answer.token_ids) >= (answer.request.max_tokens or sampling.max_new_tokens):
                    answer.job.finish(Completion(answer.token_ids, answer.logprobs, "length"))

    def _padding(self, logits: torch.Tensor) -> torch.Tensor | None:
        """The ids that the model could choose, and that stand for no token."""
        if self._banned is None:
            ids = sorted(id for id in self._chat.vocabulary.padding if id < logits.shape[-1])
            self._banned = torch.tensor(ids, dtype=torch.long, device=logits.device)
        return self._banned if len(self._banned) else None

    def _admit(self, running: int, takes_latecomers: bool) -> list[list[_Answer]]:
        """The groups to start now. Their prompts take a pass of their own, so a few rows must be free for it to pay."""
        free, groups = self._batch_size - running, []
        if not running or (takes_latecomers and free >= self._batch_size // 8):
            while self._waiting and len(self._waiting[0]) <= free:
                if group := [answer for answer in self._waiting.popleft() if not answer.job.cancelled()]:
                    groups.append(group)
                    free -= len(group)
        return groups

    def _reached_stop_text(self, answer: _Answer, stop: list[str]) -> bool:
        if not stop:
            return False
        window = max(len(text.encode()) for text in stop)  # a token holds at least one byte
        before = [*answer.request.token_ids[-4:], *answer.token_ids[-window - 4 : -window]]
        tail = self._chat.continuation(before, answer.token_ids[-window:])
        return any(text in tail for text in stop)


def _grouped(answers: Iterable[_Answer], most: int) -> list[list[_Answer]]:
    """Groups of at most so many answers to one prompt, those of like length together."""
    by_prompt: dict[_Key, list[_Answer]] = defaultdict(list)
    for answer in answers:
        by_prompt[answer.prompt].append(answer)
    groups = sorted(by_prompt.values(), key=lambda group: len(group[0].request.token_ids))
    return [group[start : start + most] for group in groups for start in range(0, len(group), most)]


def _branches(row: list[_Answer]) -> list[list[_Answer]]:
    """Those of a row's answers that go on, by their newest token."""
    by_token = defaultdict(list)
    for answer in row:
        if not answer.job.done():
            by_token[answer.token_ids[-1]].append(answer)
    return list(by_token.values())
