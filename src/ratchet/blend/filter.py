"""The rows that a source's `where` and `filter` let through."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from ratchet.errors import InputError
from ratchet.files.cells import Line, brief, cell, has
from ratchet.files.layouts import has_no_user_turn
from ratchet.files.read import read_rows
from ratchet.functions import UserFunction
from ratchet.recipe.sources import Source
from ratchet.records import batched
from ratchet.workers.worker import Worker

_ROWS_AT_ONCE = 256


def wanted_rows(source: Source, dropped: Counter[str]) -> Iterator[tuple[int, Line]]:
    """Each with its number among all of the source's rows."""
    kept = 0
    for index, (line, is_wanted) in enumerate(sift(read_rows(source), source)):
        if not is_wanted:
            dropped["filtered"] += 1
        elif has_no_user_turn(line, source.columns):
            dropped["no_user_turn"] += 1
        else:
            kept += 1
            yield index, line
    if not kept and dropped["no_user_turn"]:
        raise InputError(f"No conversation in {source.path} has a user turn.")
    if not kept:
        raise nothing_passes(source)


def sift(lines: Iterable[Line], source: Source) -> Iterator[tuple[Line, bool]]:
    matched = _match(lines, source)
    if not source.filter:
        yield from matched
        return
    worker = Worker("filter", partial(RowFilter, source.filter))  # the user's file may import anything
    try:
        for batch in batched(matched, _ROWS_AT_ONCE):
            verdicts = iter(worker.remote.keeps([line for line, matches in batch if matches]))
            yield from ((line, matches and next(verdicts)) for line, matches in batch)
    finally:
        worker.stop()


def nothing_passes(source: Source) -> InputError:
    return InputError(f"No row of {source.path} passes its {'filter' if source.filter else 'where'}. Loosen that.")


class RowFilter:
    def __init__(self, location: str) -> None:
        self._location, self._function = location, UserFunction(location, ["row"])
        if not self._function.keywords:
            raise InputError(f"The filter {location} should take `row`.")

    def keeps(self, lines: list[Line]) -> list[bool]:
        return [self._keeps(line) for line in lines]

    def _keeps(self, line: Line) -> bool:
        try:
            return bool(self._function.call(row=line.row))
        except Exception as error:
            raise InputError(f"{line.place}: the filter failed with {self._function.describe(error)}.") from None


def _match(lines: Iterable[Line], source: Source) -> Iterator[tuple[Line, bool]]:
    if not source.where:
        yield from ((line, True) for line in lines)
        return
    wanted = {name: set(map(_comparable, values)) for name, values in source.where.items()}
    missing, line = set(wanted), None
    for line in lines:
        missing = missing and {name for name in missing if not has(line, name)}
        yield line, all(_comparable(cell(line, name)) in values for name, values in wanted.items())
    if missing and line:
        raise InputError(
            f"No row of {source.path} has the column {brief(min(missing))}, which `where` names. Its columns: "
            f"{', '.join(line.row)}."
        )


def _comparable(value: Any) -> str:
    """As text, since a recipe's values and a CSV file's are. 3.0 is 3, but 007 is not 7."""
    text = (
        "" if value is None else str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    )
    return text.lower() if text.lower() in ("true", "false") else text
