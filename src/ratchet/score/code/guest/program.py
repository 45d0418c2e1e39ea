"""The program's sandbox: runs its definitions, then does what the tests ask. It holds no test and no verdict."""

from __future__ import annotations

import io
import sys

from ratchet.score.code.guest.peer import OF_OBJECTS, Peer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _state(value: Any) -> Any:
    """What two objects are compared by, if their class compares by more than identity."""
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__"]
    state = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    compares = any("__eq__" in vars(kind) for kind in type(value).__mro__[:-1])
    return (type(value).__name__, state) if state and compares else None


def _deepcopy(value: Any) -> Any:
    import copy

    return copy.deepcopy(value)


class Program(Peer):
    operations = Peer.operations | OF_OBJECTS | {"getattr": getattr, "setattr": setattr, "isinstance": isinstance}
    operations |= {"state": _state, "deepcopy": _deepcopy}

    def __init__(self, namespace: dict[str, Any], names: list[str], shared: list[str]) -> None:
        super().__init__(namespace)
        self._names, self._shared = names, shared

    def definitions(self) -> dict[str, Any]:
        """For each name that the tests use, its handle, or the names of an exception class's bases."""
        found = {name: self.namespace[name] for name in self._names if name in self.namespace}
        return {
            name: ["error", [each.__name__ for each in value.__mro__[1:]]]
            if isinstance(value, type) and issubclass(value, Exception)
            else self.handle(value)
            for name, value in found.items()
        }

    def answer(self, operation: str, wants_prints: bool, written: list[Any]) -> None:
        before, sys.stdout = sys.stdout, io.StringIO() if wants_prints else sys.stdout
        super().answer(operation, wants_prints, written)
        sys.stdout = before

    def printed(self) -> str:
        return sys.stdout.getvalue() if isinstance(sys.stdout, io.StringIO) else ""

    def stays(self, value: Any) -> bool:
        return super().stays(value) or (type(value).__module__ == "solution" and type(value).__name__ in self._names)

    def is_shared(self, kind: type) -> bool:
        return kind.__name__ in self._shared

    def own_class(self, name: str) -> Any:
        return self.namespace[name] if name in self.namespace else type(name, (), {})


def main(sources: list[str], names: list[str], shared: list[str]) -> None:
    sys.modules["solution"] = module = type(sys)("solution")
    program = Program(vars(module), names, shared)
    for source in sources:
        exec(compile(source, "solution.py", "exec", dont_inherit=True), vars(module))
    program.send(program.definitions())
    while True:
        program.answer(*program.receive()[1:])
