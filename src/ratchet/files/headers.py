"""Where a table starts. Its header is its first row, unless the rows above another can only be titles."""

import csv
import re
from collections.abc import Container
from itertools import dropwhile
from typing import NamedTuple

from ratchet.errors import InputError
from ratchet.files.layouts import STEMS, known_columns, named_columns
from ratchet.recipe.sources import Columns

HEADER_WITHIN = 30
FENCE = re.compile(r"```\w*\s*")

_SEPARATORS = ",;\t|"
_ONE_COLUMN = "\0"  # of a single column, a spreadsheet quotes only the cells that hold its own separator
_OTHER_NAMES = ("answer", "response", "reward", "label", *STEMS)
_STATED = re.compile(r'"?sep=(.)"?\s*')
_LONGEST_LINE = 100_000
_EMPTY = re.compile(r'[\s,;|"]*')
_WORD = re.compile(r"[^\W\d][\w.-]*")
_LETTER = re.compile(r"[^\W\d_]")


class Header(NamedTuple):
    above: int
    """The number of lines."""
    separator: str
    titles: list[str]


class _Row(NamedTuple):
    above: int
    separator: str
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def indent(self) -> int:
        return next(place for place, cell in enumerate(self.cells) if cell.strip())

    @property
    def is_prose(self) -> bool:
        """Each separator has a space after it, as the commas of a sentence do."""
        return self.separator != "\t" and all(cell[:1] == " " for cell in self.cells[1:] if cell)

    def count_of(self, names: Container[str]) -> int:
        return len({cell.lower() for cell in self.filled if cell.lower() in names})


def find_header(top: list[str], path: str, columns: Columns) -> Header:
    """`top` holds the file's first lines."""
    readings = _readings(top)
    if not all(readings.values()):
        return Header(0, ",", [])
    named, known = named_columns(columns), {*known_columns(columns), *_OTHER_NAMES}

    def best(rows: list[_Row]) -> _Row:
        return min(rows, key=lambda row: (row.above, -row.count_of(known), -len(row.cells)))

    header = first = best([rows[0] for rows in readings.values()])
    rows = [row for rows in readings.values() for row in rows]
    if first.count_of(known) and len(first.filled) == 1:  # it may be a title such as "Question"
        later = [row for row in rows if row.count_of(known) > 1 and row.above == _next_to(first, readings)]
    elif first.count_of(named or known):
        later = []
    else:
        later = [row for row in rows if row.count_of(named)] or [row for row in rows if row.count_of(known)]
    if later and (other := best(later)).above > first.above:
        if _are_titles_above(other, first, readings, known, is_named=bool(other.count_of(named))):
            header = other
        elif not first.count_of(named) and (other.count_of(known) > 1 or len(first.filled) == 1 or named):
            raise InputError(
                f"{path}, line {other.above + 1} could be the header, or a row under the header in line "
                f"{first.above + 1}. Remove what stands above the header, or name its column of prompts in the "
                "source's columns.prompt."
            )
    titles = [top[row.above].strip() for row in readings[header.separator] if row.above < header.above]
    return Header(header.above, header.separator if header.cells[1:] else _ONE_COLUMN, titles)


def is_table(top: list[str], path: str, columns: Columns) -> bool:
    """Whether a .txt file has a header. Otherwise every line is a prompt."""
    named, prompts = named_columns(columns), known_columns(columns)
    if named - {"prompt"}:
        return True
    readings, known = _readings(top), {*prompts, *_OTHER_NAMES}
    if not all(readings.values()):
        return False
    is_doubtful = False
    for rows in readings.values():
        first, is_even = rows[0], len(rows) > 1 and _is_even(rows)
        if [cell.lower() for cell in first.filled] == ["prompt"]:  # the name that the lines get anyway
            return True
        are_names, has_prompts = all(map(_WORD.fullmatch, first.filled)), first.count_of(prompts)
        is_packed = first.filled[1:] and not first.is_prose
        signs = [first.count_of(known) > 1, bool(is_packed), are_names and is_even]
        if has_prompts and sum(signs) > 1:
            return True
        is_doubtful |= bool(are_names and (has_prompts or (is_packed and is_even)))
    # Spreadsheets save tab-separated tables as .txt, with their titles.
    table = list(dropwhile(lambda row: not row.count_of(prompts), readings.get("\t", ())))
    if len(table) > 1 and all(row.cells[1:] for row in table[:5]):
        return True
    if is_doubtful:
        raise InputError(
            f"{path}, line {first.above + 1} could be a header or a prompt. If it is a header, name its column of "
            "prompts in the source's columns.prompt. If not, put a line that says prompt above it."
        )
    return False


def _readings(top: list[str]) -> dict[str, list[_Row]]:
    """The rows that are not empty, under each separator that the file may have."""
    csv.field_size_limit(2**30)
    end = next((index for index, line in enumerate(top) if len(line) > _LONGEST_LINE), len(top))
    top = [line[:_LONGEST_LINE] for line in top[: end + 1]]  # no header comes after such a line
    stated = _STATED.fullmatch(top[0]) if top else None
    lines = ["", *top[1:]] if stated or (top and FENCE.fullmatch(top[0])) else top
    readings: dict[str, list[_Row]] = {}
    for separator in stated[1] if stated else _SEPARATORS:
        reader, above, rows = csv.reader(lines, delimiter=separator), 0, readings.setdefault(separator, [])
        for cells in reader:
            row = _Row(above, separator, [re.sub(r'\A( +)"(.*)"\Z', r"\1\2", cell) for cell in cells])
            rows += [] if _EMPTY.fullmatch("".join(cells)) else [row]
            above = reader.line_num
    return readings


def _next_to(row: _Row, readings: dict[str, list[_Row]]) -> int | None:
    return next((each.above for each in readings[row.separator] if each.above > row.above), None)


def _are_titles_above(
    header: _Row, first: _Row, readings: dict[str, list[_Row]], known: Container[str], is_named: bool
) -> bool:
    """Whether they cannot be the top of a table in which the header is a row."""
    above = [row for row in readings[header.separator] if row.above < header.above]
    below = [row for row in readings[header.separator] if row.above > header.above]
    has_gap = header.above > above[-1].above + 1 + "".join(above[-1].cells).count("\n")
    is_clear = header.count_of(known) > 1
    if first.count_of(known) and not first.cells[1:] and not has_gap:
        return False
    if is_named and (has_gap or is_clear):
        return True
    if first.separator != header.separator and _is_even(readings[first.separator]):
        return False
    if not all(map(_LETTER.search, header.filled)):
        return False
    if len(header.filled) == 1:
        is_heading = len(above) == 1 and " " in above[0].filled[0] and len(above[0].filled) == 1
        return (is_named and all(len(row.filled) == 1 or row.is_prose for row in above)) or (has_gap and is_heading)
    rows_fit = all(row.cells[1:] for row in below[:5]) if is_clear else _is_even([header, *below[:5]])
    if not (is_named or has_gap or (below and rows_fit and (is_clear or not header.is_prose))):
        return False

    def is_title(row: _Row) -> bool:
        if len(row.filled) == 1:
            return row.indent <= header.indent or has_gap
        is_remark = row.filled[0].startswith("#") or row.filled[0].endswith(":")
        is_unlike = len(row.filled) < len(header.filled) or (row.is_prose and not header.is_prose)
        return (is_remark or is_unlike) and (is_clear or is_named or has_gap)

    return all(map(is_title, above))


def _is_even(rows: list[_Row]) -> bool:
    return len(rows[0].filled) > 1 and all(len(row.cells) == len(rows[0].cells) for row in rows)
