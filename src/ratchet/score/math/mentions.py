"""A mention is a whole value as it stands in a sentence: a number, an expression, a choice, or a list of them."""

import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ratchet.score.math import hedges
from ratchet.score.math.normalise import CLOSE, OPEN

_CONTEXT = 120
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\bMr\.)(?<!\bMrs\.)(?<!\bMs\.)(?<!\bDr\.)(?<!\bvs\.)(?<!\bsq\.) +|\n")
_CONJUNCTION = re.compile(r",? ?(?:and|and/or|&|/|und|et|和) ?")


class Term(NamedTuple):
    text: str
    unit: str = ""


class Mention(NamedTuple):
    start: int
    end: int
    terms: tuple[Term, ...]
    key: frozenset[str]
    """Equal for mentions of the same value, as far as that shows without algebra."""
    is_boxed: bool = False
    is_result: bool = False
    """Whether it ends a calculation."""
    amount: Hashable = None
    """Equal for one quantity in different units."""

    def agrees(self, other: "Mention") -> bool:
        return self.key == other.key or (self.amount is not None and self.amount == other.amount)


Finder = Callable[[str], list[Mention]]
"""Finds one kind of value in a normalised sentence."""


@dataclass
class Sentence:
    text: str
    find: Finder = field(repr=False)

    @cached_property
    def mentions(self) -> list[Mention]:
        return self.find(self.text)

    @cached_property
    def words(self) -> str:
        return plain(self.text)

    def around(self, mention: Mention) -> tuple[str, str]:
        """The words before a mention and those after it, as `hedges` takes them."""
        before = plain(self.text[max(mention.start - _CONTEXT, 0) : mention.start]).strip(" (")
        return before, plain(self.text[mention.end : mention.end + _CONTEXT])

    def opens_box(self, mention: Mention) -> bool:
        return OPEN in self.text[max(mention.start - 1, 0) : mention.end]

    def between(self, first: Mention, second: Mention) -> str:
        return plain(self.text[first.end : second.start])


def sentences(text: str, find: Finder) -> list[Sentence]:
    return [Sentence(part, find) for each in _SENTENCE_END.split(text) if (part := each.strip())]


def plain(text: str) -> str:
    return text.replace(OPEN, "").replace(CLOSE, "").lower()


def in_lists(text: str, mentions: Iterable[Mention]) -> list[Mention]:
    """Joins "3, 4 and 9" and "7 or 8" into one mention each, so that no part counts alone."""
    joined: list[Mention] = []
    for mention in mentions:
        if joined and _continues(text, last := joined[-1], mention):
            if last.agrees(mention) and last.key != mention.key:  # "90 minutes, or 1.5 hours"
                joined[-1] = last._replace(end=mention.end)
                continue
            terms, key = last.terms + mention.terms, last.key | mention.key
            joined[-1] = Mention(last.start, mention.end, terms, key, last.is_boxed or mention.is_boxed)
        else:
            joined.append(mention)
    return joined


def _continues(text: str, last: Mention, mention: Mention) -> bool:
    gap = plain(text[last.end : mention.start])
    if last.is_boxed != mention.is_boxed or (mention.is_result and not mention.is_boxed):
        return False
    if gap.strip() in (",", ";"):  # which may also end a clause, as in "4 from 30, 26 remain"
        is_clause = re.match(r" (?!and\b|or\b)[a-z]", plain(text[mention.end : mention.end + 8]))
        return len(last.terms) > 1 or not is_clause
    if not gap.strip():  # but "B) A and C" is option B, and "12 (3 * 4)" is 12
        is_option = text[last.end - 1] == ")" and last.terms[-1].text.isalpha()
        return not is_option and not re.fullmatch(r"\([-+*/\d. ]+\)", text[mention.start : mention.end])
    return bool(_CONJUNCTION.fullmatch(gap) or hedges.OR.fullmatch(gap.strip(", ")) or gap == " o ")
