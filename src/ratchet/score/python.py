"""The `python` reward: a function in a user's file."""

import asyncio
import inspect
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any, SupportsFloat

from ratchet.errors import InputError, first_line, suggest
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


class UserFunction(Reward):
    def __init__(self, settings: PythonReward) -> None:
        self._file = Path(settings.file)
        functions = {name: value for name, value in vars(self._import()).items() if callable(value)}
        if settings.function_name not in functions:
            hint = suggest(settings.function_name, functions) if functions else "Define it there."
            raise InputError(f"{self._file} has no function '{settings.function_name}'. {hint}")
        self._function = functions[settings.function_name]
        self._keywords = _declared_keywords(self._function, settings.function)
        self._runner = asyncio.Runner()

    def score_one(self, sample: Sample) -> Score:
        try:
            value = self._function(**{keyword: getattr(sample, _KEYWORDS[keyword]) for keyword in self._keywords})
            if inspect.iscoroutine(value):
                value = self._runner.run(value)
            if value is None:
                return Score(None, "declined")
            if not isinstance(value, SupportsFloat):
                return Score(None, f"not_a_number: the function returned {value!r:.60}")
            return Score(float(value))
        except Exception as error:
            return Score(None, f"error: {self._describe(error)}")

    def _import(self) -> ModuleType:
        if not self._file.is_file():
            raise InputError(f"The reward's file {self._file} does not exist. Correct the path.")
        module = sys.modules["ratchet_user_reward"] = ModuleType("ratchet_user_reward")
        module.__file__ = str(self._file)
        sys.path.append(str(self._file.parent))  # so that it can import the files beside it
        try:
            # Compiled from the source: cached bytecode can miss an edit made within the same second.
            exec(compile(self._file.read_bytes(), self._file, "exec"), vars(module))
        except Exception as error:
            raise InputError(f"Cannot import {self._file}: {self._describe(error)}.") from None
        return module

    def _describe(self, error: Exception) -> str:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(self._file)
        ]
        where = f" ({self._file.name}, line {lines[-1]})" if lines else ""
        return f"{type(error).__name__}: {first_line(error):.200}{where}"


def _declared_keywords(function: Any, name: str) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    for parameter in parameters:
        optional = parameter.default is not parameter.empty or parameter.kind.name.startswith("VAR_")
        if not optional and (parameter.name not in _KEYWORDS or parameter.kind is parameter.POSITIONAL_ONLY):
            raise InputError(
                f"{name} asks for '{parameter.name}'. A reward takes keywords from: {', '.join(_KEYWORDS)}."
            )
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    return [keyword for keyword in _KEYWORDS if takes_all or keyword in {parameter.name for parameter in parameters}]
