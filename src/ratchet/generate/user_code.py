"""The user's tools, environment or agent, as one episode's process holds them. It imports no torch."""

import asyncio
import inspect
import json
import math
import random
import reprlib
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, wraps
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, SupportsFloat, get_type_hints

from pydantic import ValidationError, validate_call

from ratchet.errors import InputError, first_line
from ratchet.functions import Parameters, UserCode, ending_forks
from ratchet.generate.openai_api import ChatRequest
from ratchet.generate.user_agent import Raised, Returned, UserAgent
from ratchet.recipe.generate import Generate
from ratchet.recipe.sandbox import SandboxSettings
from ratchet.records import LARGEST_REWARD, Message, Row
from ratchet.sandbox.sandbox import SandboxFault
from ratchet.sandbox.tool import ProgramFailed, python_tool

_NOT_TOOLS = ("reset", "step", "get_reward", "close")


class Failed(NamedTuple):
    """In place of a call's result: `reason: detail`."""

    fault: str


class Offer(NamedTuple):
    """What the user's code gives an episode."""

    tools: list[Row]
    has_step: bool = False
    has_reward: bool = False


class ToolResult(NamedTuple):
    text: str
    is_error: bool = False


class _Timeout(BaseException):
    """No `Exception`, so that the user's own handlers let it through."""


class _Fault(Exception):
    pass


