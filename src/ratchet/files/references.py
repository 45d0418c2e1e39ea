"""What a reference stands for: itself, one of the row's choices, a class, or the lack of a reference."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from ratchet.errors import InputError
from ratchet.files.answers import ANSWER_COLUMNS, find_answer, single
from ratchet.files.cells import Codes, Line, brief, cell, folded, has
from ratchet.files.choices import Choices, choice_columns, find_choices, parsed
from ratchet.files.structures import find_structure
from ratchet.recipe.sources import Columns

_OF_A_CHOICE = (
    *("answerkey", "answer_key", "answer_index", "answer_idx", "cop", "gold", "correct", "correct_option"),
    *("correct_choice", "correct_index", "correct_idx", "correct_answer_num"),
)
_LIKE_CHOICES = re.compile("answers|choice|option|alternative|candidate|targets", re.IGNORECASE)
_CUSTOMS = {  # by the columns of the choices and of the reference
    ("choices", "answer"): ("index_from_0", "MMLU"),
    ("options", "answer_index"): ("index_from_0", "MMLU-Pro"),
    ("endings", "label"): ("index_from_0", "HellaSwag"),
    ("ending0", "label"): ("index_from_0", "SWAG"),
    ("sol1", "label"): ("index_from_0", "PIQA"),
    ("choice1", "label"): ("index_from_0", "COPA"),
    ("option1", "answer"): ("index_from_1", "WinoGrande"),
    ("answera", "label"): ("index_from_1", "Social IQa"),
}
_NEVER_ANSWERS = {
    *("n/a", "[n/a]", "(n/a)", "n.a.", "<na>", "\\n", "notfound", "no answer", "<no answer>", "no_answer"),
    *("no answer provided", "no answer given", "no answer available", "[no answer]", "[invalid]", "(none)", "<none>"),
    *("#n/a", "#value!", "#ref!", "#name?", "#div/0!", "#num!", "#null!", "#error!"),
}
_NO_NUMBERS = {"null", "nan", "?", "-", "--", "\N{EM DASH}", "[]", "{}", "tbd", "hidden"}
_NO_NUMBERS |= {"???", "todo", "missing", "<unk>", "not available", "not applicable", "not provided"}
"""Each answers some question about code or signs, but is no answer among numbers or choices."""
_OFTEN_ANSWERS = {"none", "na", "unknown", "unanswerable", "proof", "nil"}
_NO_CLASS = {"-1", "-100"}
_MAY_BE_MISSING = _NEVER_ANSWERS | _NO_NUMBERS | _NO_CLASS
_NUMBER = re.compile(r"[-+]?[\d.,/]*\d")
_WHOLE = re.compile(r"(-?\d{1,9})(\.0*)?")
_CODE = re.compile(r"(?:(?:option|choice)[ _]?)?\(?(\w)[).]?")


class Reference(NamedTuple):
    text: str | None
    """For a choice, the choice's text."""
    column: str | None
    choices: Choices | None = None
    """If the source's references are codes for them."""
    place: int | None = None
    doubt: str | None = None
    """What to warn of, as the end of a sentence that begins with the source's references."""

    def given(self, prompt: str) -> str | None:
        """What a right reply to this prompt says: the choice's label if the prompt shows one, or else its text."""
        if self.choices is None or self.place is None:
            return self.text
        if label := self.choices.label_in(prompt, self.place):
            return label
        return self.choices.labels[self.place] if self.choices.are_labelled_in(prompt) else self.text


def find_reference(line: Line, named: Columns) -> Reference:
    has_a_key = line.codes.formats or any(has(line, name) for name in _OF_A_CHOICE if named.structure)
    if named.structure and (named.answer or not has_a_key) and (found := find_structure(line, named)):
        return Reference(*found)
    if named.rules < 2 or _is_an_output(line, named):
        return Reference(*find_answer(line, named))
    choices = find_choices(line, named) if line.codes.formats or line.classes else None
    text, column = _written(line, named, choices)
    names = line.classes.get(folded(tuple(line.row)).get(str(column).lower(), "")) if not named.answer_format else None
    coded = choices if names or line.codes.formats not in ((), ("text",)) else None
    if text is None or column is None:
        return Reference(None, column, coded)
    word = _plain(text)
    if _means_none(text, line, named, choices, is_class=bool(names)):
        doubt = (
            f"include {brief(text)}, which is read as no reference. If it is one, set the source's columns.no_answer"
        )
        if _is_impossible(line):
            doubt = "are left out where is_impossible is true. To keep them, set the source's columns.no_answer"
        return Reference(None, column, coded, doubt=f"{doubt} to []." if named.no_answer is None else None)
    if names and word.isdigit() and int(word) < len(names):
        name = names[int(word)]
        if not choices or (set(names) != set(choices.texts) and int(word) >= len(choices.texts)):
            return Reference(name, column)
        place = choices.texts.index(name) if set(names) == set(choices.texts) else int(word)
        return Reference(choices.texts[place], column, choices, place)
    if choices and line.codes.formats:
        return _choice(text, column, choices, line, named)
    if column == "label" and word.isdigit() and not named.answer_format and isinstance(cell(line, "label_text"), str):
        return Reference(cell(line, "label_text"), "label_text")
    return Reference(text, column, doubt=_doubt(text, line, named))


