"""The `match` reward: whether a response's final answer is the reference, or ends in it."""

import re
from functools import lru_cache
from itertools import takewhile

from ratchet.files.structures import alternatives
from ratchet.records import Sample
from ratchet.score.math import hedges, labels
from ratchet.score.math.final_answer import final_answer, tail
from ratchet.score.math.mentions import plain
from ratchet.score.math.normalise import normalise
from ratchet.score.reasoning import without_reasoning
from ratchet.score.reward import Reward, Score
from ratchet.score.words.claim import COPULAS, FUNCTION_WORDS, Claim, Question, final_claim
from ratchet.score.words.tokens import UNSPACED, occurrences, prepared, spelling, tokens

_MODIFIERS = "north south east west northern southern eastern western central new non anti vice ex half minus post pre"
_MAKE_IT_ANOTHER = frozenset(_MODIFIERS.split())
"""West Virginia is not Virginia."""
_BESIDE_IT = frozenset(["before", "after", "until", "formerly", "less", "hardly", "barely"])
"""Before 1945 is not 1945, unless the question has that word too."""
_NEGATIONS = """
not no never nothing nicht kein keine pas non não niet inte nie не нет bukan tidak không δεν
ليس ليست لا לא नहीं 不 非
"""
_DENIALS = frozenset(_NEGATIONS.split())
_ALTERNATIVE = re.compile(
    rf"{hedges.OR.pattern}|还是|\b(?:vs|versus|either|others|far from|so is|oppure)\b|(?<=\w) o (?=\w)"
)
_AND = r"(?:[,;/|&+(]|\b(?:and|und|et|y|e|и|plus|also|as well as)\b|[和与と])"
_JOINED_TO_ONE_BEFORE = re.compile(rf"{_AND} ?(?:(?:the|an?|in|on|at|by|then) )*\W*$|\w-$")
_JOINED_TO_ONE_AFTER = re.compile(
    rf" ?{_AND}(?<!\() ?(?!(?:not|of|i|an?|the) )\w+(?: \w+)?(?: ?{_AND}|\W*$)"
    r"| ?\([^)]*,[^)]*,|(?:(?:,| -) (?:the )?\w+){2}(?:,| -|\W*$)"
)
_OPENER = re.compile(
    r"(?:\W|\b(?:well|so|therefore|thus|hence|sure|yes|no|ok(?:ay)?|hm+|oh|of course|clearly|actually|rather|easy"
    r"|i think|in short|the|an?)\b)*"
)
_MOST_WORDS_BEFORE = 2
"""Of the answer's own, as in "President Barack Obama". More are a list without commas."""


class MatchVerifier(Reward):
    def score_one(self, sample: Sample) -> Score:
        if sample.answer is None:
            return Score(None, "no_reference")
        said = tail(without_reasoning(sample.response, [sample.question])) if sample.finished else ""
        references = alternatives(sample.answer)
        spellings = _spellings(sample.answer)
        # A reference such as "To be or not to be" would read as a hedge, and one such as "->" has no words.
        if said.strip() in map(str.strip, references) or _is_just(said, spellings):
            return Score(1.0, final_answer=_spelling(said) or said.strip())
        if set(spellings) <= labels.TRUTHS.keys():
            truth = final_answer(normalise(said), labels.find_truths, lambda _: 0, is_label=True)
            given = ",".join(sorted(truth.key)) if truth else ""
            return Score(float(given in map(labels.TRUTHS.get, spellings)), final_answer=given)
        if not (claim := final_claim(said, question := _question(tail(sample.question)))):
            return Score(0.0, final_answer="")
        spans = (span for each in spellings for span in occurrences(each, claim.words))
        is_right = any(first <= claim.last <= last and _stands(claim, first, last, question) for first, last in spans)
        return Score(float(is_right), final_answer=claim.phrase)


_question = lru_cache(maxsize=16)(Question.of)


@lru_cache(maxsize=1024)
def _spellings(reference: str) -> list[str]:
    return list(map(_spelling, alternatives(reference)))


def _spelling(text: str) -> str:
    return spelling(tokens(prepared(text)))


def _is_just(said: str, spellings: list[str]) -> bool:
    return len(said) < 1000 and "?" not in prepared(said) and (_spelling(said) or None) in spellings


def _stands(claim: Claim, first: int, last: int, question: Question) -> bool:
    """Whether these words are the answer on their own: not denied, not one of several, not the end of another name."""
    words = claim.words
    before, after = plain(claim.text[: words[first].start]), plain(claim.text[words[last].end :])
    lead = re.sub(r"(?:\b(?:the|an?) )?\W*$", "", before).strip()
    own = plain(claim.text[words[claim.first].start : words[first].start]) if claim.is_marked else before
    clause = re.split(r"[,;:] |\bbut\b", own)[-1]
    if hedges.is_hedged(lead, after) or _DENIALS.intersection([each.text for each in tokens(clause)][-3:]):
        return False
    if _ALTERNATIVE.search(before + " " + re.split(r"because|since|which|known", after)[0]):
        return False
    if hedges.is_offered(lead, "") or _JOINED_TO_ONE_AFTER.match(after):
        return False
    if _JOINED_TO_ONE_BEFORE.search(own):
        return _OPENER.fullmatch(own) is not None
    if len(claim.lead) > 1 and clause.strip() and own.count(clause.strip()) > 1:  # "It is Lyon, it is Paris"
        return False
    earlier = [each.text for each in tokens(clause)]
    start = max(first - len(earlier), 0)
    if any(start + place < first for place in question.classes_in(words[start : last + 1])):  # "very positive"
        return False
    return _is_whole(earlier, words[first].text, question)


def _is_whole(earlier: list[str], word: str, question: Question) -> bool:
    if not earlier or earlier[-1] in COPULAS:
        return True
    if UNSPACED.match(word) and UNSPACED.match(earlier[-1]):  # nothing shows where a word begins
        return False
    if earlier[-1] in _MAKE_IT_ANOTHER | (_BESIDE_IT - question.everything):
        return False
    if earlier[-1][-1].isdigit() and word[-1].isdigit():
        return False
    own = list(takewhile(lambda each: each not in FUNCTION_WORDS | question.restated, reversed(earlier)))
    is_another_option = own and question.restated.isdisjoint([word]) and {own[0], word} <= question.words
    return not is_another_option and sum(len(each) > 1 for each in own) <= _MOST_WORDS_BEFORE
