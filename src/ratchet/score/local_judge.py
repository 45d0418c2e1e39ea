"""A judge's model on one of Ratchet's own engines."""

import re
from collections.abc import Iterator, Sequence

from ratchet import progress
from ratchet.engines.protocol import Engine, Request
from ratchet.errors import InputError
from ratchet.models.chat import ChatFormat
from ratchet.models.locate import ModelFolder
from ratchet.models.parts import Unrenderable
from ratchet.recipe.generate import Sampling
from ratchet.recipe.rewards import JudgeReward
from ratchet.records import Prompt
from ratchet.score.conversation import Ask, Reply


class LocalRespondent:
    def __init__(self, settings: JudgeReward, folder: ModelFolder, engine: Engine, chat: ChatFormat) -> None:
        self._settings = settings
        self._folder = folder
        self._engine = engine
        self._chat = chat
        self._sampling = Sampling(temperature=settings.sampling_temperature, max_new_tokens=settings.max_new_tokens)
        self._loaded = False
        special = [re.escape(token.content) for token in chat.tokenizer.added_tokens_decoder.values() if token.special]
        self._control = re.compile("|".join(special) or "(?!)")

    def prepare(self, weights: bool) -> None:
        if weights and self._loaded:
            self._engine.unpark()
        elif weights:
            self._engine.load(self._folder)
            self._loaded = True
        if self._room() < 1:  # only now, since a server may have a shorter context than its model
            raise InputError(
                f"The reward '{self._settings.name}' has max_new_tokens {self._settings.max_new_tokens}, which leaves "
                f"no room for a prompt in the {self._chat.context} tokens that {self._folder.name} reads. Lower it."
            )

    def park(self) -> None:
        self._engine.park()

    def reply(self, asks: Sequence[Ask]) -> Iterator[list[Reply]]:
        prepared = [self._request(ask) for ask in asks]
        answers = self._complete([each for each in prepared if isinstance(each, Request)])
        for ask, each in zip(asks, prepared, strict=True):
            yield [each] * len(ask.seeds) if isinstance(each, Reply) else next(answers)

    def _request(self, ask: Ask) -> Request | Reply:
        """The engine's input, or the Reply that says why there is none. Nothing is truncated."""
        # Spelt out in an answer, a control token would end the user's turn and could begin the judge's.
        text = self._control.sub(lambda token: f"{token[0][0]} {token[0][1:]}", ask.text)
        try:
            ids = self._chat.prompt_ids(Prompt(prompt_id="the judge's prompt", source="", prompt=text))
        except Unrenderable as error:
            return Reply(failure=f"unrenderable: {error}")
        if len(ids) > self._room():
            return Reply(failure=f"too_long: more than the {self._room()} tokens that the judge has room for")
        return Request(ids, ask.seeds)

    def _complete(self, requests: list[Request]) -> Iterator[list[Reply]]:
        size = max(self._settings.concurrency // self._settings.votes, 1)
        shards = [requests[start : start + size] for start in range(0, len(requests), size)]
        results = self._engine.complete(shards, self._sampling)
        for shard in shards:
            with progress.listening(lambda rows: None):  # the engine counts votes, and the stage counts answers
                groups = next(results)
            self._folder.require_unchanged()
            for request, group in zip(shard, groups, strict=True):
                yield [
                    Reply(self._chat.response(request.token_ids, each.token_ids), each.finish_reason == "length")
                    for each in group
                ]

    def _room(self) -> int:
        return self._chat.context - self._settings.max_new_tokens
