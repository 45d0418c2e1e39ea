"""One sentence as an answer. That is the first thing that it adds to the question, and only remarks may follow.

Any word that is not known to be harmless counts as a part of the answer. It is right if it ends in the reference,
as a full name ends in the surname. Only its end is compared, so to name several gains nothing.
"""

import re
from functools import cached_property

from ratchet.score.math import hedges
from ratchet.score.math.marks import MARK
from ratchet.score.math.normalise import CLOSE, OPEN
from ratchet.score.words.question import Question
from ratchet.score.words.tokens import Token, lowered, spelling, tokens
from ratchet.score.words.vocabulary import COPULAS, FUNCTION_WORDS, NEGATIONS, QUALIFIERS

_INTRODUCTION = re.compile(
    r"(?:although|though|while|whereas|based on|according to) \w+ [^,]+, "
    r"|[^,]{0,100}?(?:\bnot|n't) (?!only|just)[^,]{1,100}(?:,? but |, (?=it is|it's))"
)
_LINK = re.compile(
    r"\b[a-z]{3,}ed (?=(?:in|at|on|as|of|by) )|(?:(?<=was )|(?<= a ))[a-z]+ (?=by )"
    r"|(?:(?<= a )(?:type|kind)|(?<=the )(?:city|state)) (?=of )"
)
"""Leads up to an answer, and is no part of it: "located in", "was sung by", "the city of"."""
_START_OF_A_NAME = re.compile(
    r"(?!(?i:north|south|east|west|new|[a-z]+ly)\b)(?:(?:[^\W\da-z][\w'.]* ){1,2}(?:v[ao]n |d[aei] )?|[a-z]+ )"
)
"""Given names, or one word such as an adjective. Some words make the name of another thing."""
_CLAUSE_END = re.compile(r"[,;(]| - |\b(?:because|since|which|who|where|when)\b")
_REMARK = re.compile(
    r"\b(?:because|since|which|who|whose|where|when|that|(?:as|and) (?:it|its|he|she|they))\b"
    r"|, (?:not|with an?) |因为|它"
    r"|(?:[,(]| -) ?(?:an?|the) (?!.*(?:,| and) (?:an?|the) )(?=\w\S* \w\S* \w)"  # a list repeats its article
)
"""Takes the rest of the sentence."""
_CIRCUMSTANCE = re.compile(r"\b(?:in|on|at|by|during|than|from the|according|known as)\b[^,;]*$")
_REASON = re.compile(r"\b(?:because|since)\b|因为")
_ANOTHER_ANSWER = re.compile(
    rf"{hedges.OR.pattern}|还是|\b(?:vs|versus|either|but|maybe|perhaps|(?:could|might|may)(?: also)? be)\b"
    r"|\bit(?: is|'s) \w+\W*$"
)