def needs_a_survey(line: Line, named: Columns) -> bool:
    """Whether the row's reference cannot be read without those of the other rows. It is asked of every row."""
    if named.rules < 2 or named.answer == "":
        return False
    names = [named.answer] if named.answer else _answer_columns(tuple(line.row))
    values = (cell(line, name) for name in names)
    words = (_plain(str(value)) for value in values if isinstance(value, str | int | float))
    return bool(choice_columns(line, named)) or any(word in _NO_NUMBERS or word in _NO_CLASS for word in words)


def survey(lines: Iterable[Line], named: Columns) -> Codes:
    """A format has to fit most rows. Where several fit as many and disagree, the rows leave it open."""
    fits, meanings, custom = Counter[str](), dict[str, int](), None
    rows, are_numbers, classes = Counter[str](), True, set[str]()
    for line in _readable(lines):
        choices = find_choices(line, named)
        try:
            text, column = _written(line, named, choices)
        except InputError:  # a filter may yet leave the row out
            continue
        if _is_an_output(line, named) or column is None:
            continue
        word = _plain(text or "")
        if text is None or word in _missing(named):
            rows["missing"] += bool(choices)
            rows["missing, and a choice"] += bool(choices and word in map(_plain, choices.texts))
            continue
        are_numbers = are_numbers and bool(_NUMBER.fullmatch(word))
        classes.update([word] if len(classes) < 100 else [])
        if choices:
            rows["with a reference"] += 1
            custom = _CUSTOMS.get((choices.columns[0], column.lower()))
            custom = ("label", "ARC") if choices.labels[0].isdigit() else custom
            for format, place in _places(text, choices).items():
                fits[format] += 1
                meanings[format] = hash((meanings.get(format, 0), rows["with a reference"], choices.texts[place]))
    codes = Codes(are_numbers=are_numbers, are_classes=classes == set(map(str, range(len(classes)))) != {"0"})
    best = [format for format, count in fits.items() if count == max(fits.values())]
    if named.answer_format:
        best = [named.answer_format]
    elif not rows["with a reference"]:  # a test set whose references are hidden
        best = ["label"] if rows["missing"] > rows["missing, and a choice"] else ["text"]
    elif 2 * max(fits.values(), default=0) < rows["with a reference"]:
        best = []
    elif "label" in best and "text" not in best:
        best = ["label"]
    elif len({meanings[format] for format in best}) == 1:
        best = best[:1]
    elif custom and custom[0] in best:
        return codes._replace(formats=custom[:1], as_in=custom[1])
    return codes._replace(formats=tuple(best))


def _readable(lines: Iterable[Line]) -> Iterable[Line]:
    """A row that cannot be read is refused in its turn."""
    with suppress(InputError):
        yield from lines


@lru_cache(maxsize=64)
def _answer_columns(columns: tuple[str, ...]) -> list[str]:
    return [name for name in ANSWER_COLUMNS if name.partition(".")[0] in folded(columns)]


def _is_an_output(line: Line, named: Columns) -> bool:
    """Ratchet writes what a code stands for, beside the choices."""
    is_own = "prompt_id" in line.row and "source" in line.row and "prompt" in line.row
    return is_own and isinstance(line.row.get("answer"), str) and named.answer in (None, "answer")


def _written(line: Line, named: Columns, choices: Choices | None) -> tuple[str | None, str | None]:
    """The reference as the file has it, and its column even if that is empty."""
    text, column = find_answer(line, named)
    if text is not None or not choices or named.answer is not None:
        return text, column or None
    present = [name for name in (*_OF_A_CHOICE, "answer", "label", "target") if has(line, name)]
    for name in present:
        if name in _OF_A_CHOICE and isinstance(value := single(cell(line, name)), str | int | float) and value == value:
            return str(value), name
    return None, next(iter(present), None)


