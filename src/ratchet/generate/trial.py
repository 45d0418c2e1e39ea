"""One episode without weights, in which a script calls each tool and then answers. `ratchet check` plays it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ratchet.engines.protocol import Completion, Job, Request, TokenEngine
from ratchet.generate.episode import Start
from ratchet.generate.episodes import Episodes
from ratchet.generate.runner import Runner
from ratchet.models.chat import ChatFormat
from ratchet.models.tool_calls import tool_call
from ratchet.records import Draw, Row, Sample

_MADE_UP = {"string": "1", "integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


def try_episode(episodes: Episodes, draw: Draw, answer: str) -> Sample | str:
    chat, functions = episodes.chat, [tool["function"] for tool in episodes.offer.tools]
    calls = [chat.tool_syntax.written(tool_call(1, each["name"], _arguments(each["parameters"]))) for each in functions]
    engine = _Script(chat, [*calls, answer])
    turns = None if chat.recipe.generate.agent else len(calls) + 1
    runner = Runner(engine, partial(episodes.play_one, engine, max_turns=turns), 1)
    result = runner.submit(Start(draw, 0, chat.recipe.generate, seed=0, group_seed=0))
    runner.run_until(result.done)
    return result.result()


def _arguments(parameters: Row) -> Row:
    def made_up(schema: Row) -> Any:
        return next(iter(schema.get("enum", ())), _MADE_UP.get(str(schema.get("type")), "1"))

    return {name: made_up(parameters["properties"][name]) for name in parameters.get("required", ())}


class _Script(TokenEngine):
    """Gives these replies in turn, and the last one from then on."""

    def __init__(self, chat: ChatFormat, replies: Sequence[str]) -> None:
        super().__init__()
        self._chat, self._replies = chat, list(replies)

    def _start(self, jobs: list[Job[Request, Completion]]) -> None:
        for job in jobs:
            text = self._replies.pop(0) if self._replies[1:] else self._replies[0]
            job.finish(Completion(self._chat.answer_ids(text, finished=True), None, "stop"))

    def _step(self) -> None:
        self._wait_for_news()
