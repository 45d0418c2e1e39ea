"""Which value a reply concludes with, where it marks none as its answer."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ratchet.score.math import hedges
from ratchet.score.math.mentions import Mention, Sentence

_MOST_VALUES = 20

CHECK = re.compile(
    r"\b(?:check(?:ing)?|verify(?:ing)?|verification|confirm(?:ing)?|proof|explanation|note|reason|why|breakdown|confidence)"
    r"(?: (?:this|that|it|again|(?:the|our|my) (?:answer|result|work|solution|math)))?(?: ?[:,]|\W*$| by\b)"
    r"|^\W*(?:(?:we|you) can (?:check|verify|confirm)|(?:plugging|substituting)(?: \w+)? back|(?:this|that|it) checks)"
    r"|^\W*(?:note that|indeed|(?:this|that)(?: is|'s) (?:because|correct)|because [^,]*$)"
)
"""Starts a check, an explanation or a note."""
THEREFORE = re.compile(r"\W*(?:so|therefore|thus|hence|in total|in the end|altogether|finally)\b")
_CONSEQUENCE = re.compile(r"\b(?:so|therefore|thus|hence|which means|meaning)\b|所以|因此")
_REASON = re.compile(r"(?:\b(?:since|because|as(?= (?:s?he|it|they|there|the)\b))\b|因为)[^,;]*$|\([^)]*$")
_CONDITION = re.compile(r"\b(?:after|before|when|if|given|assuming|although)\b(?:(?!\bthen\b)[^,;])*$")
_STATED = re.compile(
    r"(?:\b(?:is|are|was|be|equals?|equal to|gives?|giving|gets?|yields?|leaves?|leaving|makes?|making|left with|meant?"
    r"|total of|comes to|round(?:s|ed)?(?: up| down)? to|results in|resulting in|totall?ing|totals"
    r"|corresponds to|matches|choose|pick|select|go with|(?:i would|i'd) say)|'s|[:=]|是|为|选)"
    r"(?: (?:us|you|her|him|them|now|only|just|about|approximately|exactly|option|choice|therefore|then))*$"
)
CIRCUMSTANCE = re.compile(
    r"\b(?:for|in|on|at|of|to|from|with|by|per|over|among|between|across|into|during|within|each|every|all)$"
)
_KNOWN = re.compile(
    r"\b(?:the|these|those|his|her|their|its|first|last|next|other|original|remaining|day|week|month|year)$"
)
_NUMBERED = re.compile(r"\b(?:method|approach|option|choice|part|equation|figure|table|problem|question)$")

Preference = Callable[[Mention], int]
"""How likely a value is to be the answer, by something outside its sentence. Higher is likelier."""


class Claim(NamedTuple):
    place: int
    """Which sentence."""
    mention: Mention | None
    """None if the reply answers here, but not with one readable value."""
    is_marked: bool = False


def conclusion(reply: Sequence[Sentence], prefer: Preference, first: int = 0) -> Claim | None:
    """The value of the last sentence that has one, passing over a check, a question or a courtesy that follows it."""
    if not (last := _last_statement(reply, prefer, first, len(reply))) or THEREFORE.match(reply[last.place].words):
        return last
    check = next((place for place in range(last.place, first - 1, -1) if CHECK.search(reply[place].words)), None)
    if check is None or not (checked := _last_statement(reply, prefer, first, check)):
        return last
    if not (last.mention and last.mention.is_result and checked.mention):
        return checked
    # A calculation that checks a value uses it. Otherwise the working has gone on, or contradicts itself.
    text = " ".join(each.words for each in reply[check : last.place + 1])
    if not re.search(r"check|verif|confirm|\bback\b", reply[check].words):
        return last
    return checked if occurs_in(text, checked.mention) else Claim(last.place, None)


def occurs_in(text: str, mention: Mention) -> bool:
    value = mention.terms[0].text.rpartition("=")[2].strip().lower()
    return re.search(rf"(?<![\w.]){re.escape(value)}(?!\.?\w)", text) is not None


def is_stated(sentence: Sentence, mention: Mention) -> bool:
    before, after = sentence.around(mention)
    return mention.is_result or bool(_STATED.search(before)) or not re.search(r"\w", before + after)


def is_conclusive(sentence: Sentence, mention: Mention) -> bool:
    """Stated or at the sentence's end, and no reason, condition or circumstance."""
    before, after = sentence.around(mention)
    if hedges.is_denied(before, after) or any(each.search(before) for each in (_REASON, _CONDITION, _KNOWN)):
        return False
    if _NUMBERED.search(before) or re.match(r" (?:decimal|significant)", after):
        return False
    is_last = (
        not mention.terms[0].unit and re.fullmatch(r"(?:です|입니다)?\W*", after) and not CIRCUMSTANCE.search(before)
    )
    return is_stated(sentence, mention) or bool(is_last)


def main_value(sentence: Sentence, prefer: Preference, start: int = 0) -> Mention | None:
    """The value that a sentence is about: 64 in "He pays $64 for the 16 glasses". None if two are equally likely."""
    values = [each for each in sentence.mentions if each.end > start]
    if len(values) < 2 or len(values) > _MOST_VALUES:
        return values[0] if len(values) == 1 else None
    around = {each: sentence.around(each) for each in values}
    consequence = max((each.end() for each in _CONSEQUENCE.finditer(sentence.text.lower())), default=0)
    tests: list[Callable[[Mention], object]] = [
        lambda each: not hedges.is_denied(*around[each]),
        lambda each: prefer(each) > 0,
        lambda each: each.start >= consequence,
        lambda each: not _REASON.search(sentence.text[: each.start + 1][-200:].lower()),
        lambda each: each.is_result or not _CONDITION.search(around[each][0]),
    ]
    for test in tests:
        values = [each for each in values if test(each)] or values
    if len(values) > 2 and not values[-1].is_result and sentence.between(*values[:2]).endswith(": "):
        return values[0]  # "36 cookies: 12 on Monday and 24 on Tuesday"
    if stated := [each for each in values if is_stated(sentence, each)]:
        values = values[values.index(stated[-1]) :]
        if values[0].is_result:
            return values[0]
    tests = [
        lambda each: prefer(each) >= 0,
        lambda each: not _KNOWN.search(around[each][0]),
        lambda each: each in stated or not CIRCUMSTANCE.search(around[each][0]),
    ]
    for test in tests:
        values = [each for each in values if test(each)] or values
    return values[-1] if len({each.key for each in values}) == 1 else None


def _last_statement(reply: Sequence[Sentence], prefer: Preference, first: int, end: int) -> Claim | None:
    for place in range(end - 1, first - 1, -1):
        sentence = reply[place]
        is_aside = place > 0 and (sentence.text.endswith("?") or hedges.COURTESY.search(sentence.words))
        if sentence.mentions and not is_aside:
            return Claim(place, main_value(sentence, prefer))
    return None
