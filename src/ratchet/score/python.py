"""The `python` reward: a function in a user's file."""

import asyncio
import inspect
import reprlib
from contextlib import suppress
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
        except Exception as error:
            return Score(None, f"error: {self._function.describe(error)}")
        if value is None:
            return Score(None, "declined")
        with suppress(Exception):  # an array of several numbers supports `float`, and refuses it
            if isinstance(value, SupportsFloat):
                return Score(float(value))
        return Score(None, f"not_a_number: the function returned {reprlib.repr(value):.60}")
