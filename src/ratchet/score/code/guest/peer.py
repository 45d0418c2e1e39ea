"""One end of the line between a program and its tests. Either end can ask the other to do something to an object."""

from __future__ import annotations

import json
import operator
import os
import sys
from _thread import RLock

from ratchet.score.code.guest.values import Values

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any, ClassVar

BETWEEN_OBJECTS = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "matmul",
    "and",
    "or",
    "xor",
    "lt",
    "le",
    "gt",
    "ge",
)
_VERDICTS = {name for kind in (str, set) for name in dir(kind) if name.startswith("is") or name.endswith("with")}
"""Tests take these methods for those of plain data, and believe their answers."""
_GENERATOR = type(each for each in "")


class Broken(BaseException):
    """The other end has gone, or has sent what cannot be read."""


class Peer:
    operations: ClassVar[dict[str, Callable[..., Any]]] = {
        "call": lambda function, arguments, keywords: function(*arguments, **dict(keywords)),
        "iter": iter,
        "next": next,
    }
    """All that the other end may ask."""

    def __init__(self, namespace: dict[str, Any], most_bytes: int = -1) -> None:
        """Takes over the standard streams, so that nothing that is printed or read can get on the line."""
        self.namespace, self._most_bytes = namespace, most_bytes
        self.is_broken = False
        self._incoming, self._outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        for stream in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        self._mine: dict[int, Any] = {}
        self._theirs: dict[int, Remote] = {}
        self._lock = RLock()

    def ask(self, operation: str, *arguments: Any) -> Any:
        with self._lock:
            values = Values(self)
            self.send(["ask", operation, self.wants_prints(), values.write(arguments)])
            try:
                while (message := self.receive())[0] == "ask":
                    self.answer(*message[1:])
                _, error, printed, written = message
                result = values.read(written)
                sys.stdout.write(printed)
                failure = None if error is None else self.exception(operation, error, result)
            except Exception:
                raise self.break_off() from None
        if failure is not None:
            raise failure
        return result

    def answer(self, operation: str, wants_prints: bool, written: list[Any]) -> None:
        values, error = Values(self), None
        function, arguments = self.operations[operation], values.read(written)
        try:
            result = function(*arguments)
        except MemoryError:
            raise
        except Exception as raised:
            error, result = [[each.__module__, each.__name__] for each in type(raised).__mro__], self.details(raised)
        self.send(["answer", error, self.printed() if wants_prints else "", values.write(result)])

    def send(self, message: Any) -> None:
        try:
            self._outgoing.write(json.dumps(message, separators=(",", ":")).encode() + b"\n")
            self._outgoing.flush()
        except OSError:
            raise self.break_off() from None

    def receive(self) -> Any:
        try:
            if not self.is_broken:
                return json.loads(self._incoming.readline(self._most_bytes))
        except Exception:
            pass
        raise self.break_off()

    def break_off(self) -> Broken:
        """It is noted, since a test may catch any exception."""
        self.is_broken = True
        return Broken()

    def handle(self, value: Any) -> list[Any]:
        if isinstance(value, Remote):
            return ["yours", vars(value)["number"]]
        self._mine[id(value)] = value
        return ["mine", id(value), isinstance(value, _GENERATOR)]

    def held(self, whose: str, number: int, is_generator: bool = False) -> Any:
        if whose == "yours":
            return self._mine[number]
        remote = self._theirs.setdefault(number, Remote(self, number))
        return _generator(remote) if is_generator else remote

    def exception(self, operation: str, classes: list[list[str]], arguments: tuple[Any, ...]) -> Exception:
        """Of the first of the classes that is known here, unless that would end a loop or skip a test."""
        for home, name in classes:
            is_library = home.partition(".")[0] not in ("unittest", "_pytest") and home in sys.modules
            known = vars(sys.modules[home]).get(name) if is_library else None
            known = self.namespace.get(name) if home in ("__main__", "solution") else known
            if not (isinstance(known, type) and issubclass(known, Exception)) or known.__name__ == "SkipTest":
                continue
            if operation == "next" or not issubclass(known, StopIteration):
                error = known.__new__(known)
                error.args = arguments
                return error
        return RuntimeError()

    def details(self, error: Exception) -> tuple[Any, ...]:
        return error.args

    def stays(self, value: Any) -> bool:
        """Whether it goes behind a handle, whatever it is."""
        return isinstance(value, Remote)

    def is_shared(self, kind: type) -> bool:
        """Whether both ends have a class of this name, so that its instances cross as their attributes."""
        raise NotImplementedError

    def own_class(self, name: str) -> Any:
        raise NotImplementedError

    def wants_prints(self) -> bool:
        return False

    def printed(self) -> str:
        return ""


class Remote:
    """An object at the other end. It is never asked how it compares with plain data, or what it contains."""

    def __init__(self, peer: Peer, number: int) -> None:
        vars(self).update(peer=peer, number=number)

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__name__", "__doc__"):
            return object.__getattribute__(self, name)
        if name in _VERDICTS:
            raise AttributeError(name)
        return _ask(self, "getattr", name)

    def __setattr__(self, name: str, value: Any) -> None:
        _ask(self, "setattr", name, value)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return _ask(self, "call", arguments, tuple(keywords.items()))

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, Remote):
            return self is other
        state = _ask(self, "state")
        return bool(state) and bool(state == _ask(other, "state"))

    def __hash__(self) -> int:
        return 0

    def __iter__(self) -> Iterator[Any]:
        return _ask(self, "iter")

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, Remote) and _ask(instance, "isinstance", self) is True

    def __deepcopy__(self, memo: object) -> Any:
        return _ask(self, "deepcopy")


def _ask(remote: Remote, operation: str, *arguments: Any) -> Any:
    return vars(remote)["peer"].ask(operation, remote, *arguments)


def _generator(remote: Any) -> Iterator[Any]:
    """A real one, for tests that check its type."""
    while (item := next(remote, remote)) is not remote:
        yield item


def _forward(operation: str) -> None:
    def method(self: Remote, *arguments: Any) -> Any:
        is_allowed = operation not in BETWEEN_OBJECTS or isinstance(arguments[0], Remote)
        return _ask(self, operation, *arguments) if is_allowed else NotImplemented

    setattr(Remote, f"__{operation}__", method)


OF_OBJECTS: dict[str, Callable[..., Any]] = {"bool": bool, "len": len, "str": str, "repr": repr}
OF_OBJECTS |= {name: getattr(operator, f"__{name}__") for name in ("getitem", "setitem", "delitem", *BETWEEN_OBJECTS)}
for _name in ("next", *OF_OBJECTS):
    _forward(_name)
