"""Python values as JSON, between a program and its tests.

The reader trusts nothing: it builds only the types that are named here, and those that the tests themselves define. So
no method of the program's ever takes part in a comparison. What is not plain data stays where it is, behind a handle.
"""

from __future__ import annotations

import builtins
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from enum import Enum

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Protocol

    class Peer(Protocol):
        def stays(self, value: Any) -> bool: ...
        def handle(self, value: Any) -> list[Any]: ...
        def held(self, whose: str, number: int, is_generator: bool = False) -> Any: ...
        def is_shared(self, kind: type) -> bool: ...
        def own_class(self, name: str) -> Any: ...


_MAPPINGS: dict[str, Any] = {"Counter": Counter, "OrderedDict": OrderedDict, "defaultdict": defaultdict, "dict": dict}
_MUTABLE = _MAPPINGS | {"list": list, "set": set, "deque": deque, "bytearray": bytearray}
_TYPES = (bool, int, float, complex, str, bytes, tuple, list, dict, set, frozenset)
_ITEMS: Any = type({}.items())
_KEYS: Any = type({}.keys())


class Values:
    """The values of one call and its answer.

    Mutable ones are numbered and listed apart. That keeps shared parts and cycles, and lets the answer change the
    call's arguments in place.
    """

    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._objects: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._received: dict[int, list[Any]] = {}

    def write(self, value: Any) -> list[Any]:
        written, changed = self._write(value), []
        for number, each in enumerate(self._objects):  # which grows
            contents = self._contents(each)
            if number not in self._received or repr(contents) != repr(self._received[number]):  # 1.0 equals 1
                changed.append([number, *contents])
        return [written, changed]

    def read(self, message: list[Any]) -> Any:
        written, changed = message
        for number, kind, _ in changed:
            if number == len(self._objects):
                self._number(_MUTABLE[kind]() if kind in _MUTABLE else object.__new__(self._peer.own_class(kind[1:])))
        for number, kind, contents in sorted(changed, key=lambda entry: entry[1] in _MUTABLE):  # keys before their dict
            is_flat = {list, dict}.isdisjoint(map(type, contents))
            self._fill(self._objects[number], contents if is_flat else [self._read(each) for each in contents])
            self._received[number] = [kind, contents]
        return self._read(written)

    def _number(self, value: Any) -> int:
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._objects)
            self._objects.append(value)
        return self._numbers[id(value)]

    def _contents(self, value: Any) -> list[Any]:
        kind = next((name for name, base in _MUTABLE.items() if isinstance(value, base)), f".{type(value).__name__}")
        if kind in _MUTABLE and kind not in _MAPPINGS:
            return [kind, list(value) if _are_plain(value) else [self._write(each) for each in value]]
        pairs = (value if kind in _MAPPINGS else vars(value)).items()
        return [kind, [self._write(each) for pair in pairs for each in pair]]

    def _fill(self, target: Any, items: list[Any]) -> None:
        if isinstance(target, list | deque | bytearray):
            target.clear()
            target.extend(items)
        elif isinstance(target, set):
            target.clear()
            target.update(items)
        else:
            mapping = target if isinstance(target, dict) else vars(target)
            mapping.clear()
            for key, value in zip(items[::2], items[1::2], strict=True):
                if mapping is target or not callable(getattr(type(target), key, None)):  # no method is replaced
                    mapping[key] = value

    def _write(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, str, float) or (kind is int and abs(value) < 2**63):
            return value
        if self._peer.stays(value):
            return self._peer.handle(value)
        if isinstance(value, Enum) and self._peer.is_shared(kind):
            return ["member", kind.__name__, value.name]
        if isinstance(value, tuple(_MUTABLE.values())):
            return ["object", self._number(value)]
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return ["namedtuple", kind.__name__, *map(self._write, (tuple(kind._fields), tuple(value)))]
        if parts := _parts(value):
            return [parts[0], *map(self._write, parts[1:])]
        if self._peer.is_shared(kind) and hasattr(value, "__dict__"):
            return ["object", self._number(value)]
        return self._peer.handle(value)

    def _read(self, written: Any) -> Any:
        if not isinstance(written, list):
            return None if isinstance(written, dict) else written
        kind, *parts = written
        if kind == "object":
            return self._objects[parts[0]]
        if kind in ("mine", "yours"):
            return self._peer.held(kind, *parts)
        if kind == "member":
            return self._peer.own_class(parts[0]).__members__[parts[1]]
        return _built(kind, [self._read(each) for each in parts])


