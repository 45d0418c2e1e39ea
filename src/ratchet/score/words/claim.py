"""Finds the sentence in which a reply gives its one answer. It never sees the reference, so a reply cannot give two."""

import re

from ratchet.score.math import hedges
from ratchet.score.math.conclusion import THEREFORE
from ratchet.score.math.labels import find_phrases
from ratchet.score.math.mentions import sentences
from ratchet.score.words.question import LONGEST_SENTENCE, Question
from ratchet.score.words.statement import Statement
from ratchet.score.words.tokens import lowered, prepared

_MOST_SENTENCES = 200
_ELABORATES = re.compile(r"(?:it|its|he|his|she|her|they|their|this|these|that)\b|它|他|她")
_IS_ONLY_TALK = re.compile(
    r"(?:sure|certainly|of course|ok(?:ay)?|well|hm+|alright|hello|hi|easy|\w+ question"
    r"|let(?: me|'s) .*|explanation.*|(?:confidence|reason|reasoning|source):.*)\W*$"
)
_SECOND_THOUGHT = re.compile(r"(?<=[.!?,] )(?:wait|hold on|on reflection|actually(?=,? (?:it's|it is|the answer)))\b")


def final_claim(said: str, question: Question) -> Statement | None:
    """The last marked answer, else a conclusion, else one that stands alone, else the sentence on the question."""
    reply = [Statement(each, question) for each in _sentences(said)]
    claims = [each for each in reply if each.words and (each.is_marked or not _is_only_talk(each.text))]
    if not claims:
        return None
    place = max(range(len(claims)), key=lambda place: _rank(claims, place, question))
    claim = claims[place]
    rest = [claim.around(claim.answer)[1], *(each.text for each in reply[reply.index(claim) + 1 :])]
    rivals = (_is_rival(other, claim, at > place, question) for at, other in enumerate(claims) if at != place)
    return None if any(rivals) or hedges.admits_ignorance("\n".join(rest)) else claim


def _sentences(said: str) -> list[str]:
    """A heading, or a line that ends in a colon, is joined to the next."""
    text = re.sub(r"(?im)^\W{0,9}(?:final )?answer$", "Answer:", _after_corrections(prepared(said)))
    text = re.sub(r"(?<=:)\s*\n\s*", " ", text)
    return [each.text[-LONGEST_SENTENCE:] for each in sentences(text, find_phrases)[-_MOST_SENTENCES:]]


def _after_corrections(text: str) -> str:
    """What is said after the reply last takes something back."""
    lower = lowered(text)
    signs = [each for sign in (hedges.CORRECTION, hedges.REJECTION, _SECOND_THOUGHT) for each in sign.finditer(lower)]
    ends = [
        each.end()
        for each in signs
        if not lower.endswith(("if ", "if i'm ", "if i am "), 0, each.start())
        and not re.fullmatch(r"\W*(?:yes|\w+ is (?:correct|right))\b.*", lower[each.end() :], re.DOTALL)
    ]
    return text[max(ends) :].lstrip(" ,.:;!-") if ends else text


def _is_only_talk(sentence: str) -> bool:
    return bool(hedges.COURTESY.search(sentence) or _IS_ONLY_TALK.match(sentence))


def _rank(claims: list[Statement], place: int, question: Question) -> tuple[int, ...]:
    claim = claims[place]
    if claim.is_marked:
        return 2, place
    if claim.text.endswith("?"):
        return -1, place
    if THEREFORE.match(claim.text) and place == len(claims) - 1:
        return 1, place
    stands_alone = claim.is_bare and not (place and claim.lead)
    elaborates = place and _ELABORATES.match(claim.text) and not claim.is_bare
    return 0, claim.is_class, stands_alone, not elaborates, len(question.topic_in(claim.clause)), place


def _is_rival(other: Statement, claim: Statement, is_later: bool, question: Question) -> bool:
    """Whether another sentence denies the answer, or gives a second one."""
    if other.agrees(claim):
        return is_later and other.is_denial
    if other.is_denial or other.text.endswith(":"):
        return False
    if other.is_marked or other.is_worded_like(claim) or (is_later and other.is_offered):
        return True
    if claim.is_class:  # "Positive. They loved it."
        return other.is_class and (is_later or not claim.is_marked)
    topic = question.topic_in(claim.clause)
    if len(topic) > 1 and topic <= question.topic_in(other.clause) and not (other.is_described or "?" in other.text):
        return True
    return other.is_bare and (not other.lead if is_later else claim.is_bare and not claim.is_marked)
