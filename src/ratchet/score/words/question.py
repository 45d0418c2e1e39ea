"""What a prompt tells of its answer: the words that a reply only repeats, and the classes to choose from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ratchet.score.math import hedges
from ratchet.score.math.labels import find_phrases
from ratchet.score.math.mentions import sentences
from ratchet.score.words.tokens import Token, occurrences, prepared, spelling, tokens
from ratchet.score.words.vocabulary import FUNCTION_WORDS

LONGEST_SENTENCE = 1000
_ASKING = re.compile(r"[^.?!\n]*\?|^(?:who|what|when|where|which|how|name)\b.*", re.IGNORECASE | re.MULTILINE)
_ALTERNATIVES = re.compile(rf"(?:[\w-]+, )*[\w-]+,? ?{hedges.OR.pattern}.*|[^,]*还是.*")
_STEM = re.compile(r"^\W*wh(?:(?! of \w+,)[^,:])*[,:]")
"""Of "Which is larger, Paris or Lyon?", it is no alternative."""
_CLASSES = re.compile(r"\bone of(?: the following| these)?(?: \w+)?: ?(.{1,2000})", re.IGNORECASE)


@dataclass(frozen=True)
class Question:
    restated: frozenset[str]
    """The words of the sentences that ask, without the answers that they offer."""
    topic: frozenset[str]
    """Those of them that say what is asked. If no sentence asks, they are taken from all."""
    classes: frozenset[str]
    """The spellings of those that it lists, as in "Answer with one of: negative, positive"."""
    offered: frozenset[str]
    """The words of its classes and alternatives."""

    @classmethod
    def of(cls, text: str) -> "Question":
        lines = [part.text[-LONGEST_SENTENCE:] for part in sentences(prepared(text), find_phrases)]
        asking = [each[0].lower() for line in lines if (each := _ASKING.match(line) or _ASKING.search(line[-300:]))]
        offered = [each[0] for line in asking if (each := _ALTERNATIVES.search(_STEM.sub("", line)[-300:]))]
        listed = [prepared(each) for last in _CLASSES.findall(text)[-1:] for each in re.split(", | or ", last)]
        answers = _words(offered + listed)
        classes = frozenset(spelling(tokens(each)) for each in listed) - {""}
        return cls(_words(asking) - answers, _words(asking or lines) - answers - FUNCTION_WORDS, classes, answers)

    def classes_in(self, words: Sequence[Token]) -> list[range]:
        """The places of each one's words."""
        return [range(first, last + 1) for each in self.classes for first, last in occurrences(each, words)]

    def topic_in(self, words: Sequence[Token]) -> frozenset[str]:
        return self.topic & {each.text for each in words}


def _words(texts: Sequence[str]) -> frozenset[str]:
    return frozenset(each.text for each in tokens(" ".join(texts)))