def _are_plain(items: Any) -> bool:
    """Whether JSON takes them as they are. Results of a million numbers are not rare."""
    kinds = set(map(type, items))
    return kinds <= {str} or (kinds <= {bool, int, float} and max(map(abs, items)) < 2**63)


def _parts(value: Any) -> list[Any]:
    """An immutable value's kind and what it is built from, or nothing. A subclass counts as its base."""
    home, name = type(value).__module__, type(value).__name__
    if isinstance(value, type):
        return ["type", value.__name__] if value in _TYPES else []
    if isinstance(value, tuple | frozenset):
        return ["tuple" if isinstance(value, tuple) else "frozenset", *value]
    if isinstance(value, _KEYS | _ITEMS):
        return ["keys" if isinstance(value, _KEYS) else "items", *value]
    if isinstance(value, str):
        return ["same", str.__str__(value)]
    if (home, name) in (("collections", "ChainMap"), ("builtins", "mappingproxy")):
        return ["same", dict(value)]
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, range):
        return ["range", value.start, value.stop, value.step]
    if home == "numpy" and hasattr(value, "dtype") and not value.dtype.hasobject:
        return ["array", value.dtype.str, value.tolist()] if name == "ndarray" else ["same", value.item()]
    if home == "decimal" and name == "Decimal":
        return ["decimal", str(value)]
    if home == "datetime" and name in ("date", "time", "datetime"):
        return ["moment", name, value.isoformat()]
    if home == "datetime" and name == "timedelta":
        return ["timedelta", value.days, value.seconds, value.microseconds]
    import numbers

    if isinstance(value, numbers.Integral):
        return ["int", hex(int(value))]  # Python refuses to read a long decimal
    if isinstance(value, numbers.Rational):
        return ["fraction", int(value.numerator), int(value.denominator)]
    if isinstance(value, numbers.Real):
        return ["same", float(value)]
    return ["complex", value.real, value.imag] if isinstance(value, complex) else []


def _built(kind: str, parts: list[Any]) -> Any:
    match kind, parts:
        case "same", [value]:
            return value
        case "int", [str(digits)]:
            return int(digits, 16)
        case "bytes", [str(digits)]:
            return bytes.fromhex(digits)
        case "tuple" | "frozenset", _:
            return getattr(builtins, kind)(parts)
        case "range" | "complex", _:
            return getattr(builtins, kind)(*parts)
        case "keys", _:
            return dict.fromkeys(parts).keys()
        case "items", _:
            return dict(parts).items()
        case "type", [name]:
            return {each.__name__: each for each in _TYPES}[name]
        case "namedtuple", [str(name), tuple(fields), tuple(items)]:
            return namedtuple(name, fields, rename=True)(*items)
        case "array", [str(dtype), items] if not _module("numpy").dtype(dtype).hasobject:
            return _module("numpy").array(items, dtype)
        case "decimal", [str(digits)]:
            return _module("decimal").Decimal(digits)
        case "fraction", [int(above), int(below)]:
            return _module("fractions").Fraction(above, below)
        case "moment", ["date" | "time" | "datetime" as name, str(text)]:
            return getattr(_module("datetime"), name).fromisoformat(text)
        case "timedelta", _:
            return _module("datetime").timedelta(*parts)
    raise ValueError(f"no such value: {kind}")


def _module(name: str) -> Any:
    __import__(name)
    return sys.modules[name]
