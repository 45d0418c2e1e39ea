"""The options of a multiple-choice question, as its prompt or its row gives them."""

import re
from string import ascii_uppercase

from ratchet.files.cells import Line
from ratchet.files.choices import find_choices
from ratchet.recipe.sources import Columns
from ratchet.records import Prompt
from ratchet.score.math.final_answer import tail
from ratchet.score.words.tokens import prepared, spelling, tokens

_ALPHABETS = (
    ascii_uppercase,
    "123456789",
    "АБВГДЕ",
    "ΑΒΓΔΕ",
    "甲乙丙丁戊",
    "アイウエオ",
    "가나다라마",
    "أبجد",
    "אבגד",
    "कखगघ",
    "กขคง",
)
_CLOSING = (
    r"(?:[)\]\N{FULLWIDTH RIGHT PARENTHESIS}\N{IDEOGRAPHIC COMMA}\N{FULLWIDTH FULL STOP}\N{FULLWIDTH COLON}]:?"
    r"|[.:](?!\d)| - )"
)
_OPENING = r"[(\[\N{FULLWIDTH LEFT PARENTHESIS}]?"
_OWN_LINE = re.compile(rf"^[ *-]*{_OPENING}(\w){_CLOSING}\** *", re.MULTILINE)
_WITHIN_A_LINE = re.compile(rf"(?<![^\s?:\N{{FULLWIDTH QUESTION MARK}}]){_OPENING}(\w){_CLOSING} *")
_LABELLED = re.compile(r"(?:(?:option|choice) )?[(\[]?(\w)(?:[)\].]?|[)\].:] .*)", re.IGNORECASE | re.DOTALL)


def options_of(prompt: Prompt) -> dict[str, str]:
    """Their texts by their labels, in capitals. Options that the prompt shows under no label have keys from #0."""
    question = tail(prompt.question)
    found = [_listed(question, marks, labels) for labels in _ALPHABETS for marks in (_OWN_LINE, _WITHIN_A_LINE)]
    choices = find_choices(Line(prompt.prompt_id, prompt.row), Columns())
    # Numbers may as well list a question's statements, so letters go first.
    if listed := max(found, key=lambda each: (bool(each) and "1" not in each, len(each))):
        return listed
    if choices and prompt.answer in choices.texts:
        return {f"#{place}": text for place, text in enumerate(choices.texts)}
    is_a_letter = re.fullmatch(r"\(?[A-Ja-j]\)?", (prompt.answer or "").strip())
    return dict.fromkeys("ABCDEFGHIJ", "") if is_a_letter else {}


def right_option(reference: str, options: dict[str, str]) -> str | None:
    labelled = _LABELLED.fullmatch(reference.strip())
    label = labelled[1].upper() if labelled and labelled[1].upper() in options else None
    wanted = spelling(tokens(prepared(reference)))
    named = [key for key, text in options.items() if wanted and spelling(tokens(prepared(text))) == wanted]
    if label and label.isdigit() and named not in ([], [label]):
        return None  # the second option, or the one that says 2?
    return label or (named[0] if len(named) == 1 else None)


def _listed(question: str, pattern: re.Pattern[str], labels: str) -> dict[str, str]:
    """The last list whose labels count up from the first. Earlier ones are examples."""
    lists: list[list[re.Match[str]]] = []
    for mark in pattern.finditer(question):
        if mark[1].upper() == labels[0]:
            lists.append([mark])
        elif lists and mark[1].upper() == labels[len(lists[-1]) :][:1]:
            lists[-1].append(mark)
    marks = next((each for each in reversed(lists) if len(each) > 1), [])
    ends = [*(each.start() for each in marks[1:]), len(question)]
    texts = (question[mark.end() : end].partition("\n")[0] for mark, end in zip(marks, ends, strict=False))
    return {label: re.sub(r"(?:,| or)+$", "", text.strip()) for label, text in zip(labels, texts, strict=False)}
