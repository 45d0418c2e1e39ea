"""The tests' sandbox: runs them against stand-ins for the program's functions, and alone gives the verdict."""

from __future__ import annotations

import json
import os
import sys
from collections import deque

from ratchet.score.code.guest.peer import Broken, Peer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

TOLERANCE = 1e-6


class Checker(Peer):
    calls = 0

    def __init__(self, namespace: dict[str, Any], shared: list[str], most_bytes: int) -> None:
        super().__init__(namespace, most_bytes)
        self._shared = shared
        self._classes: dict[str, type] = {}

    def bind(self, definitions: dict[str, Any], names: list[str]) -> None:
        for name in names:
            match definitions.get(name):
                case ["error", list(bases)]:
                    base = type(self.exception("call", [["builtins", each] for each in bases], ()))
                    self.namespace[name] = type(name, (base,), {})
                case ["mine", int(number), _]:
                    self.namespace[name] = self.held("mine", number)

    def ask(self, operation: str, *arguments: Any) -> Any:
        self.calls += 1
        return super().ask(operation, *arguments)

    def details(self, error: Exception) -> tuple[Any, ...]:
        return ()  # an assertion's message may hold what was expected

    def is_shared(self, kind: type) -> bool:
        if is_shared := kind.__module__ == "__main__" and kind.__name__ in self._shared:
            self._classes[kind.__name__] = kind  # it may be local to a function
        return is_shared

    def own_class(self, name: str) -> Any:
        kind = self._classes.get(name) or self.namespace[name]
        if not (isinstance(kind, type) and self.is_shared(kind)):
            raise ValueError(f"the tests define no class {name}")
        return kind

    def wants_prints(self) -> bool:
        return sys.stdout is not sys.__stdout__


class Cases:
    """`with cases(number, is_a_round):` is around each test, and around each round of one that is a loop."""

    def __init__(self, goes_on: bool) -> None:
        self._goes_on = goes_on
        self._open: list[tuple[int, bool]] = []
        self._results: dict[tuple[int, bool], list[bool]] = {}

    @property
    def has_failed(self) -> bool:
        return not all(map(all, self._results.values()))

    @property
    def passed(self) -> float:
        whole = (number for (number, is_a_round), each in self._results.items() if all(each) and not is_a_round)
        return sum(sum(rounds := self._results.get((number, True), [True])) / len(rounds) for number in whole)

    def __call__(self, number: int, is_a_round: bool) -> Cases:
        self._open.append((number, is_a_round))
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self._results.setdefault(self._open.pop(), []).append(error is None)
        return self._goes_on and isinstance(error, Exception) and not _lacks_a_module(error)


def same(given: Any, expected: Any) -> bool:
    """For expected values that come from JSON, which has no tuples, and only text for keys."""
    if isinstance(expected, list):
        return isinstance(given, list | tuple) and len(given) == len(expected) and all(map(same, given, expected))
    if isinstance(expected, dict):
        given = {str(key): value for key, value in given.items()} if isinstance(given, dict) else None
        return given is not None and given.keys() == expected.keys() and all(same(given[k], expected[k]) for k in given)
    if isinstance(expected, float) and isinstance(given, int | float) and abs(expected) < float("inf"):
        return abs(given - expected) <= TOLERANCE * max(1, abs(expected))
    return isinstance(equal := given == expected, bool) and equal


def copied(value: Any) -> Any:
    """Only containers are, so that other objects keep their identity."""
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    if type(value) is dict:
        return {key: copied(each) for key, each in value.items()}
    return value.copy() if isinstance(value, dict | set | deque | bytearray) else value


def run_unittest(case: Any, method: str) -> None:
    import unittest

    result = unittest.TestResult()
    unittest.TestSuite([case(method)]).run(result)
    assert result.wasSuccessful()


def _lacks_a_module(error: BaseException | None) -> bool:
    """One that came from the program has no `name`."""
    return isinstance(error, ModuleNotFoundError) and error.name is not None


def main(
    prelude: str,
    source: str,
    entries: list[str],
    names: list[str],
    shared: list[str],
    data: Any,
    goes_on: bool,
    most_bytes: int,
) -> None:
    verdict = os.fdopen(os.dup(2), "w")
    sys.modules["__main__"] = module = type(sys)("__main__")
    cases, namespace = Cases(goes_on), vars(module)
    checker = Checker(namespace, shared, most_bytes)
    namespace |= {"__case__": cases, "__data__": data, "__same__": same, "__copied__": copied}
    namespace["__unittest__"] = run_unittest
    error, fault, in_prelude = None, None, False
    try:
        definitions = checker.receive()
    except Broken:  # the tests still run, to show whether they could have been passed
        definitions = {}
    try:
        in_prelude = True
        exec(compile(prelude, "prompt.py", "exec", dont_inherit=True), namespace)
        in_prelude = False
        for name in entries:
            namespace.pop(name, None)
        checker.bind(definitions, [name for name in names if name not in namespace])
        exec(compile(source, "tests.py", "exec", dont_inherit=True), namespace)
    except BaseException as raised:
        error = raised
    if in_prelude or _lacks_a_module(error):
        fault = f"{type(error).__name__}: {error}"
    elif error is None and not (cases.has_failed or checker.calls or checker.is_broken):
        fault = "they pass without calling the program"
    passed = 0 if checker.is_broken else cases.passed
    is_right = error is None and not cases.has_failed and not checker.is_broken
    json.dump({"is_right": is_right, "passed": passed, "fault": fault}, verdict)
    verdict.flush()
    os._exit(0)  # without waiting for the tests' threads
