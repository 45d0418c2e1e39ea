"""The `python` reward: a function in a user's file."""

import asyncio
import inspect
from typing import SupportsFloat

from ratchet.functions import UserFunction
from ratchet.recipe.rewards import PythonReward
from ratchet.records import Sample
from ratchet.score.reward import Reward, Score

# The keyword that a function may declare, and the attribute of the sample that it gets.
_KEYWORDS = {
    "prompt": "question",
    "messages": "messages",
    "response": "response",
    "answer": "answer",
    "row": "row",
    "finished": "finished",
}


class FunctionReward(Reward):
    def __init__(self, settings: PythonReward) -> None:
        self._function = UserFunction(settings.function, _KEYWORDS)
        self._runner = asyncio.Runner()

    def score_one(self, sample: Sample) -> Score:
        try:
            value = self._function.call(**{name: getattr(sample, _KEYWORDS[name]) for name in self._function.keywords})
            if inspect.iscoroutine(value):
                value = self._runner.run(value)
            if value is None:
                return Score(None, "declined")
            if not isinstance(value, SupportsFloat):
                return Score(None, f"not_a_number: the function returned {value!r:.60}")
            return Score(float(value))
        except Exception as error:
            return Score(None, f"error: {self._function.describe(error)}")