class EpisodeCode:
    """Imported once. Each episode calls it in a fork of its own."""

    def __init__(self, settings: Generate, sandbox: SandboxSettings) -> None:
        self._settings = settings
        self._instance: Any = None
        self._runner = asyncio.Runner()
        self._tools: dict[str, Callable[..., Any]] = {}
        self._methods: set[str] = set()
        files: dict[Path, ModuleType] = {}
        for tool in settings.tools:
            if settings.is_sandboxed(tool.name):
                self._add(tool.name, python_tool(sandbox, settings.tool_timeout))
            else:
                self._add(tool.name, UserCode(tool.function, imported=files).value)
        self._agent = UserAgent(settings.agent) if settings.agent else None
        self._class = UserCode(settings.environment, "class", files) if settings.environment else None
        if self._class:
            if not (isinstance(kind := self._class.value, type) and callable(getattr(kind, "reset", None))):
                raise InputError(f"generate.environment {settings.environment} must be a class with a reset method.")
            for name, method in inspect.getmembers(kind, inspect.isfunction):
                if not name.startswith("_") and name not in _NOT_TOOLS:
                    self._add(name, method)
                    self._methods.add(name)

    def answer(self, request: str, *arguments: Any) -> Any:
        try:
            return getattr(self, request)(*arguments)
        except _Fault as fault:
            return Failed(_storable(str(fault)))

    def offer(self) -> Offer | Failed:
        from transformers.utils.chat_template_utils import get_json_schema  # slow, so only one fork pays for it

        definitions = []
        for name, function in self._tools.items():
            try:
                definition = get_json_schema(function)
                _validating(function)
            except Exception as error:
                hidden = " A method whose name starts with _ is no tool." * (name in self._methods)
                return Failed(
                    f"The tool '{name}' needs type hints, and a docstring with an Args: section: "
                    f"{first_line(error)}.{hidden}"
                )
            definitions.append(definition | {"function": definition["function"] | {"name": name}})
        has_step, has_reward = (hasattr(self._class and self._class.value, name) for name in ("step", "get_reward"))
        return Offer(definitions, has_step, has_reward)

    def seed(self, seed: int) -> None:
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed % 2**32)

    def reset(self, row: Row, group_seed: int) -> str:
        """A draw's episodes are compared with each other, so chance gives them all the same start."""
        assert self._class
        own = random.getrandbits(63)
        self.seed(group_seed)
        self._instance = self._guarded("__init__", self._class.value)
        declared = Parameters(self._instance.reset)
        text = self._of_environment("reset", **{name: value for name, value in row.items() if declared.takes(name)})
        self.seed(own)
        return _storable(_text(text, "reset") if text is not None else "")

    def step(self, reply: str) -> tuple[str, float, bool]:
        result = self._of_environment("step", reply)
        if not (isinstance(result, tuple | list) and len(result) == 3):
            raise _wrong("step", "(observation, reward, done)", result)
        observation, reward, done = result
        text = "" if observation is None and done else _text(observation, "step")
        return self._cut(text), _number(reward, "step"), bool(done)

    def get_reward(self) -> float | None:
        reward = self._of_environment("get_reward")
        return None if reward is None else _number(reward, "get_reward")

    def close(self) -> None:
        try:
            if hasattr(self._instance, "close"):
                self._of_environment("close")
        finally:
            self._instance = None

    def use_tool(self, name: str, arguments: Row) -> ToolResult:
        function = getattr(self._instance, name) if name in self._methods else self._tools[name]
        try:
            use = partial(_validating(function), **arguments)
            result = use() if self._settings.is_sandboxed(name) else self._call(use)
            return ToolResult(self._cut(_written(_joined(result))))
        except SandboxFault as error:  # nothing that the model could learn from
            raise _Fault(f"sandbox_fault: {error}") from None
        except ProgramFailed as error:
            problem = str(error)
        except _Timeout:
            problem = too_slow(name, self._settings)
        except ValidationError as error:
            problem = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        except (Exception, SystemExit) as error:
            problem = f"{type(error).__name__}: {error}"
        return ToolResult(self._cut(f"Error: {problem}"), is_error=True)

    def start_agent(self, row: Row, messages: list[Message]) -> ChatRequest | Returned | Raised:
        assert self._agent
        self._agent.start(row, messages)
        return self._from_the_agent(self._agent)

    def answer_agent(self, body: Row) -> ChatRequest | Returned | Raised:
        assert self._agent
        self._agent.answer(body)
        return self._from_the_agent(self._agent)

    def _from_the_agent(self, agent: UserAgent) -> ChatRequest | Returned | Raised:
        try:
            event = self._call(agent.next)
        except _Timeout:
            seconds = f"{self._settings.tool_timeout:g} s (generate.tool_timeout)"
            raise _Fault(f"agent_timeout: the agent neither called the model nor returned for {seconds}.") from None
        if isinstance(event, Raised):
            return event._replace(description=_storable(event.description))
        if isinstance(event, ChatRequest) or event.value is None:
            return event
        if isinstance(event.value, str):
            return Returned(_storable(event.value))
        if not isinstance(event.value, SupportsFloat):
            raise _wrong("the agent", "its final answer as text, a reward, or None", event.value)
        return Returned(_number(event.value, "the agent"))

    def _add(self, name: str, function: Callable[..., Any]) -> None:
        if name in self._tools:
            raise InputError(f"Two tools are named '{name}'. Rename one.")
        with suppress(Exception):  # `offer` says why
            # pydantic would look quoted hints up in the file that was imported last.
            function.__annotations__ = get_type_hints(function, include_extras=True)
        self._tools[name] = function

    def _of_environment(self, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        return self._guarded(method, partial(getattr(self._instance, method), *arguments, **keywords))

    def _guarded(self, name: str, function: Callable[[], Any]) -> Any:
        assert self._class
        try:
            return self._call(function)
        except _Timeout:
            raise _Fault(f"environment_timeout: {too_slow(name, self._settings)}") from None
        except Exception as error:
            raise _Fault(f"environment_error: {name} raised {self._class.describe(error)}") from None

    def _call(self, function: Callable[[], Any]) -> Any:
        with _time_limit(self._settings.tool_timeout):
            result = ending_forks(function)
            return self._runner.run(result) if inspect.iscoroutine(result) else result

    def _cut(self, text: str) -> str:
        """Both ends stay, since an error's cause is usually last."""
        most, text = self._settings.max_tool_output, _storable(text)
        if (extra := len(text) - most) <= 0:
            return text
        return f"{text[: most - most // 2]}\n[... {extra} characters cut ...]\n{text[len(text) - most // 2 :]}"


def _validating(function: Callable[..., Any]) -> Callable[..., Any]:
    """pydantic takes only plain functions, which one under `functools.cache` is not."""
    is_plain = inspect.isfunction(function) or inspect.ismethod(function)
    plain = function if is_plain else wraps(function)(lambda **arguments: function(**arguments))
    return validate_call(config={"arbitrary_types_allowed": True})(plain)


def too_slow(name: str, settings: Generate) -> str:
    return f"{name} timed out after {settings.tool_timeout:g} s."


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Interrupts Python code, which leaves the environment alive to be closed. Whatever resists is killed later."""

    def interrupt(*_: object) -> None:
        raise _Timeout

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _written(result: object) -> str:
    with suppress(TypeError, ValueError):
        if isinstance(result, dict | list):
            return json.dumps(result, ensure_ascii=False)
    return str(result)


def _joined(value: Any) -> Any:
    """TRL's environments may give their text as a message's parts."""
    is_parts = isinstance(value, list) and value and all(isinstance(each, dict) for each in value)
    if is_parts and all(each.keys() == {"type", "text"} and each["type"] == "text" for each in value):
        return "".join(str(each["text"]) for each in value)
    return value


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _text(value: object, method: str) -> str:
    if not isinstance(text := _joined(value), str):
        raise _wrong(method, "its observation as text", value)
    return text


def _number(value: object, method: str) -> float:
    number = math.nan
    with suppress(Exception):  # an array of several numbers supports `float`, and refuses it
        number = float(value) if isinstance(value, SupportsFloat) else number
    if not abs(number) < LARGEST_REWARD:
        raise _wrong(method, "a finite number for the reward", value)
    return number


def _wrong(method: str, wanted: str, value: object) -> _Fault:
    return _Fault(f"wrong_type: {method} should return {wanted}, not {reprlib.repr(value):.60}")
