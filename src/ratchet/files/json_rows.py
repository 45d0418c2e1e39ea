"""Rows from JSON text, however it is laid out, without holding more than a row of it."""

import json
import logging
import re
from collections.abc import Iterator
from typing import IO, Any

from ratchet.errors import InputError
from ratchet.files import limits
from ratchet.files.cells import NOT_TEXT, Line, folded, from_json, not_text, require_plain
from ratchet.files.choices import choice_columns
from ratchet.files.layouts import STEMS, known_columns
from ratchet.files.messages import is_turn
from ratchet.files.wrappers import in_context, warn_of_unread
from ratchet.recipe.sources import Source
from ratchet.records import Row

log = logging.getLogger(__name__)

_CHUNK = 2**20
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte-order marks
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_ROWS_KEYS = ("data", "rows", "records", "examples", "items")
_WRAPPER = re.compile(rf'\{{(\s*"\w+"\s*:\s*("[^"\\]*"|[\w.]+)\s*,)*\s*"({"|".join(_ROWS_KEYS)})"\s*:\s*(?=\[)')
_TURNS = re.compile(r'\[\s*\{\s*"(role|from)"\s*:\s*"(system|user|human)"\s*,\s*"(content|value)"')
_decode = json.JSONDecoder().raw_decode


def json_rows(text: IO[str], path: str, source: Source) -> Iterator[Line]:
    """One object or conversation after another, one array, or one object that holds the rows."""
    stream = _Stream(text, path)
    if stream.peek() == "[" and (source.columns.prompt or not stream.is_at(_TURNS)):
        yield from _array(stream)
        if stream.peek():
            raise stream.invalid("There is more after the array")
        return
    is_first = True
    while stream.peek():
        place = f"{path}, line {stream.line}"
        try:
            value = stream.value(place)
        except _TooLarge:
            is_strict = source.columns.rules > 1
            if not (is_first and (head := stream.skip(_WRAPPER))) or (
                is_strict and source.split not in ("train", head[3])
            ):
                raise limits.too_large(place) from None
            yield from _wrapped(_array(stream), from_json(f"{head[0]}[]}}", place, "JSON"), path, source)
            if not stream.take("}"):
                log.warning("%s is large, so only its '%s' is read, and not what follows that.", path, head[3])
            elif is_strict and stream.peek():  # so it was one row of several
                raise limits.too_large(place) from None
            return
        if is_first and not stream.peek() and (rows := _unwrapped(value, path, source)) is not None:
            lines = (_line(f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
            yield from _wrapped(lines, value, path, source)
        else:
            yield _line(place, value)
        is_first = False
        stream.take(",")


def _wrapped(lines: Iterator[Line], whole: Row, path: str, source: Source) -> Iterator[Line]:
    for index, line in enumerate(lines):
        if not index:
            warn_of_unread(whole, line.row, path, source)
        yield line._replace(row=in_context(line.row, whole, source)) if source.columns.recognises else line


def _array(stream: "_Stream") -> Iterator[Line]:
    stream.take("[")
    number = 0
    while not stream.take("]"):
        place = f"{stream.path}, row {(number := number + 1)}"
        try:
            value = stream.value(place)
        except _TooLarge:
            raise limits.too_large(place) from None
        yield _line(place, {"prompt": value} if isinstance(value, str) else value)
        if not (stream.take(",") or stream.peek() == "]"):
            raise stream.invalid("Expecting ',' or ']'")


def _line(place: str, row: Any) -> Line:
    if isinstance(row, list) and row and all(map(is_turn, row)):
        # In Open-Reasoner-Zero's files, the last turn holds the reference.
        truth = row[-1].get("ground_truth")
        row = {"messages": row[:-1], "answer": truth.get("value")} if isinstance(truth, dict) else {"messages": row}
    if not isinstance(row, dict):
        raise InputError(f'{place} is not a JSON object. A row looks like {{"prompt": "..."}}.')
    return Line(place, row)


def _unwrapped(whole: Any, path: str, source: Source) -> list[Any] | None:
    """The rows of a file that is one object, or None if that is itself a row."""
    if not (isinstance(whole, dict) and whole) or not source.columns.recognises:
        return None
    values, known = list(whole.values()), known_columns(source.columns)
    tables = {key: each for key, each in whole.items() if isinstance(each, list) and each and isinstance(each[0], dict)}
    if source.columns.rules > 1 and choice_columns(Line(path, whole), source.columns):
        known |= set(STEMS)
    if any(key.strip().lower() in known for key in whole):  # a row, or columns as pandas and `datasets` give them
        if all(isinstance(each, dict) and "0" in each and each.keys() == values[0].keys() for each in values):
            return [{name: column[index] for name, column in whole.items()} for index in values[0]]
        are_lists = all(isinstance(each, list) and each and len(each) == len(values[0]) for each in values)
        if are_lists and not any(isinstance(each[0], dict) for each in values):
            return [dict(zip(whole, cells, strict=True)) for cells in zip(*values, strict=True)]
        for key in (key for key in tables if key not in known and not known.isdisjoint(folded(tuple(tables[key][0])))):
            log.warning("%s is read as one row, without those under '%s'. To read these, save them alone.", path, key)
        return None
    if source.split in tables:
        return tables[source.split]
    if tables and isinstance(whole.get(source.split), list | dict) and source.columns.rules > 1:
        raise InputError(
            f"{path} has no rows under '{source.split}'. Name {' or '.join(map(repr, tables))} as the split."
        )
    if len(tables) > 1 or (tables and source.split != "train"):
        raise InputError(f"{path} holds rows under {', '.join(map(repr, tables))}. Name one as the source's split.")
    return next(iter(tables.values()), values if all(isinstance(each, dict) for each in values) else None)


class _TooLarge(Exception):
    pass


class _Stream:
    def __init__(self, text: IO[str], path: str) -> None:
        self.path, self.line = path, 1
        self._file, self._text, self._at = text, "", 0

    def peek(self) -> str:
        """The next character that is no space, or '' at the end."""
        while self.skip(_SPACE) and self._at == len(self._text):
            if not self._fill(_CHUNK):
                return ""
        return self._text[self._at]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def is_at(self, pattern: re.Pattern[str]) -> bool:
        return bool(pattern.match(self._text, self._at))

    def skip(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self._at):
            self.line, self._at = self.line + match[0].count("\n"), match.end()
        return match

    def value(self, place: str) -> Any:
        while True:
            try:
                value, end = _decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if may_go_on and (held := len(self._text) - self._at) > limits.ROW_SIZE:
                    raise _TooLarge from None
                if not (may_go_on and self._fill(min(max(3 * held, _CHUNK), limits.ROW_SIZE + 1 - held))):
                    raise self.invalid(error.msg.removesuffix(" at"), error.pos) from None
            except RecursionError:
                raise limits.too_deep(place) from None
            except ValueError:
                raise InputError(f"{place} holds a number with thousands of digits. Put it in quotes.") from None
        raw = self._text[self._at : end]
        if not raw.isascii() and (bad := NOT_TEXT.search(raw)):
            raise not_text(self.path, self.line + raw.count("\n", 0, bad.start()))
        if raw.count("[") + raw.count("{") > limits.NESTING or _ESCAPED_SURROGATE.search(raw):
            require_plain(value, place)
        self.line, self._at = self.line + raw.count("\n"), end
        return value

    def invalid(self, why: str, position: int | None = None) -> InputError:
        read = self._text[self._at : (position or self._at) + 1]
        if NOT_TEXT.search(read):
            return not_text(self.path, self.line)
        # A row that is cut short shows only on the next line, unless it is one that is spread over several.
        first, _, rest = read.partition("\n")
        is_spread = first.rstrip().endswith(("{", "[")) or rest.startswith((" ", "\t"))
        line = self.line + (read[:-1].count("\n") if is_spread else 0)
        return InputError(
            f"{self.path}, line {line} is not valid JSON: {why}. The file should hold one object on each line, or one "
            "array of objects."
        )

    def _fill(self, size: int) -> bool:
        if more := self._file.read(size):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
