"""Rows from CSV as spreadsheets save it, and from plain lines."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, tee
from typing import IO

from ratchet.errors import InputError
from ratchet.files import limits
from ratchet.files.cells import NOT_TEXT, Line, brief, not_text
from ratchet.files.headers import FENCE, HEADER_WITHIN, find_header, is_table
from ratchet.files.layouts import known_columns
from ratchet.recipe.sources import Source

log = logging.getLogger(__name__)

Record = tuple[list[str], int]
"""A row's cells, and its number of lines."""

_TOTAL = re.compile(r"(grand |sub-?)?(totals?|sum):?", re.IGNORECASE)
_KEPT_AS_TEXT = re.compile(r'\A="([^"]*)"\Z')  # how exports stop a spreadsheet from making 007 a number
_RULE = re.compile(r"[-:|\s]*---[-:|\s]*")
_FIGURE = re.compile(r"[-+\d\s.,%]*")
_TYPE = re.compile(
    r"[(\[<]?(-+|text|str(ing)?|(var)?char(\(\d+\))?|object|(int(eger)?|float)\d*|double|decimal|number|numeric"
    r"|bool(ean)?|date(time)?|list|json)[)\]>]?"
)


def csv_rows(text: IO[str], path: str, source: Source) -> Iterator[Line]:
    """Every row under the header, but for empty ones and the header again."""
    lines = Lines(text, path)
    return _table(lines.top(HEADER_WITHIN), lines, source)


def txt_rows(text: IO[str], path: str, source: Source) -> Iterator[Line]:
    """A prompt on each line, unless a header shows that it is a table, as spreadsheets save them."""
    lines = Lines(text, path)
    top = lines.top(HEADER_WITHIN)
    return _table(top, lines, source) if is_table(top, path, source.columns) else plain_rows(top, lines)


def plain_rows(top: list[str], lines: "Lines") -> Iterator[Line]:
    for number, line in enumerate(chain(top, lines), 1):
        lines.held = 0
        if line.strip():
            yield Line(f"{lines.path}, line {number}", {"prompt": line.rstrip()})


def as_text(line: Line) -> Line:
    if any(cell.startswith('="') for cell in line.row.values()):
        return line._replace(row={name: _KEPT_AS_TEXT.sub(r"\1", cell) for name, cell in line.row.items()})
    return line


def _table(top: list[str], lines: "Lines", source: Source) -> Iterator[Line]:
    above, separator, titles = find_header(top, lines.path, source.columns)
    if titles:
        log.warning(
            "%s has its header in line %d. Passed over: %s.", lines.path, above + 1, ", ".join(map(brief, titles))
        )
    if separator == "|" and _RULE.fullmatch("".join(top[above + 1 : above + 2])):
        raise InputError(f"{lines.path} is a Markdown table, whose cells may hold escapes. Save it as CSV.")
    found = records(chain(top[above:], lines), separator, keeps_indents=True)
    if any(map(FENCE.fullmatch, top[:above])):
        found = (([] if cells == ["```"] else cells, height) for cells, height in found)
    rows = _without_headers(rows_under_header(found, lines, above + 1, separator, refuses_notes=True))
    first = list(islice(rows, 2))
    # It has to stand out from the next row: in a list of words, "text" is a prompt.
    if [_is_like_a_legend(line, source) for line in first] == [True, False]:
        _point_out(first[0], "to describe the columns")
    line = None
    for line in chain(first, rows):
        yield as_text(line)
    cells = [cell.strip() for cell in line.row.values() if cell.strip()] if line else []
    if line and cells and _TOTAL.fullmatch(cells[0]) and all(map(_FIGURE.fullmatch, cells[1:])):
        _point_out(line, "to be a total")


def _without_headers(rows: Iterator[Line]) -> Iterator[Line]:
    """Files that were joined repeat their header. In a single column, that could as well be a word."""
    has_warned = False
    for line in rows:
        names, cells = ([each.strip("\ufeff ").lower() for each in part] for part in (line.row, line.row.values()))
        if names != cells and set(names) == set(cells):
            raise InputError(f"{line.place} is the header again, in another order. Save each table as its own file.")
        if names == cells and not has_warned:
            has_warned = True
            if names[1:]:
                log.warning("%s is the header again. Such rows are left out.", line.place)
            else:
                _point_out(line, "to be the header again")
        if names != cells or not names[1:]:
            yield line


def _point_out(line: Line, what: str) -> None:
    log.warning("%s is read as a row, but seems %s. If so, remove it.", line.place, what)