def _plain(text: str) -> str:
    """pandas writes 2 as 2.0 in a column that has empty cells."""
    text = text.strip().lower()
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


def _missing(named: Columns) -> set[str]:
    """All that may stand for a missing reference."""
    return _MAY_BE_MISSING if named.no_answer is None else set(map(_plain, named.no_answer))


def _is_impossible(line: Line) -> bool:
    """As SQuAD 2 marks a question that its passage does not answer."""
    return str(line.row.get("is_impossible")).lower() == "true"


def _means_none(text: str, line: Line, named: Columns, choices: Choices | None, is_class: bool) -> bool:
    word = _plain(text)
    if named.no_answer is not None:
        return word in _missing(named)
    if _is_impossible(line):
        return True
    if choices and line.codes.formats == ("text",) and word in map(_plain, choices.texts):
        return False
    if is_class or (choices and line.codes.formats):
        return word in _MAY_BE_MISSING or word in _OFTEN_ANSWERS
    if word in _NO_CLASS:
        return line.codes.are_classes and _plain(str(cell(line, "label"))) == word
    # In lower case it is what Python prints for an empty cell.
    return word in _NEVER_ANSWERS or text == "nan" or (word in _NO_NUMBERS and line.codes.are_numbers)


def _places(text: str, choices: Choices) -> dict[str, int]:
    """The choice that a reference names under each format that fits it."""
    word, texts, found = _plain(text), list(map(_plain, choices.texts)), {}
    label, labels = bare[1] if (bare := _CODE.fullmatch(word)) else word, list(map(_plain, choices.labels))
    if word in texts:
        found["text"] = texts.index(word)
    if label in labels:
        found["label"] = labels.index(label)
    for first in (0, 1):
        if _WHOLE.fullmatch(label) and 0 <= int(label) - first < len(texts):
            found[f"index_from_{first}"] = int(label) - first
    return found


def _choice(text: str, column: str, choices: Choices, line: Line, named: Columns) -> Reference:
    places, format = _places(text, choices), line.codes.formats[0]
    if len({places.get(each) for each in line.codes.formats}) > 1:
        readings = [f"{each} for {brief(choices.texts[places[each]])}" for each in line.codes.formats if each in places]
        raise InputError(
            f"{line.place}: the rows do not show which choice the reference {brief(text)} names. Set the source's "
            f"columns.answer_format to {', or '.join(readings)}."
        )
    if format == "text" and (format in places or not places or named.answer_format):
        return Reference(text, column)
    if format not in places:
        if format == "label" and not places and set(re.findall(r"\w", text)) <= set(choices.shown):
            return Reference(text, column, choices)  # several letters
        raise InputError(
            f"{line.place}: the reference {brief(text)} names none of its {len(choices.texts)} choices in the format "
            f"of the other rows, {format}. Fix it, or set the source's columns.answer_format or columns.no_answer."
        )
    doubt = line.codes.as_in and (
        f"are read as {format}, as in {line.codes.as_in}, although the rows would allow another reading. Set the "
        "source's columns.answer_format to confirm or correct that."
    )
    return Reference(choices.texts[places[format]], column, choices, places[format], doubt)


def _doubt(text: str, line: Line, named: Columns) -> str | None:
    word = _plain(text)
    if named.no_answer is None and (word in _NO_NUMBERS or word in _OFTEN_ANSWERS):
        return (
            f"include {brief(text)}, which is read as a right answer. If it means that there is none, list it in the "
            "source's columns.no_answer; if not, set that to []."
        )
    if len(word) == 1 and word.isdecimal() and not named.answer_format:
        for name in choice_columns(line, named)[:1]:
            if isinstance(parsed(cell(line, name), line), str) and len(choice_columns(line, named)) == 1:
                return (
                    f"are read as they are written, because '{name}' is not a list. If they number its choices, save "
                    "those as a JSON list; if not, set the source's columns.answer_format to text."
                )
        for name, value in () if choice_columns(line, named) or named.choices is not None else line.row.items():
            listed = parsed(value, line) if _LIKE_CHOICES.search(name) else None
            if isinstance(listed, list) and len(listed) >= max(int(word), 2):
                return (
                    f"are read as they are written. If they number the entries of '{name}', name that in the source's "
                    "columns.choices; if not, set that to false."
                )
    return None
