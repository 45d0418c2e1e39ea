"""How earlier versions read files. Only a run that began with one of them gets here, and none of it may change.

| `Columns.rules` | Reading |
|---|---|
| 0 | No layouts: what `Columns.recognises` guards elsewhere is off |
| 1 | The guesses below, which can lose rows. References are taken as they are written |
"""

import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO

from ratchet.files.cells import Line
from ratchet.files.text_rows import Lines, as_text, plain_rows, records, rows_under_header
from ratchet.recipe.sources import Source

ABOUT_THE_DATA = re.compile(r"(^|/)(dataset_(infos?|dict)\.json|state\.json|(readme|licen[cs]e|requirements)\b)", re.I)

_SEPARATORS = ",;\t|"
_NAMES = {
    *("prompt", "messages", "conversations", "conversation", "context_messages", "question", "problem", "instruction"),
    *("query", "input", "inputs", "chosen", "rejected"),
}
_TOTAL = re.compile(r"(grand |sub-?)?(totals?|sum):?", re.IGNORECASE)
_FIGURE = re.compile(r"[-+\d\s.,%]*")
_TYPE = re.compile(
    r"[(\[<]?(-+|text|str(ing)?|(var)?char(\(\d+\))?|object|(int(eger)?|float)\d*|double|decimal|number|numeric"
    r"|bool(ean)?|date(time)?|list|json)[)\]>]?"
)


def csv_rows(text: IO[str], path: str, source: Source) -> Iterator[Line]:
    table = _table(Lines(text, path), source)
    return _tidied(table, _prompt_names(source)) if source.columns.recognises else table


def txt_rows(text: IO[str], path: str, source: Source, start: str) -> Iterator[Line]:
    top = start.splitlines()[:10]
    header = _find_header(top, source)
    is_table = header and (header[0] == 0 or "\t" in top[header[0]]) and len(top[header[0]]) < 200
    return csv_rows(text, path, source) if is_table else plain_rows([], Lines(text, path))


def _table(lines: Lines, source: Source) -> Iterator[Line]:
    top, recognises = lines.top(30), source.columns.recognises
    stated = re.fullmatch(r'"?sep=(.)"?\s*', top[0]) if top else None
    first = next((index for index, line in enumerate(top) if line.strip() and not (stated and index == 0)), 0)
    above, separator = first, max(_SEPARATORS, key="".join(top[first : first + 1]).count)
    if recognises:
        above, separator = _find_header(top, source) or (above, separator)
    separator = stated[1] if stated else separator
    if recognises and separator not in "".join(top[above : above + 1]):
        separator = "\0"
    found = records(chain(top[above:], lines), separator, keeps_indents=recognises)
    unfenced = (([] if recognises and cells == ["```"] else cells, height) for cells, height in found)
    yield from rows_under_header(unfenced, lines, above + 1, separator, refuses_notes=False)


def _prompt_names(source: Source) -> set[str]:
    given = [source.columns.prompt] if isinstance(source.columns.prompt, str) else source.columns.prompt or []
    return _NAMES | {part.lower() for name in given for part in (name.strip(), name.strip().partition(".")[0])}


def _find_header(top: list[str], source: Source) -> tuple[int, str] | None:
    """Of the line with the most known column names: its index, and its separator."""
    known, best, found = {*_prompt_names(source), "answer", "response", "reward"}, 0, None
    for index, line in enumerate(top):
        for separator in sorted(_SEPARATORS, key=line.count, reverse=True):
            names = {cell.strip(' "\r\n').lower() for cell in line[:10_000].split(separator)}
            are_names = not any(" " in name for name in names - known)
            if (count := len(names & known)) > best and (not best or are_names or count > 2):
                best, found = count, (index, separator)
    return found


def _tidied(table: Iterator[Line], prompts: set[str]) -> Iterator[Line]:
    """Without a first row of types, rows that spell the header, and a last row of totals."""
    top, last = list(islice(table, 2)), None
    if len(top) == 2 and _gives_types(top[0]) and not _is_like_a_legend(top[1], prompts):
        del top[0]
    for line in chain(top, table):
        names, cells = ([each.strip("\ufeff ").lower() for each in part] for part in (line.row, line.row.values()))
        if names != cells:
            yield from [last] if last else []
            last = as_text(line)
    cells = [cell.strip() for cell in last.row.values() if cell.strip()] if last else []
    if last and not (cells and _TOTAL.fullmatch(cells[0]) and all(map(_FIGURE.fullmatch, cells[1:]))):
        yield last


def _filled(line: Line) -> dict[str, str]:
    return {name.lower(): cell.strip().lower() for name, cell in line.row.items() if cell.strip()}


def _gives_types(line: Line) -> bool:
    return len(cells := _filled(line)) > 1 and all(map(_TYPE.fullmatch, cells.values()))


def _is_like_a_legend(line: Line, prompts: set[str]) -> bool:
    cells = _filled(line)
    mentions = sum(cell != name and bool(re.search(rf"\b{re.escape(name)}\b", cell)) for name, cell in cells.items())
    has_a_type = any(name in prompts and _TYPE.fullmatch(cell) for name, cell in cells.items())
    return _gives_types(line) or has_a_type or mentions > max(len(cells) / 2, 1)
