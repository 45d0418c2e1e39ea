"""The choices of a multiple-choice question, and the labels that a prompt shows them under."""

import ast
import re
from contextlib import suppress
from functools import lru_cache
from itertools import count, islice, product, takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple

from ratchet.errors import InputError
from ratchet.files.cells import ABSENT, Line, folded, from_json, lookup
from ratchet.recipe.sources import Columns

_LISTS = (
    *("choices", "options", "endings", "answer_choices", "answer_options", "candidates", "alternatives"),
    *("choice_list", "option_list", "question.choices"),
)
_FIRST_OF_SEVERAL = re.compile(r"((?:choice|option|ending|answer|mc_answer|sol|op)[ _]?)([a01])|()(a)")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*" """.strip()
_ITEM = re.compile(rf"{_QUOTED}|[^\s,'\"]+")
_ARRAY = re.compile(rf"array\(\[((?:{_QUOTED}|[\s,])*)\](?:,\s*dtype=[^)]*)?\)")
_LABEL = re.compile(r"(?<![\w.])([A-Za-z]|\d\d?)(?:[)\]]:?\s*|(?:[.:]| -)\s+)")


class Choices(NamedTuple):
    columns: tuple[str, ...]
    labels: list[str]
    """The file's own, or else A, B and so on."""
    texts: list[str]

    @property
    def shown(self) -> dict[str, str]:
        """By label. Numbers give way to letters, since a reply of 2 could mean the label or the value."""
        labels = _letters(len(self.labels)) if any(map(str.isdigit, self.labels)) else self.labels
        return dict(zip(labels, self.texts, strict=True))

    def label_in(self, prompt: str, place: int) -> str | None:
        """The label of one choice, if the prompt shows each of them under a label of its own."""
        found, longest_first = {}, sorted(set(self.texts), key=len, reverse=True)
        for mark in _LABEL.finditer(prompt):
            for text in longest_first:
                end = mark.end() + len(text)
                if prompt.startswith(text, mark.end()) and not prompt[end : end + 1].isalnum():
                    found[text] = mark[1]
                    break
        return found[self.texts[place]] if len(set(found.values())) == len(longest_first) else None

    def are_labelled_in(self, prompt: str) -> bool:
        """Whether the prompt seems to show the labels, in whatever form."""
        marks = r"\w+" if all(text in prompt for text in self.texts) else _LABEL.pattern
        return set(re.findall(marks, prompt, re.ASCII)) >= set(self.labels)


def choice_columns(line: Line, named: Columns) -> tuple[str, ...]:
    if named.choices is not None:
        return (named.choices,) if isinstance(named.choices, str) and named.choices else tuple(named.choices)
    found = _recognised(tuple(line.row))
    if not found and _is_nested(lookup(line.row, "question")):
        return ("question.choices",)
    return found


def find_choices(line: Line, named: Columns) -> Choices | None:
    """None unless the row has at least two."""
    if not (columns := choice_columns(line, named)):
        return None
    values = [None if (value := lookup(line.row, name)) is ABSENT else value for name in columns]
    while values and values[-1] in (None, ""):
        values.pop()
    listed = values if columns[1:] else parsed(values[0], line) if values else None
    if isinstance(listed, dict) and isinstance(listed.get("text"), list) and isinstance(listed.get("label"), list):
        listed = dict(zip(listed["label"], listed["text"], strict=False))
    elif isinstance(listed, list) and all(
        isinstance(each, dict) and {"label", "text"} <= each.keys() for each in listed
    ):
        listed = {str(each["label"]): each["text"] for each in listed}
    elif isinstance(listed, list):
        listed = _lettered(listed)
    if not isinstance(listed, dict) or any(isinstance(each, dict | list | bytes) for each in listed.values()):
        return None
    texts = {str(label): str(text).strip() for label, text in listed.items() if text is not None}
    return Choices(columns, list(texts), list(texts.values())) if len(texts) > 1 else None


def parsed(value: Any, line: Line) -> Any:
    """A list or an object that a CSV cell holds as JSON, or as Python or NumPy prints it. Else the value itself."""
    if not (isinstance(value, str) and (text := value.strip())[:1] + text[-1:] in ("[]", "{}")):
        return value
    with suppress(InputError):
        return from_json(text, line.place, "choices")
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if text.startswith("{"):
            return ast.literal_eval(_ARRAY.sub(r"[\1]", text))
        # NumPy puts no commas between the items, and Python would join such strings into one.
        return [ast.literal_eval(item) for item in _ITEM.findall(text[1:-1])]
    return value


def _is_nested(question: Any) -> bool:
    return isinstance(question, dict) and "choices" in question


@lru_cache(maxsize=64)
def _recognised(columns: tuple[str, ...]) -> tuple[str, ...]:
    keys = folded(columns)
    for name in _LISTS:
        if name in keys:
            return (name,)
    for first in filter(None, map(_FIRST_OF_SEVERAL.fullmatch, sorted(keys))):
        stem, start = first[1] or "", first[2] or "a"
        endings = ascii_lowercase if start == "a" else map(str, range(int(start), len(keys) + 1))
        found = tuple(takewhile(keys.__contains__, (stem + ending for ending in endings)))
        if len(found) > (1 if stem else 2):
            return found
    return ()


def _letters(number: int) -> list[str]:
    """A to Z, and then AA, AB and so on."""
    names = ("".join(letters) for size in count(1) for letters in product(ascii_uppercase, repeat=size))
    return list(islice(names, number))


def _lettered(items: list[Any]) -> dict[str, Any]:
    """Without the letters that the texts themselves may all start with, as in AQuA's `A)21`."""
    found = {letter: "" if item is None else item for letter, item in zip(_letters(len(items)), items, strict=True)}
    marks = {letter: _LABEL.match(str(item).removeprefix("(")) for letter, item in found.items()}
    if all(mark and mark[1].upper() == letter for letter, mark in marks.items()):
        return {letter: mark.string[mark.end() :] for letter, mark in marks.items() if mark}
    return found
