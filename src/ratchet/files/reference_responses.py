"""Under `generate.by: data`, rows that hold only a question and its answer are trained on that answer."""

from contextlib import suppress

from ratchet.errors import InputError
from ratchet.files.answers import is_worked
from ratchet.files.cells import Line, cell, has
from ratchet.files.layouts import SIDES, ambiguous, find_prompt, response_columns
from ratchet.files.read import quietly, read_rows
from ratchet.files.references import find_reference
from ratchet.files.structures import alternatives
from ratchet.recipe.sources import Source
from ratchet.records import Prompt, Row

_WORKINGS = (
    *("solution", "rationale", "explanation", "reasoning", "cot", "long_answer", "generation", "generations"),
    *("responses", "extra_info.solution", "extra_info.answer"),
)
"""Beside a reference, one of these is as likely what is meant to be learnt."""


def reference_column(source: Source) -> str | None:
    """None if any row has a response or a pair, or if none has a reference. What cannot be read is refused later."""
    column, named = None, source.columns
    with quietly(), suppress(InputError):
        for line in () if named.response else read_rows(source):
            with suppress(InputError):
                if has(line, SIDES[0]) or response_columns(line, named) or find_prompt(line, named).conversation.reply:
                    return None
                column = column or find_reference(line, named).column
    return column


def with_its_reference(line: Line, prompt: Prompt, source: Source, column: str) -> Row:
    """The row with a response: all of a worked solution, or else the reference as the prompt asks for it."""
    given = cell(line, column)
    if rivals := [name for name in _WORKINGS if name != column and cell(line, name) not in (None, given)]:
        raise ambiguous(line, "response", [column, *rivals])
    is_whole = isinstance(given, str) and (column == "solution" or is_worked(given))
    answer = alternatives(prompt.answer or "")[0] if source.columns.structure == "any_of" else prompt.answer or ""
    return line.row | {"response": given if is_whole else answer}
