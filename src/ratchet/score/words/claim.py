"""Finds the one answer in words that a reply gives and stands by. It never sees the reference."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ratchet.score.math import hedges
from ratchet.score.math.conclusion import THEREFORE
from ratchet.score.math.labels import find_phrases
from ratchet.score.math.marks import MARK
from ratchet.score.math.mentions import plain, sentences
from ratchet.score.math.normalise import CLOSE, OPEN
from ratchet.score.words.tokens import UNSPACED, Token, occurrences, prepared, spelling, tokens

_COPULAS = """
is are was were be been s ist sind war lautet est sont était es son fue era é são foi è sono zijn är er jest to это
является adalah هي هو 是 为 為 在 叫 于 は 은 는
"""
COPULAS = frozenset(_COPULAS.split())
_OTHERS = """
it its this that they he she there i we you my of in on at by to for from with as has have had do does did would will
called named known answer correct right final here think believe say too also so
है हैं था थी थे で す だ あ る し た 입 니 다 이 에 요 예 了 的 ค รั บ ค่ ะ
"""
FUNCTION_WORDS = COPULAS | frozenset(_OTHERS.split())

_LONGEST_SENTENCE, _MOST_SENTENCES = 1000, 200
_REMARK = re.compile(
    r",? (?:because|since|as it)\b| ?\(| - |, ?(?:which|who|whose|where|when|as|not|an?|the|also|known|located|situated"
    r"|often|commonly|according|with|on|in|but(?= (?:i|it|some)\b)|though|although|of course"
    r"|i (?:think|believe)|因为|它)(?![a-z])"
)
_ELABORATES = re.compile(r"(?:it|its|he|his|she|her|they|their|this|these|that)\b|它|他|她")
_IS_ONLY_TALK = re.compile(
    r"(?:sure|certainly|of course|ok(?:ay)?|well|hm+|alright|hello|hi|easy|\w+ question"
    r"|let(?: me|'s) .*|explanation.*)\W*$"
)
_QUESTION = re.compile(r"[^.?!\n]*\?|^(?:who|what|when|where|which|how|name)\b.*", re.IGNORECASE | re.MULTILINE)
_ALTERNATIVES = re.compile(rf"(?:[\w-]+, )*(?:[\w-]+,? ?){{1,2}}{hedges.OR.pattern}.*|[^,]*还是.*")
_CLASSES = re.compile(r"\bone of(?: the following| these)?(?: \w+)?: ?(.{1,2000})", re.IGNORECASE)
_CONCESSION = re.compile(r"(?:although|though|while|whereas) [^,]*, (?=the |it)")
_SECOND_THOUGHT = re.compile(r"(?<=[.!?,] )(?:wait|hold on|on reflection|actually(?=,? (?:it's|it is|the answer)))\b")
_COMPARISON = re.compile(r" (?:is|are|was|were) (?:\w+ ){1,2}than ")


@dataclass(frozen=True)
class Question:
    words: frozenset[str]
    """Of the sentences that ask, or of all if none does."""
    restated: frozenset[str]
    """Those that a reply may repeat after its answer, as in "Paris is the capital of France"."""
    everything: frozenset[str]
    classes: frozenset[str]
    """The spellings of those that it lists, as in "Answer with one of: negative, positive"."""

    @classmethod
    def of(cls, text: str) -> "Question":
        lines = [part.text[-_LONGEST_SENTENCE:] for part in sentences(prepared(text), find_phrases)]
        asking = [each[0].lower() for line in lines if (each := _QUESTION.match(line) or _QUESTION.search(line[-300:]))]
        offered = [each[0] for line in asking if (each := _ALTERNATIVES.search(line[-300:]))]
        listed = [prepared(each) for last in _CLASSES.findall(text)[-1:] for each in re.split(", | or ", last)]
        words, everything = _words(" ".join(asking)), _words(" ".join(lines))
        classes = frozenset(spelling(tokens(each)) for each in listed) - {""}
        return cls(
            (words or everything) - FUNCTION_WORDS, words - _words(" ".join(offered + listed)), everything, classes
        )

    def classes_in(self, words: Sequence[Token]) -> list[int]:
        """The first word of each."""
        return [first for each in self.classes for first, _ in occurrences(each, words)]


@dataclass(frozen=True)
class Claim:
    """A sentence, in which the answer ends at one word. Where it begins only a reference can tell."""

    text: str
    words: list[Token]
    first: int
    """The word that follows its mark, or opens its box."""
    last: int
    is_marked: bool

    @property
    def lead(self) -> list[str]:
        """The words up to the last "is", or the like."""
        verbs = [place for place in range(self.first, self.last) if self.words[place].text in COPULAS]
        return [each.text for each in self.words[: verbs[-1] + 1 if verbs else self.first]]

    @property
    def phrase(self) -> str:
        return spelling(self.words[len(self.lead) : self.last + 1])

    @property
    def is_bare(self) -> bool:
        """Whether it names an answer and says nothing of it: "Paris", "It is Paris"."""
        own = [each.text for each in self.words[len(self.lead) : self.last + 1]]
        is_short = sum(0.3 if UNSPACED.match(each) else 1 for each in own) <= 3 and own[0] not in FUNCTION_WORDS | {
            "not"
        }
        is_described = self.lead and re.search(r"\ban? $", self.text[: self.words[len(self.lead)].start])
        is_in_subject = not hedges.is_about_the_answer(" ".join(self.lead))
        return is_short and not (is_described or is_in_subject) and self.last == len(self.words) - 1

    def agrees(self, other: "Claim") -> bool:
        return self.phrase.endswith(other.phrase) or other.phrase.endswith(self.phrase)


def final_claim(said: str, question: Question) -> Claim | None:
    """The last marked answer, else a conclusion, else one that stands alone, else the sentence on the question."""
    bold = [spelling(tokens(prepared(each))) for each in re.findall(r"\*\*([^*\n]{1,100})(?<!:)\*\*(?!:)", said)[-20:]]
    text = re.sub(r"(?<=:)\s*\n\s*", " ", _after_corrections(prepared(said)))
    # Each marked answer gets a sentence of its own.
    text = re.sub(rf"(?<={CLOSE})(?=[^{OPEN}\n]{{0,20}}{OPEN})|[,;](?= (?:the )?answer(?: is|:))", "\n", text)
    reply = [each.text for each in sentences(text, find_phrases)][-_MOST_SENTENCES:]
    for place in range(len(reply) - 1):
        if re.fullmatch(r"\W*(?:final )?answer", reply[place].lower()):  # a heading
            reply[place : place + 2] = "", f"Answer: {reply[place + 1]}"
    claims = {place: claim for place, each in enumerate(reply) if (claim := _claim(each, question, bold))}
    if not claims:
        return None
    place = _chosen(claims, question)
    rest = "\n".join([claims[place].text[claims[place].words[claims[place].last].end :], *reply[place + 1 :]]).lower()
    others = (_is_rival(other, claims[place], at > place, question) for at, other in claims.items() if at != place)
    return None if any(others) or hedges.admits_ignorance(rest) else claims[place]


def _after_corrections(text: str) -> str:
    """What is said after the reply last takes something back."""
    lower = "".join(each if len(low := each.lower()) > 1 else low for each in text)
    signs = [*hedges.CORRECTION.finditer(lower), *hedges.REJECTION.finditer(lower)]
    signs += re.finditer(_SECOND_THOUGHT, lower)
    ends = [
        each.end()
        for each in signs
        if not lower.endswith(("if ", "if i'm ", "if i am "), 0, each.start())
        and not re.fullmatch(r"\W*(?:yes|\w+ is (?:correct|right))\b.*", lower[each.end() :], re.DOTALL)
    ]
    return text[max(ends) :].lstrip(" ,.:;!-") if ends else text


def _claim(text: str, question: Question, bold: Sequence[str]) -> Claim | None:
    text = text[-_LONGEST_SENTENCE:]
    lower = text.lower() if len(text.lower()) == len(text) else text
    marks, boxes = list(MARK.finditer(lower)), list(re.finditer(f"{OPEN}[^{CLOSE}]*{CLOSE}", text))
    if not (marks or boxes) and (hedges.COURTESY.search(lower) or _IS_ONLY_TALK.match(lower)):
        return None
    conceded = _CONCESSION.match(lower)
    start = boxes[-1].start() if boxes else marks[-1].end() if marks else conceded.end() if conceded else 0
    words = tokens(text)
    own = [place for place, each in enumerate(words) if each.start >= start]
    if not own:
        return None
    said = (words[place].end for place in own if words[place].text not in FUNCTION_WORDS | question.restated)
    cuts = [
        pattern.search(lower, next(said, start) if pattern is _REMARK else start) for pattern in (_REMARK, _COMPARISON)
    ]
    end = boxes[-1].end() if boxes else min((each.start() for each in cuts if each), default=len(text))
    own = [place for place in own if words[place].end <= end] or own[:1]
    news = [place for place in own if words[place].text not in FUNCTION_WORDS | question.restated]
    stressed = [
        place
        for place in ([] if boxes else news)
        if any(spelling(words[first : place + 1]) in bold for first in range(max(place - 8, 0), place + 1))
    ]
    last = stressed[0] if len(stressed) == 1 else (news or own)[-1]
    if len(stressed) != 1 and (name := _name_as_subject(text, [words[place] for place in own], question)):
        last = own[name - 1]
    return Claim(text, words, own[0], own[-1] if boxes else last, bool(marks or boxes))


def _name_as_subject(text: str, words: Sequence[Token], question: Question) -> int:
    """How many words name the answer in "Mark Twain is the author of Tom Sawyer", which ends on the question's.

    A place may follow those: "Jupiter is the largest planet in our solar system".
    """
    known, asked = FUNCTION_WORDS | question.restated, question.restated - FUNCTION_WORDS
    size = next((place for place, each in enumerate(words) if each.text in known), 0)
    rest = [each.text for each in words[size:]]
    has_place = "in" in rest[-4:] and rest[0] in COPULAS and "where" not in question.words
    if not 0 < size <= 4 or not (rest[-1] in asked or (has_place and rest[rest.index("in") - 1] in asked)):
        return 0
    names = [place for place, each in enumerate(words) if text[each.start].isupper() and each.text not in known]
    has_verb = words[size].text in COPULAS | asked
    return size * (names[-1:] == [size - 1] and has_verb and not re.search(r"\b(?:not|no|never)\b|n't", text))


def _chosen(claims: dict[int, Claim], question: Question) -> int:
    opening = min(claims)

    def rank(place: int) -> tuple[object, ...]:
        claim, lower = claims[place], plain(claims[place].text)
        if claim.is_marked:
            return 2, place
        if lower.endswith("?"):
            return -1, place
        if THEREFORE.match(lower) and place == max(claims):
            return 1, place
        on_topic = len(question.words & {each.text for each in claim.words})
        elaborates = place != opening and _ELABORATES.match(lower) and not claim.is_bare
        stands_alone = claim.is_bare and (place == opening or not claim.lead)
        return 0, claim.phrase.endswith(tuple(question.classes)), stands_alone, not elaborates, on_topic, place

    return max(claims, key=rank)


def _is_rival(other: Claim, claim: Claim, is_later: bool, question: Question) -> bool:
    before, after = plain(other.text[: other.words[other.last].start]), plain(other.text[other.words[other.last].end :])
    if other.agrees(claim):
        lead = before[: other.words[len(other.lead)].start].strip()
        return is_later and hedges.is_denied(lead, after)
    if hedges.is_denied(before.strip(), after) or other.text.endswith(":"):
        return False
    if other.is_marked or (other.lead and other.lead == claim.lead):
        return True
    if is_later and (hedges.is_offered(before.strip(), after) or re.match(rf"\W*{hedges.OR.pattern}", before)):
        return True
    if question.classes_in(claim.words) and not question.classes_in(other.words):  # "Positive. They loved it."
        return False
    return other.is_bare and (not other.lead if is_later else claim.is_bare and not claim.is_marked)


def _words(text: str) -> frozenset[str]:
    return frozenset(each.text for each in tokens(text))
