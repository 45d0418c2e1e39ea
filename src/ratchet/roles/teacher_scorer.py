"""The worker that gives a teacher's log-probs of the student's tokens, from its own model or from a vLLM server."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ratchet.calls import to_rows
from ratchet.engines.shards import run_shards
from ratchet.engines.vllm.attached import AttachedServer
from ratchet.engines.vllm.logprobs import LogprobsEngine
from ratchet.engines.vllm.managed import ManagedServer
from ratchet.engines.vllm.pool import with_retries
from ratchet.engines.vllm.server import Server
from ratchet.errors import InputError, RatchetError
from ratchet.models.chat import ChatFormat
from ratchet.models.device import choose_placement, out_of_memory_advice, release_memory
from ratchet.models.linear import suit_to_cpu
from ratchet.models.load import load_weights, require_language_model
from ratchet.models.locate import ModelFolder
from ratchet.models.packing import can_pack
from ratchet.recipe import Recipe
from ratchet.records import Example
from ratchet.roles.teaching import engine_recipe
from ratchet.train.logprobs import response_logprobs
from ratchet.train.micro_batches import MicroBatchItem, TokenBudget, assign_to_ranks
from ratchet.train.ranks import Ranks

_SAME_FAMILY = "Choose a teacher of the same family, or let this one write the responses, with generate.by: teacher."


class TeacherScorer:
    def __init__(
        self, recipe: Recipe, folder: ModelFolder | None, start: ModelFolder, scratch: Path, gpus: int, turns: bool
    ) -> None:
        """There is no `folder` for someone else's server. Refuses a vocabulary other than that of `start`."""
        own, student = engine_recipe(recipe, gpus), ChatFormat(start, recipe)
        self._teacher: _InWorker | _Served
        if folder is None:
            assert recipe.teacher
            folder = ModelFolder(recipe.teacher.model, Path())
            server = AttachedServer(own.generate.vllm, folder, [], False, section="teacher.", model_key="model")
            _require_same_texts(student, server)
            self._teacher = _Served(server, folder)
            return
        chat = ChatFormat(folder, own)
        require_language_model(folder, chat.config)
        _require_same_tokens(student, chat)
        if own.generate.engine == "vllm":
            managed = ManagedServer(own, folder, choose_placement(own), scratch, 0, turns, owner="the teacher")
            self._teacher = _Served(managed, folder)
        else:
            self._teacher = _InWorker(chat)

    def check(self) -> None:
        """Being built was the check."""

    def logprobs(self, examples: Sequence[Example]) -> list[list[float] | None]:
        """One for each of the student's own tokens. None for an episode that is beyond the teacher's context."""
        fitting = [each for each in examples if max(each.row_lengths) < self._teacher.context]
        found = dict(zip(fitting, self._teacher.logprobs(fitting) if fitting else (), strict=True))
        if not all(math.isfinite(value) for values in found.values() for value in values):
            raise RatchetError("The teacher's log-probs are not all finite. Check its weights.")
        return [found.get(each) for each in examples]

    def park(self) -> None:
        self._teacher.park()

    def unpark(self) -> None:
        """The weights are loaded at its first turn."""
        self._teacher.unpark()


class _InWorker:
    def __init__(self, chat: ChatFormat) -> None:
        self.context = chat.context
        self._chat, self._placement = chat, choose_placement(chat.recipe)
        self._model: Any = None

    @out_of_memory_advice("Lower train.micro_batch_tokens")
    def logprobs(self, examples: Sequence[Example]) -> list[list[float]]:
        budget = TokenBudget(self._chat.recipe.train.micro_batch_tokens, can_pack(self._model))
        found: dict[Example, list[float]] = {}
        with torch.no_grad(), self._placement.autocast():
            for items in assign_to_ranks([MicroBatchItem([each], []) for each in examples], Ranks(), budget):
                some = [item.examples[0] for item in items]
                logprobs = response_logprobs(self._model, some, self._placement.device, packed=budget.packed)
                found |= {example: each.tolist() for example, each in zip(some, logprobs, strict=True)}
        self._chat.model.require_unchanged()
        return [found[each] for each in examples]

    def park(self) -> None:
        if self._model is not None:
            self._model.to("cpu")
            release_memory()

    @out_of_memory_advice("Set teacher.engine to vllm, which can spread a model over the GPUs in gpus.teacher")
    def unpark(self) -> None:
        chat, device = self._chat, self._placement.device
        if self._model is None:
            self._model = load_weights(
                chat.auto_class, chat.model, self._placement.dtype, chat.recipe.trust_remote_code
            )
            if can_pack(self._model) and device.type == "cpu":
                suit_to_cpu(self._model)
        self._model.to(device)


class _Served:
    def __init__(self, server: Server, folder: ModelFolder) -> None:
        self._server, self._folder = server, folder
        self._engine = LogprobsEngine([server], "teacher.concurrency")

    @property
    def context(self) -> float:
        return self._server.context or math.inf

    def logprobs(self, examples: Sequence[Example]) -> list[list[float]]:
        episodes = [to_rows(each.prompt_token_ids, each.token_ids, each.calls) for each in examples]
        [found] = map(iter, run_shards(self._engine, [[row.ids for rows in episodes for row in rows]]))
        return [
            [whole[at - 1] for row, whole in zip(rows, found, strict=False) for span in row.own for at in span]
            for rows in episodes
        ]

    def park(self) -> None:
        self._engine.park()

    def unpark(self) -> None:
        self._engine.load(self._folder)  # which only wakes a server that has them


def _tokens(chat: ChatFormat) -> dict[int, str]:
    return {id: token for token, id in chat.tokenizer.get_vocab().items() if id < chat.vocabulary.size}


def _require_same_tokens(student: ChatFormat, teacher: ChatFormat) -> None:
    """The teacher may have more, and either table may be padded."""
    ours, theirs = _tokens(student), _tokens(teacher)
    if differing := sorted(id for id in ours if theirs.get(id) != ours[id]):
        id = differing[0]
        raise InputError(
            f"The teacher {teacher.model.name} has another vocabulary than {student.model.name}, so its log-probs "
            f"would be of other tokens. Ids that differ: {len(differing):,}, such as {id}, which is {ours[id]!r} to "
            f"the student and {repr(theirs[id]) if id in theirs else 'nothing'} to the teacher. {_SAME_FAMILY}"
        )


def _require_same_texts(student: ChatFormat, server: Server) -> None:
    """A server's files are out of reach, so it is asked to spell out every id. Decoders differ in their spacing."""
    ids = sorted(_tokens(student))
    try:
        theirs = with_retries(server, lambda _: server.detokenize(ids))
    except InputError as error:
        raise InputError(
            f"{str(error).rstrip('.')}. To distil from it, teacher.url must be a vLLM server with the student's "
            "vocabulary. Any other endpoint can only write the responses, with generate.by: teacher."
        ) from None
    if "".join(theirs.split()) != "".join(student.decode(ids).split()):
        raise InputError(
            f"{server.name} has another vocabulary than {student.model.name}, so its log-probs would be of other "
            f"tokens. {_SAME_FAMILY}"
        )
