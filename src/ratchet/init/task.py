"""What kind of task a source's rows hold. Where they could as well hold another, the user is asked."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Literal, TypeVar

from ratchet.blend.pool import Pool
from ratchet.errors import InputError
from ratchet.files.answers import ANSWER_COLUMNS
from ratchet.files.cells import Line, brief, cell, folded, has
from ratchet.files.layouts import SIDES, find_prompt, find_response, response_columns
from ratchet.files.read import quietly, read_rows
from ratchet.files.structures import LISTS_OF_ANSWERS, alternatives, has_answers_within, is_texts, structure_in
from ratchet.init.draft import Draft
from ratchet.recipe.sources import Source
from ratchet.records import Prompt
from ratchet.score.code.reward import tests_of
from ratchet.score.code.suites import BadTests
from ratchet.score.math.expressions import find_expressions
from ratchet.score.math.references import read_reference
from ratchet.score.words.options import options_of, right_option
from ratchet.score.words.tokens import UNSPACED

Item = TypeVar("Item")
Kind = Literal["math", "match", "choice", "json", "code", "other", "responses", "pairs"]
"""The reward that grades it, or what the rows hold to be trained on as it is."""

_LOOKED_AT, _TESTS_READ = 1000, 20
_MOST = 0.8
_FEW_WORDS, _MOST_CLASSES = 8, 20
_NAME_WITH_DIGITS = re.compile(r"\d+(?:-\d+)+|\d+([/.])\d+\1\d+|[A-Z]+-?\d[\w.-]*|\d\w* [\w .,]*\b[A-Z][a-z]{2}.*")
"""A date, a version, a code or an address. To `math`, 2020-01-10 and 2020-02-09 are both 2009."""
_FUNCTION = re.compile(r"\b(?:def|function|func|fn) ?\w*\(|(?<!\\)\blambda\b[\w ,]*:")
_ROW_NUMBERS = {"id", "idx", "index"}


@dataclass(frozen=True)
class Task:
    kind: Kind
    pool: Pool
    prompts: list[Prompt]
    """From all over the source, which may be sorted."""
    classes: list[str]
    """The references, if they are a few that recur."""

    @property
    def is_sampled(self) -> bool:
        return self.kind not in ("responses", "pairs")


def choose_task(draft: Draft) -> Task:
    """Also chooses the reward, or training on the rows themselves."""
    with quietly():
        lines = list(islice(read_rows(draft.recipe.data.sources[0]), _LOOKED_AT))
    _choose_text_to_label(draft, lines[0])
    found = _as_given(draft, lines) or _by_columns(draft, lines)
    with quietly():
        pool = Pool(draft.recipe.data.sources[0], None)
    count = len(pool.prompts)
    prompts = [pool.prompts[place * count // min(count, _LOOKED_AT)] for place in range(min(count, _LOOKED_AT))]
    classes = _classes(pool)
    return Task(found or _by_references(draft, pool, prompts, classes), pool, prompts, classes)


def _choose_text_to_label(draft: Draft, line: Line) -> None:
    """Elsewhere `text` may be a whole conversation, and beside other columns only a part of the prompt."""
    others = sorted(folded(tuple(line.row)).keys() - _ROW_NUMBERS)
    if others in (["label", "text"], ["label", "sentence"]):
        draft.choose({"data.sources.0.columns.prompt": others[1]}, f"The model is asked to label each {others[1]}.")


def _as_given(draft: Draft, lines: Sequence[Line]) -> Kind | None:
    recipe = draft.recipe
    if recipe.generate.by == "data" and not all(has(lines[0], side) for side in SIDES):
        return "responses"
    if not recipe.score.rewards:
        return None
    kinds: list[Kind] = ["math", "match", "choice", "json", "code"]
    return next((kind for kind in kinds if kind == recipe.score.rewards[0].kind), "other")


def _by_columns(draft: Draft, lines: Sequence[Line]) -> Kind | None:
    """What must be settled before the rows can be read as prompts."""
    source = draft.recipe.data.sources[0]
    if all(has(lines[0], side) for side in SIDES):
        why = "Each row has a chosen and a rejected response, so DPO trains on those pairs. Nothing is sampled."
        draft.choose({"generate.by": "data", "train.loss": "dpo"}, why)
        _without_references(draft, lines, source)
        return "pairs"
    if (
        _share((Prompt(prompt_id="", source="", prompt="", row=each.row) for each in lines[:_TESTS_READ]), _has_tests)
        > 0.5
    ):
        _without_references(draft, lines, source)
        return _graded_by(draft, "code", "The rows hold tests, which each response's program must pass in a sandbox.")
    column, values = _structures(lines, source)
    if not values:
        return None
    format = source.columns.structure
    if format == "any_of" or (not format and (column in LISTS_OF_ANSWERS or all(map(has_answers_within, values)))):
        why = f"'{column}' lists the right answers to each question, and a response must give one of them."
        return _graded_by(draft, "match", why)
    if format == "json" or any(
        isinstance(each, dict) or any(isinstance(item, dict | list) for item in each) for each in values
    ):
        return _graded_by(draft, "json", f"The references in '{column}' are JSON, which a response must equal.")
    raise InputError(
        f"The references in '{column}' are lists, such as {brief(values[0])}. If any one item is a right answer, add "
        "--reward match. If a response must give the whole list, add --reward json."
    )


def _structures(lines: Sequence[Line], source: Source) -> tuple[str, list[list[object] | dict[str, object]]]:
    """The column of references, and those that are lists or objects, if they are more than a stray one."""
    names = [*ANSWER_COLUMNS, *LISTS_OF_ANSWERS] if source.columns.answer is None else [source.columns.answer]
    column = next((name for name in names if name and any(cell(line, name) is not None for line in lines)), "")
    filled = [line for line in lines if column and cell(line, column) is not None]
    values = [(isinstance(cell(line, column), str), structure_in(line, column)) for line in filled]
    # In a text, "[0, 1]" is more likely an interval.
    found = [
        value
        for is_text, value in values
        if isinstance(value, dict)
        or (
            isinstance(value, list)
            and (not is_text or is_texts(value) or any(isinstance(each, dict) for each in value))
        )
    ]
    is_single = column not in LISTS_OF_ANSWERS and all(
        isinstance(each, list) and len(each) == 1 and not isinstance(each[0], dict | list) for each in found
    )
    is_stray = all(is_text for is_text, _ in values) and len(found) < (1 - _MOST) * len(values)
    return column, [] if is_stray or (is_single and not any(is_text for is_text, _ in values)) else found


def _without_references(draft: Draft, lines: Sequence[Line], source: Source) -> None:
    column, values = _structures(lines, source)
    if values and not all(isinstance(cell(line, column), str | None) for line in lines):
        draft.choose({"data.sources.0.columns.answer": False}, f"'{column}' is not read as a reference.")


def _by_references(draft: Draft, pool: Pool, prompts: Sequence[Prompt], classes: Sequence[str]) -> Kind:
    answered = [each for each in prompts if each.answer is not None]
    columns, has_responses = (
        sorted(pool.recognised["answer"]),
        _share(prompts, lambda each: _has_response(each, pool)) > 0.5,
    )
    named = " or ".join(map(repr, columns))
    if has_responses and len(answered) < len(prompts) / 2:
        return _imitated(draft, "The rows hold responses and no references, so the model learns those responses.")
    if not answered:
        raise InputError(
            f"{pool.source.path} has prompts, and no references, tests or responses to learn from. Its columns: "
            f"{', '.join(prompts[0].row):.1000}. Name one in the source's columns.answer or columns.response, or add "
            "--reward judge:MODEL or --reward python:FILE.py:NAME."
        )
    is_in_doubt = has_responses and not pool.source.columns.answer and {*columns} & {"label", "target"}
    if is_in_doubt and _share(answered, lambda each: _response_gives_it(each, pool)) < _MOST:
        raise InputError(
            f"The rows hold responses, and {named} may be a reference or only describe them. To train on the "
            "responses, add --set generate.by=data. To grade new ones against it, add --reward match or --reward math."
        )
    unused = " The responses that the rows hold are not used: generate.by: data would train on them." * has_responses
    example = brief(answered[0].answer)
    if _share(answered, _names_an_option) >= _MOST:
        return _graded_by(draft, "choice", f"Each reference in {named} names one of its question's options.{unused}")
    if _share(answered[:_TESTS_READ], _has_tests) > 0.5:
        return _graded_by(
            draft, "code", f"{named} holds tests, which each response's program must pass in a sandbox.{unused}"
        )
    numbers, short = (
        _share(answered, _is_mathematics),
        _share(answered, lambda each: _is_short(each) or _is_mathematics(each)),
    )
    are_values = numbers >= 0.5 and re.search(r"\d", "".join(classes)) and columns != ["label"]
    if classes and not are_values and short >= _MOST:
        return _graded_by(
            draft, "match", f"The references in {named} are {len(classes)} classes, such as {example}.{unused}"
        )
    if numbers >= 0.5 and short >= _MOST:
        return _graded_by(
            draft, "math", f"{numbers:.0%} of the references in {named} are numbers or expressions.{unused}"
        )
    if short >= _MOST:
        return _graded_by(
            draft, "match", f"{short:.0%} of the references in {named} are a few words, such as {example}.{unused}"
        )
    return _imitated(
        draft,
        f"{1 - short:.0%} of the references in {named} are code or too long for a rule, so the model learns "
        f"{'the responses that the rows hold' if has_responses else 'to write them'}. A judge reward could grade them.",
    )


def _graded_by(draft: Draft, kind: Kind, why: str) -> Kind:
    draft.choose({"score.rewards": [{"kind": kind}]}, why)
    return kind


def _imitated(draft: Draft, why: str) -> Kind:
    draft.choose({"generate.by": "data"}, f"{why} Nothing is sampled.")
    return "responses"


def _classes(pool: Pool) -> list[str]:
    """Each in its commonest spelling, since case does not count for `match`."""
    spellings = defaultdict[str, Counter[str]](Counter)
    for answer in (each.answer.strip() for each in pool.prompts if each.answer is not None):
        spellings[answer.casefold()][answer] += 1
        if len(spellings) > _MOST_CLASSES:
            return []
    classes = sorted(each.most_common(1)[0][0] for each in spellings.values())
    recur = len(classes) > 1 and sum(each.total() for each in spellings.values()) >= 5 * len(classes)
    return classes if recur and all(alternatives(each) == [each] for each in classes) else []


def _share(items: Iterable[Item], test: Callable[[Item], bool]) -> float:
    results = list(map(test, items))
    return sum(results) / len(results)


def _has_tests(prompt: Prompt) -> bool:
    with suppress(BadTests):
        return tests_of(prompt, None) is not None
    return False


def _has_response(prompt: Prompt, pool: Pool) -> bool:
    line, named = Line(prompt.prompt_id, prompt.row), pool.source.columns
    return bool(response_columns(line, named) or find_prompt(line, named).conversation.reply)


def _response_gives_it(prompt: Prompt, pool: Pool) -> bool:
    with suppress(InputError):
        response = find_response(Line(prompt.prompt_id, prompt.row), pool.source.columns)
        return re.search(rf"(?<![\w.]){re.escape(prompt.answer or '')}\W*\Z", response, re.IGNORECASE) is not None
    return False


def _names_an_option(prompt: Prompt) -> bool:
    options = options_of(prompt)
    return any(options.values()) and right_option(prompt.answer or "", options) is not None


def _is_mathematics(prompt: Prompt) -> bool:
    """A sentence that ends in a number is not."""
    answer = prompt.answer or ""
    has_prose = sum(word.isalpha() and len(word) > 2 for word in answer.split()) > 3 and "\\boxed" not in answer
    if has_prose or _NAME_WITH_DIGITS.fullmatch(answer.strip()) or _FUNCTION.search(answer):
        return False
    return read_reference(answer[-2000:]).find is find_expressions


def _is_short(prompt: Prompt) -> bool:
    """Code is not, since it can be written in many ways."""
    answer = prompt.answer or ""
    return len(answer.split()) + len(UNSPACED.findall(answer)) / 2 <= _FEW_WORDS and not _FUNCTION.search(answer)