def _is_like_a_legend(line: Line, source: Source) -> bool:
    cells = {name.lower(): cell.strip().lower() for name, cell in line.row.items() if cell.strip()}
    if any(_TYPE.fullmatch(cells[name]) for name in cells.keys() & known_columns(source.columns)):
        return True
    mentions = sum(cell != name and bool(re.search(rf"\b{re.escape(name)}\b", cell)) for name, cell in cells.items())
    return mentions > max(len(cells) / 2, 1)


def rows_under_header(
    found: Iterable[Record], lines: "Lines", start: int, separator: str, refuses_notes: bool
) -> Iterator[Line]:
    """The first record is the header, in line `start`."""
    header: list[str] = []
    after_gap, was_wide, has_warned = False, False, False
    try:
        for cells, height in found:
            place, start, lines.held = f"{lines.path}, line {start}", start + height, 0
            if not any(cell.strip() for cell in cells):
                after_gap = True
                continue
            if not header:
                header = _header(cells, place)
            elif any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(
                    f"{place} has {len(cells)} cells, but the header has {len(header)}. There should be a header, and "
                    f"a cell that holds {separator!r} needs quotes."
                )
            elif after_gap and was_wide and not "".join(cells[1:]).strip() and refuses_notes:
                raise InputError(f"{place} stands alone below an empty row, like a note. Remove it, or fill its row.")
            else:
                if not has_warned and (misfit := _misfit(cells, header)):
                    log.warning("%s has %s. A cell that holds a separator or a line break needs quotes.", place, misfit)
                    has_warned = True
                padded = chain(cells, [""] * len(header))
                yield Line(place, {name: cell for name, cell in zip(header, padded, strict=False) if name})
            after_gap, was_wide = False, bool("".join(cells[1:]).strip())
    except csv.Error as error:
        raise InputError(f"{lines.path}, line {start} is not valid CSV: {error}. Check its quotes.") from None


def records(lines: Iterator[str], separator: str, keeps_indents: bool) -> Iterator[Record]:
    """Spaces before a cell are padding if the header has them, or if the row has just one after every separator.

    Otherwise they are text, since a program that writes CSV does not quote a cell for them.
    """
    csv.field_size_limit(2**30)
    lines, again = tee(lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    header, read = "", 0
    for cells in reader:
        raw, read = list(islice(again, reader.line_num - read)), reader.line_num
        header = header or raw[0].strip()
        if keeps_indents and (f" {separator} " in header or (separator != "\t" and f"{separator}\t" in header)):
            cells = [cell.strip(" \t") for cell in cells]
        elif keeps_indents and f"{separator} " not in header:
            cells = _with_indents(cells, next(csv.reader(raw, delimiter=separator)))
        yield cells, len(raw)


def _with_indents(trimmed: list[str], exact: list[str]) -> list[str]:
    if exact == trimmed or exact == [trimmed[0], *(f" {cell}" for cell in trimmed[1:])]:
        return trimmed
    # The readings differ in more than spaces where a quote follows some, which shows that they are padding.
    return exact if [cell.lstrip(" ") for cell in exact] == [cell.lstrip(" ") for cell in trimmed] else trimmed


def _misfit(cells: list[str], header: list[str]) -> str | None:
    width = len(header)
    while not header[width - 1]:
        width -= 1
    if len(cells) < width:
        return "fewer cells than the header"
    return "a cell beyond the last named column, which is left out" if "".join(cells[width:]).strip() else None


def _header(cells: list[str], place: str) -> list[str]:
    seen = set()
    for name in filter(None, header := [cell.strip() for cell in cells]):
        if name in seen:
            raise InputError(f"{place} names the column '{name}' twice. Rename one.")
        seen.add(name)
    return header


class Lines:
    """Checked lines. Whoever finishes a row sets `held`, the size of the one being read, to 0."""

    def __init__(self, text: IO[str], path: str) -> None:
        self._text, self.path, self.number, self.held = text, path, 0, 0

    def top(self, count: int) -> list[str]:
        found = []
        for line in islice(self, count):
            found.append(line)
            self.held = 0
        return found

    def __iter__(self) -> Iterator[str]:
        while line := self._text.readline(limits.ROW_SIZE + 1):
            self.number, self.held = self.number + 1, self.held + len(line)
            if self.held > limits.ROW_SIZE:
                raise limits.too_large(f"{self.path}, line {self.number}")
            if "\0" in line or (not line.isascii() and NOT_TEXT.search(line)):
                raise not_text(self.path, self.number)
            yield line
