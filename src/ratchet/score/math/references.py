"""Reads a reference answer: a value, perhaps with its unit, or a worked solution that ends in one."""

import re
from functools import lru_cache
from typing import NamedTuple

from ratchet.score.math import hedges, labels
from ratchet.score.math.equivalence import equivalent
from ratchet.score.math.expressions import find_expressions
from ratchet.score.math.final_answer import final_answer
from ratchet.score.math.mentions import Finder, Mention, Term, plain
from ratchet.score.math.normalise import CLOSE, OPEN, normalise

_WORKED = re.compile(r"\\boxed|####|[Aa]nswer|\w \w+ \S+\.$|\n")
_MARKED = re.compile(rf"{OPEN}([^{CLOSE}]+){CLOSE}|(?:[Aa]nswer(?: is:?|:)|####) ?([^{OPEN}\n]{{1,100}}?)\.?$")
_LETTERS = re.compile(r"\(?[A-J]\)?(?:(?:, ?| and )\(?[A-J]\)?)*|\([a-j]\)|\([A-J]\) [A-Za-z\d].*|[A-J][):] .*")


class Reference(NamedTuple):
    terms: tuple[Term, ...]
    find: Finder
    """Finds values of its kind."""

    def matches(self, given: Mention) -> bool:
        if self.find is find_expressions:
            return equivalent(self.terms, given.terms)
        return given.key == {term.text for term in self.terms}


@lru_cache(maxsize=4096)
def read_reference(answer: str) -> Reference:
    # A reference is mathematics even without dollar signs: `5!` is a factorial.
    text = normalise(re.sub(r"(?:(?<=[\d)])|(?<=\b[a-z]))!", r"\\fact ", answer))
    if _WORKED.search(answer.strip()) and "matrix" not in answer.rpartition(r"\boxed")[2]:
        if (marked := _MARKED.search(text)) and text.count(OPEN) < 2:
            text = marked[1] or marked[2]
        elif concluded := final_answer(text, find_expressions, lambda _: 0):
            return Reference(concluded.terms, find_expressions)
    return _as_value(" ".join(text.replace(OPEN, "").replace(CLOSE, "").split()).rstrip("."))


def _as_value(text: str) -> Reference:
    if _LETTERS.fullmatch(text) and (letters := labels.find_choices(text)):
        return Reference(letters[0].terms, labels.find_choices)
    if truth := labels.TRUTHS.get(text.lower()):
        return Reference((Term(truth),), labels.find_truths)
    found = find_expressions(OPEN + text + CLOSE)
    if len(found) == 1 and found[0].start <= 1 and not re.fullmatch(r"[^\W\d]{2,}(?: [^\W\d]+)*", text):
        rest = plain(text[found[0].end - 1 :])
        if re.fullmatch(r"(?: ?[^\W\d]+){0,3}", rest) and not hedges.is_hedged("", rest):
            return Reference(found[0].terms, find_expressions)
    return Reference((Term(labels.as_phrase(text)),), labels.find_phrases)