class Statement:
    """Its `words` begin after its mark, such as "Answer:", or after its introduction. Places count those."""

    def __init__(self, text: str, question: Question) -> None:
        self._written, self._question = text.replace(OPEN, " ").replace(CLOSE, " "), question
        self.text = lowered(self._written)
        mark = re.search(OPEN, text) or MARK.search(self.text)
        opening = mark or _INTRODUCTION.match(self.text)
        self.is_marked = mark is not None
        self.words = [each for each in tokens(self._written) if not opening or each.start >= opening.end()]
        self._remarks = [each.start() for each in _REMARK.finditer(self.text)]
        self._classes = question.classes_in(self.words)
        new = self._places_beyond(question.restated)
        self._is_an_echo = not new  # as "The capital of Monaco is Monaco" is
        self._new = new or self._places_beyond(frozenset())

    @cached_property
    def answer(self) -> range:
        """A class, or an unbroken run of new words. It is found without the reference."""
        start = self._after_the_topic()
        first = next((place for place in self._new if place >= start), len(self.words) - 1)
        if classes := [each for each in self._classes if each.start == first]:
            return max(classes, key=len)
        end = first + 1
        while end in self._new and not self._is_in_a_remark(end, after=end - 1):
            end += 1
        return range(first, end)

    def gives(self, span: range) -> bool:
        """Whether these words end its answer, and it stands by them."""
        if self.answer[-1] not in span or not self._may_begin_at(span.start) or self._is_in_a_longer_name(span):
            return False
        before, after = self.around(span)
        if hedges.is_hedged(before, after) or hedges.is_offered(before, "") or self._is_qualified(0, span.start):
            return False
        after = _REASON.split(after)[0]
        if hedges.OR.search(before) or _ANOTHER_ANSWER.search(after):
            return False
        later = tokens(re.sub(r"\bnot [^,]*", "", after))
        classes = {spelling(later[each.start : each.stop]) for each in self._question.classes_in(later)}
        return classes <= {spelling(self.phrase)} and self._adds_only_remarks(span.stop)

    def around(self, span: range) -> tuple[str, str]:
        """The text on each side, as `hedges` takes it."""
        before, after = self.text[: self.words[span.start].start], self.text[self.words[span[-1]].end :]
        return re.sub(r"(?:\b(?:the|an?) )?\W*$", "", before).strip(), re.sub(r"^ (?=\W)", "", after)

    def agrees(self, other: "Statement") -> bool:
        mine, theirs = spelling(self.phrase), spelling(other.phrase)
        return mine.endswith(theirs) or theirs.endswith(mine)

    def is_worded_like(self, other: "Statement") -> bool:
        mine, theirs = (spelling(each.words[each.answer.stop :]) for each in (self, other))
        return self.lead == other.lead and bool(self.lead or (mine and mine == theirs))

    @property
    def phrase(self) -> list[Token]:
        return self.words[self.answer.start : self.answer.stop]

    @property
    def lead(self) -> list[str]:
        return [each.text for each in self.words[: self.answer.start]]

    @property
    def clause(self) -> list[Token]:
        """The words up to the end of the answer's clause."""
        return self.words[: self._clause_end(self.answer.start)]

    @property
    def is_class(self) -> bool:
        return self.answer in self._classes

    @property
    def is_described(self) -> bool:
        """As in "It is a large city"."""
        return re.search(r"\ban? $", self.text[: self.phrase[0].start]) is not None

    @property
    def is_denial(self) -> bool:
        negations = NEGATIONS - self._question.restated
        return any(each.text in negations for each in self.clause) or hedges.is_denied(*self.around(self.answer))

    @property
    def is_offered(self) -> bool:
        """Beside an earlier answer: "Or Lyon", "It could also be Lyon", "Lyon is right"."""
        spans = self.answer, range(len(self.clause) - 1, len(self.clause))
        return any(hedges.is_offered(*self.around(each)) for each in spans) or bool(hedges.OR.match(self.text))

    @property
    def is_bare(self) -> bool:
        """Whether it names an answer and says nothing of it: "Paris", "It is Paris"."""
        is_alone = self.answer.stop == len(self.words) and FUNCTION_WORDS.issuperset(self.lead)
        return is_alone and not (self.is_denial or (self.lead and self.is_described))

    def _places_beyond(self, restated: frozenset[str]) -> list[int]:
        known, links = restated | FUNCTION_WORDS, {each.start() for each in _LINK.finditer(self._written)}
        in_classes = {place for each in self._classes for place in each}
        return [
            place
            for place, word in enumerate(self.words)
            if place in in_classes or not (word.text in known or (word.start in links and word.text not in QUALIFIERS))
        ]

    def _after_the_topic(self) -> int:
        """Where "The winner was" ends. It is 0 if the subject is itself the answer, as in "Paris is the capital"."""
        ends = [place + 1 for place, each in enumerate(self.words) if each.text in COPULAS or self._is_a_label(each)]
        if not (ends and self._new and self._new[0] < ends[0] <= self._new[-1]):
            return 0
        if self._is_an_echo:
            return ends[-1]
        if ends[0] >= (end := self._clause_end(self._new[0])):
            return 0
        if self._classes:
            return ends[0] if all(each.start >= ends[0] for each in self._classes) else 0
        sides = self.words[: ends[0]], self.words[ends[0] : end]
        subject, predicate = (len(self._question.topic_in(each)) for each in sides)
        is_a_name = self._new[0] == 0 and not self.text[: self.words[0].start].endswith("the ")
        return ends[0] if subject > predicate or not (predicate or is_a_name) else 0

    def _adds_only_remarks(self, start: int) -> bool:
        end = self._clause_end(start - 1)
        if self.is_class and self.is_described:  # "a positive review"
            return not self._is_qualified(start, end)
        if any(start <= each < end for each in self._new) and self.words[start].text in COPULAS:
            # "Paris is the capital and largest city of France" restates the question. "Paris is in Texas" does not.
            asked = [place for place in range(start, end) if self.words[place].text in self._question.topic]
            if len(asked) < (2 if len(self._question.topic) > 1 else 1) or self._is_qualified(start, asked[-1]):
                return False
            if any(each.text in COPULAS for each in self.words[start + 1 : asked[-1]]):
                return False
            start = asked[-1] + 1
        return all(self._is_in_a_remark(each, after=start - 1) for each in self._new if each >= start)

    def _is_in_a_remark(self, place: int, after: int) -> bool:
        last, word = self.words[after], self.words[place]
        if any(last.end <= start <= word.start for start in self._remarks):
            return True
        is_a_ratio = last.text[-1].isdigit() and word.text[-1].isdigit()  # "5 in 10"
        return not is_a_ratio and _CIRCUMSTANCE.search(self.text, last.end, word.end) is not None

    def _may_begin_at(self, place: int) -> bool:
        """Whether the words of the answer before it, if any, are the start of a name and not of a list or a class."""
        if place <= self.answer.start:
            return True
        start = self._written[self.words[self.answer.start].start : self.words[place].start]
        if self._is_an_echo or not self._question.offered.isdisjoint(each.text for each in self.phrase):
            return False
        return _START_OF_A_NAME.fullmatch(start) is not None and self.words[place].text[0].isalpha()

    def _is_in_a_longer_name(self, span: range) -> bool:
        """Capitals show that even a known word belongs to it: "West Virginia", "Charles I"."""
        before, after = self._written[: self.words[span.start].start], self._written[self.words[span[-1]].end :]
        first = span.start <= self.answer.start and re.search(r"\b(?!The |An? )([A-Z]\w*)[ -]$", before)
        last = re.match(r" ([A-Z]\w*)", after)
        return bool((first and first[1].lower() not in FUNCTION_WORDS) or (last and last[1].lower() in FUNCTION_WORDS))

    def _is_a_label(self, word: Token) -> bool:
        return self.text.startswith(":", word.end)

    def _is_qualified(self, start: int, end: int) -> bool:
        return any(each.text in QUALIFIERS - self._question.restated for each in self.words[start:end])

    def _clause_end(self, place: int) -> int:
        end = _CLAUSE_END.search(self.text, self.words[place].end)
        return sum(each.start < end.start() for each in self.words) if end else len(self.words)
