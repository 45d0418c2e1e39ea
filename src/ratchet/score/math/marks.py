"""Finds the values that a reply marks as its answer: in a box, after "Answer:", or by opening with one."""

import re
from collections.abc import Iterator, Sequence

from ratchet.score.math import hedges
from ratchet.score.math.conclusion import CIRCUMSTANCE, THEREFORE, Claim, Preference, conclusion, is_stated, main_value
from ratchet.score.math.mentions import Mention, Sentence, plain
from ratchet.score.math.normalise import CLOSE, OPEN

_MOST_MARKS = 20

_HINTS = ("ans", "####", "a:", "option", "choice", "result", "antwort", "resp")
MARK = re.compile(
    r"(?P<heading>(?<!#)####(?!#)|^a:)|<answer>"
    r"|\b(?P<final>final )?ans(?:wer)?(?: to (?:the|this|your) \w+| #?\d(?=:))?"
    r"(?:,? (?:is|would be|should be|will be|must be)\b:?| ?(?::|(?==))"
    r"|(?<=^answer)$|(?<=final answer)$|(?<=# answer)$)"  # as a heading
    r"|\b(?:correct|right|best|real|actual|true|final) (?:option|choice|result)(?: is\b:?|:)"
    r"|(?:答案|答え|정답|ответ|\bantwort|\bréponse|\brespuesta|\bresposta)(?: (?:ist|est|es|é)\b|[是为は은])? ?:?"
)
_FILLER = re.compile(
    r"(?:\W|\b(?:about|approximately|roughly|around|exactly|simply|just|therefore|thus|then|indeed|clearly|definitely"
    r"|actually|still|probably|equal to|option|choice|letter)\b)*"
)
_CONFIRMS = re.compile(
    r" ?(?:\w+ly |indeed |also )?(?:correct|right|reasonable|consistent|valid|verified|confirmed|the same|as above)\b"
)
_RELATIVE = re.compile(r" (?:(?:more|less|fewer|greater|smaller) than|times|plus|minus|divided|multiplied)\b")
_CHOSEN = re.compile(r" is (?:the )?(?:correct|right|answer|best)")
_APART = re.compile(r"\W*$| ?[,:;!(-]|\. | (?:because|since|it)\b")


def marked(reply: Sequence[Sentence], prefer: Preference) -> Iterator[Claim]:
    """From the last to the first."""
    tried = 0
    for place in range(len(reply) - 1, -1, -1):
        sentence, lower = reply[place], reply[place].text.lower()
        may_mark = not lower.isascii() or any(map(lower.__contains__, _HINTS))
        marks = list(MARK.finditer(lower)) if may_mark else []
        boxes = list(re.finditer(f"{OPEN}[^{CLOSE}]*{CLOSE}?", lower)) if OPEN in lower else []
        for mark in sorted([*marks, *boxes], key=re.Match.start, reverse=True):
            if (tried := tried + 1) > _MOST_MARKS:
                return
            if mark.re is not MARK:
                inside = [each for each in sentence.mentions if each.end > mark.start() and each.start < mark.end()]
                yield Claim(place, inside[0] if len({each.key for each in inside}) == 1 else None, True)
            elif claim := _after_mark(reply, place, mark, prefer):
                yield claim


def opening(reply: Sequence[Sentence], is_label: bool) -> Claim | None:
    """As in "Yes, it converges" and "B) 42". Any other value must stand alone, and no working may follow it."""
    if not reply or not (is_label or len(reply[0].text) < 30) or not reply[0].mentions:
        return None
    before, after = reply[0].around(first := reply[0].mentions[0])
    if not _FILLER.fullmatch(before):
        return None
    if is_label:
        stands_apart = bool(_APART.match(after) or _CHOSEN.match(after)) or reply[0].text[first.end - 1] == ")"
        return Claim(0, first, True) if stands_apart else None
    is_alone = after in ("", ".") and not first.is_result and re.fullmatch(r"-?[\d./]+", first.terms[0].text)
    goes_on = any("=" in each.text or THEREFORE.match(each.words) for each in reply)
    return Claim(0, first, True) if is_alone and not goes_on else None


def is_chosen(sentence: Sentence, label: Mention) -> bool:
    """A letter in passing, as in "vitamin C", is no choice."""
    before, after = sentence.around(label)
    if after.startswith(" is "):
        return _CHOSEN.match(after) is not None
    return is_stated(sentence, label) or THEREFORE.fullmatch(before.strip(",").rpartition(",")[2]) is not None


def _after_mark(reply: Sequence[Sentence], place: int, mark: re.Match[str], prefer: Preference) -> Claim | None:
    """None if the mark only heads some working, or speaks of an answer that was given before."""
    start = mark.end()
    if _CONFIRMS.match(reply[place].text, start):
        return None
    if not reply[place].text[start:].strip(" :"):
        if place + 1 == len(reply):
            return None if mark["heading"] else Claim(place, None)
        place, start = place + 1, 0
    sentence = reply[place]
    values = [each for each in sentence.mentions if each.end > start]
    if values and _FILLER.fullmatch(plain(sentence.text[start : values[0].start])[:100]):
        # In "16 eggs - 3 eggs = 13 eggs" the calculation goes on.
        while len(values) > 1 and re.match(r"[a-z ]{0,20}=", sentence.text[values[0].end : values[1].start + 1]):
            values.pop(0)
        return Claim(place, None if _RELATIVE.match(sentence.around(values[0])[1]) else values[0], True)
    if mark["heading"] or hedges.COURTESY.search(sentence.words):
        return None
    says_what = "is" in mark[0].split()
    if not values:
        is_last_word = not any(each.mentions for each in reply[place + 1 :])
        return Claim(place, None) if is_last_word and not any(OPEN in each.text for each in reply) else None
    if not says_what and not mark["final"]:
        return conclusion(reply, prefer, place)
    value = main_value(sentence, prefer, start)
    # "The answer is a factor of 24" only describes it.
    if value and says_what and not is_stated(sentence, value) and CIRCUMSTANCE.search(sentence.around(value)[0]):
        return Claim(place, None)
    return Claim(place, value)
