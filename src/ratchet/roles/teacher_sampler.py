"""The worker of a local teacher that writes responses, on either engine."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import tee
from pathlib import Path

from ratchet import progress
from ratchet.engines.build import build_engine, warn_if_hybrid
from ratchet.engines.chat.replies import Reply
from ratchet.engines.protocol import Completion, Request
from ratchet.engines.shards import run_shards
from ratchet.errors import InputError
from ratchet.generate.teacher import Question, teachers_sampling
from ratchet.models.chat import ChatFormat
from ratchet.models.device import choose_placement
from ratchet.models.locate import ModelFolder
from ratchet.models.parts import Unrenderable
from ratchet.models.replies import LONGEST_TAG
from ratchet.recipe import Recipe
from ratchet.records import THINK
from ratchet.roles.teaching import engine_recipe


class TeacherSampler:
    def __init__(self, recipe: Recipe, folder: ModelFolder, scratch: Path, gpus: int, takes_turns: bool) -> None:
        self._chat = ChatFormat(folder, engine_recipe(recipe, gpus))
        self._sampling = teachers_sampling(recipe)
        self._placement = choose_placement(recipe)
        self._engine = build_engine(self._chat, self._placement, scratch, sleeps=takes_turns, owner="the teacher")
        self._is_loaded = False
        warn_if_hybrid(folder.name, self._chat.config, self._chat.recipe.generate, "teacher.vllm_args")

    def check(self, questions: Sequence[Question]) -> None:
        """Refuses a teacher that can answer none of them."""
        failures = [each.failure for each in map(self._request, questions) if isinstance(each, Reply)]
        if questions and len(failures) == len(questions):
            why = str(failures[0]).partition(": ")[2]
            raise InputError(f"The teacher can answer none of the prompts of '{questions[0].draw.source}': {why}")

    def answer(self, shards: Sequence[Sequence[Question]]) -> Iterator[list[Reply]]:
        prepared, for_engine = tee(list(map(self._request, shard)) for shard in shards)
        requests = ([each for each in shard if isinstance(each, Request)] for shard in for_engine)
        with closing(run_shards(self._engine, requests, progress.advance)) as results:
            for shard, completions in zip(prepared, map(iter, results), strict=True):
                self._chat.model.require_unchanged()
                yield [self._reply(each, next(completions)) if isinstance(each, Request) else each for each in shard]

    def park(self) -> None:
        self._engine.park()

    def unpark(self) -> None:
        """The weights are loaded at its first turn."""
        if self._is_loaded:
            self._engine.unpark()
        else:
            self._engine.load(self._chat.model)
            self._is_loaded = True

    def _request(self, question: Question) -> Request | Reply:
        """Or the reply that says why there is none."""
        progress.pulse()
        chat, draw, most = self._chat, question.draw, self._sampling.max_new_tokens
        try:
            ids = chat.ids_of(rendered := chat.render(draw))
        except Unrenderable as error:
            return Reply(failure=f"unrenderable: {error}")
        if len(ids) + most > chat.context:
            return Reply(
                failure=f"too_long: {draw.prompt_id} and {most} new tokens exceed its context of {chat.context}. "
                "Lower teacher.max_new_tokens."
            )
        return Request(ids, question.seed, self._sampling, rendered if rendered.images else None, group=draw.draw)

    def _reply(self, request: Request, completion: Completion) -> Reply:
        chat, sampling, prompt = self._chat, self._sampling, request.token_ids
        text = chat.response(prompt, completion.token_ids, sampling.stop, sampling.skip_special_tokens)
        if chat.decode(prompt[-LONGEST_TAG:]).rstrip().endswith(THINK):  # the student's template may not open it
            text = THINK + text
        is_cut_off = completion.finish_reason == "length"
        return Reply(text, is_cut_off, prompt_tokens=len(prompt), completion_tokens=len(completion.token_ids))
