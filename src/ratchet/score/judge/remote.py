"""A judge behind an OpenAI-compatible endpoint. It starts without torch."""

from collections.abc import Iterator, Sequence

from ratchet.engines.chat.endpoint import ChatEndpoint, ChatRequest
from ratchet.engines.chat.replies import Reply
from ratchet.engines.shards import run_shards
from ratchet.recipe import Recipe
from ratchet.recipe.rewards import JudgeReward
from ratchet.score.judge.base import Judge, Question


class RemoteJudge(Judge):
    def __init__(self, settings: JudgeReward, recipe: Recipe) -> None:
        super().__init__(settings, recipe.seed)
        self._endpoint = ChatEndpoint(settings, "judge")

    def prepare(self, weights: bool) -> None:
        self._endpoint.check()

    def _replies(self, questions: Sequence[Question]) -> Iterator[list[Reply]]:
        votes = (
            [ChatRequest([{"role": "user", "content": text}], seed) for seed in seeds] for text, seeds in questions
        )
        return run_shards(self._endpoint, votes)
