"""The `match` reward: whether a response's final answer, in words, is the reference."""

import re
from collections.abc import Sequence
from functools import lru_cache

from ratchet.files.structures import alternatives
from ratchet.records import Sample
from ratchet.score.math import labels
from ratchet.score.math.final_answer import final_answer, tail
from ratchet.score.math.normalise import normalise
from ratchet.score.reasoning import without_reasoning
from ratchet.score.reward import Reward, Score
from ratchet.score.words.claim import final_claim
from ratchet.score.words.question import LONGEST_SENTENCE, Question
from ratchet.score.words.tokens import UNSPACED, Token, occurrences, prepared, spelling, tokens

_UNIT = re.compile("[%$€£¥₹°]")
_LONGEST_SHOWN = 100

_question = lru_cache(maxsize=16)(Question.of)


class MatchVerifier(Reward):
    def score_one(self, sample: Sample) -> Score:
        if sample.answer is None:
            return Score(None, "no_reference")
        said = tail(without_reasoning(sample.response, [sample.question])) if sample.finished else ""
        references = _references(sample.answer)
        # A reference such as "To be or not to be" would read as a hedge, and one such as "->" has no words.
        if said.strip() in map(str.strip, alternatives(sample.answer)) or _is_just(said, references):
            return Score(1.0, final_answer=_shown(tokens(prepared(said))) or said.strip())
        if (spellings := {each for each, _ in references}) <= labels.TRUTHS.keys():
            truth = final_answer(normalise(said), labels.find_truths, lambda _: 0, is_label=True)
            given = ",".join(sorted(truth.key)) if truth else ""
            return Score(float(given in map(labels.TRUTHS.get, spellings)), final_answer=given)
        if not (claim := final_claim(said, _question(tail(sample.question)))):
            return Score(0.0, final_answer="")
        for wanted, units in references:
            for first, last in occurrences(wanted, claim.words):
                near = claim.text[max(claim.words[first].start - 2, 0) : claim.words[last].end + 2]
                if _units_agree(units, near) and claim.gives(range(first, last + 1)):
                    return Score(1.0, final_answer=_shown(claim.words[first : last + 1]))
        return Score(0.0, final_answer=_shown(claim.phrase))


@lru_cache(maxsize=1024)
def _references(answer: str) -> list[tuple[str, set[str]]]:
    """The spelling and the units of each right answer."""
    return [(spelling(tokens(each)), set(_UNIT.findall(each))) for each in map(prepared, alternatives(answer))]


def _is_just(said: str, references: list[tuple[str, set[str]]]) -> bool:
    if len(said) > LONGEST_SENTENCE or "?" in (text := prepared(said)) or not (given := spelling(tokens(text))):
        return False
    return any(given == wanted and _units_agree(units, text) for wanted, units in references)


def _units_agree(units: set[str], text: str) -> bool:
    """Either side may omit its unit, but 5% is not $5."""
    return not units or units.issuperset(_UNIT.findall(text))


def _shown(words: Sequence[Token]) -> str:
    return re.sub(f"(?<={UNSPACED.pattern}) ", "", " ".join(each.text for each in words))[:_LONGEST_SHOWN]
