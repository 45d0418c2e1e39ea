"""A judge whose model runs on one of Ratchet's own engines."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from ratchet.engines.build import build_engine, warn_if_hybrid
from ratchet.engines.chat.replies import Reply
from ratchet.engines.protocol import Request
from ratchet.engines.shards import run_shards
from ratchet.errors import InputError
from ratchet.models.chat import ChatFormat
from ratchet.models.device import choose_placement
from ratchet.models.locate import ModelFolder
from ratchet.models.parts import Unrenderable
from ratchet.recipe import Recipe
from ratchet.recipe.generate import Sampling
from ratchet.recipe.rewards import JudgeReward
from ratchet.records import Prompt
from ratchet.score.judge.base import Judge, Question
from ratchet.score.neural import ARGUMENTS_SETTING, engine_recipe, scorer_devices


class LocalJudge(Judge):
    def __init__(self, settings: JudgeReward, folder: ModelFolder, recipe: Recipe) -> None:
        super().__init__(settings, recipe.seed)
        placement = choose_placement(recipe)
        own = engine_recipe(settings, recipe, len(scorer_devices(recipe, placement)))
        self._folder = folder
        chat = self._chat = ChatFormat(folder, own)
        self._engine = build_engine(chat, placement, owner=f"the reward '{settings.name}'")
        warn_if_hybrid(folder.name, chat.config, own.generate, ARGUMENTS_SETTING)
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

    def _replies(self, questions: Sequence[Question]) -> Iterator[list[Reply]]:
        prompts, votes = [self._encode(text) for text, _ in questions], self._settings.votes
        requests = [
            Request(ids, seed, self._sampling, group=seeds[0])
            for ids, (_, seeds) in zip(prompts, questions, strict=True)
            if not isinstance(ids, Reply)
            for seed in seeds
        ]
        size = max(self._settings.concurrency // votes, 1) * votes
        shards = [requests[start : start + size] for start in range(0, len(requests), size)]
        completions = chain.from_iterable(run_shards(self._engine, shards))
        for ids in prompts:
            if isinstance(ids, Reply):
                yield [ids] * votes
                continue
            own = list(islice(completions, votes))
            self._folder.require_unchanged()
            yield [Reply(self._chat.response(ids, each.token_ids), each.finish_reason == "length") for each in own]

    def _encode(self, text: str) -> list[int] | Reply:
        """The prompt's ids, or the Reply that says why there are none. Nothing is truncated."""
        # Spelt out in an answer, a control token would end the user's turn and could begin the judge's.
        text = self._control.sub(lambda token: f"{token[0][0]} {token[0][1:]}", text)
        try:
            ids = self._chat.prompt_ids(Prompt(prompt_id="the judge's prompt", source="", prompt=text))
        except Unrenderable as error:
            return Reply(failure=f"unrenderable: {error}")
        if len(ids) > self._room():
            return Reply(failure=f"too_long: more than the {self._room()} tokens that the judge has room for")
        return ids

    def _room(self) -> int:
        return self._chat.context - self._settings.max_new_tokens
