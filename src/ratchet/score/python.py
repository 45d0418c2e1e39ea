"""The `python` reward: a function in a user's file."""

import asyncio
import inspect
import sys
from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from ratchet.errors import InputError, suggest
from ratchet.functions import Parameters, UserCode, forget_imports, threads_and_files
from ratchet.recipe.rewards import PythonReward
from ratchet.records import Sample
from ratchet.score.conventions import Call, convention_of
from ratchet.score.processes import ProcessPool
from ratchet.score.reward import Reward, Score


class _NoColumn(Exception):
    pass


class FunctionReward(Reward):
    """With a concurrency of 1 it scores in its worker, and otherwise in forks of that."""

    def __init__(self, settings: PythonReward, iterations: int) -> None:
        self._settings, self._iterations = settings, iterations
        before = threads_and_files()
        self._code = UserCode(settings.function)
        self._survives_a_fork = threads_and_files() == before
        self._parameters = Parameters(self._code.value)
        self._convention = convention_of(self._parameters, settings.args)
        self._check_keywords()
        self._runner = asyncio.Runner()
        self._pool = ProcessPool(settings, self._in_a_fork, _is_async(self._code.value))

    def score(self, samples: Sequence[Sample]) -> Iterator[Score]:
        return self._pool.score(samples) if self._settings.concurrency > 1 else super().score(samples)

    def score_one(self, sample: Sample) -> Score:
        call = self._convention(sample, self._iterations)
        try:
            result = self._make(call)
            return call.score(self._runner.run(result) if inspect.iscoroutine(result) else result)
        except Exception as error:
            return self._failed(call, error)

    async def score_async(self, sample: Sample) -> Score:
        call = self._convention(sample, self._iterations)
        try:
            return call.score(await self._make(call))
        except Exception as error:
            return self._failed(call, error)

    def _make(self, call: Call) -> Any:
        keywords = call.keywords() | self._settings.args
        if missing := [name for name in self._parameters.required if name not in keywords]:
            raise _NoColumn(
                f"the function asks for '{missing[0]}', which is neither in args nor a column of "
                f"{call.sample.prompt_id} ({', '.join(call.sample.row):.200})"
            )
        # Copies, or what one call changes would reach the next, but only in the same process.
        own = {name: value for name, value in keywords.items() if self._parameters.takes(name)}
        return self._code.call(**deepcopy(own))

    def _failed(self, call: Call, error: Exception) -> Score:
        if isinstance(error, _NoColumn):
            return Score(None, f"no_column: {error}")
        return Score(None, f"error: {self._code.describe(error)}{call.advice(error)}")

    def _check_keywords(self) -> None:
        function, args, offered = self._settings.function, self._settings.args, self._convention.offered
        for name in args:
            if name in offered:
                raise InputError(f"The args of {function} cannot set '{name}', which comes from each response.")
            if not self._parameters.takes(name):
                others = [each for each in self._parameters.names if each not in offered]
                hint = suggest(name, others) if others else "Declare it, or remove it from args."
                raise InputError(f"{function} does not take '{name}', which is in its args. {hint}")
        if "environments" in self._parameters.required:
            raise InputError(
                f"{function} asks for 'environments', which end with their episodes. Compute its value in the "
                "environment's get_reward(self), and use the reward {kind: environment}."
            )
        columns = self._parameters.names if self._convention.takes_columns else ()
        self._parameters.require_among([*offered, *args, *columns], function, " Give any other in the reward's args.")

    def _in_a_fork(self) -> "FunctionReward":
        """A fork has none of the threads that the import started, and would share its connections with the others.

        The user's files then run again, which is quick, since the libraries that they import are loaded.
        """
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # OpenMP hangs in a fork, once the parent has used it
        if self._survives_a_fork:
            return self
        forget_imports()
        return FunctionReward(self._settings, self._iterations)


def _is_async(function: Any) -> bool:
    while isinstance(function, partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(function.__call__)
