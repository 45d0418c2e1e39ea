"""Whether a reply stands by an answer: it does not take it back, and gives no other beside it."""

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile

from ratchet.score.math import hedges
from ratchet.score.math.conclusion import CHECK, THEREFORE, Claim, Preference, conclusion, is_conclusive, occurs_in
from ratchet.score.math.mentions import Mention, Sentence
from ratchet.score.math.numerals import as_number

_SECOND_THOUGHTS = 30
"""How many sentences after a "wait" are read for what it comes to."""

_FINAL = re.compile(r"\b(?:final|correct|real|actual|true)\b")
_NEXT_STEP = re.compile(r"\b(?:then|next|so|therefore|thus|hence|finally|now)\b|=")
_OTHER_CASE = re.compile(r"\b(?:another|other|alternative\w*|otherwise|if|or|either|also|second|maybe|perhaps)\b")
_CONTRAST = re.compile(r"\W*(?:but|however|yet|though|although|then again|on the other hand)\b")


def correction(rest: Sequence[Sentence], answer: Mention, prefer: Preference) -> list[Sentence] | None:
    """What is said after the answer is last taken back, or None if it never is. `rest` is all that follows it."""
    for place in range(len(rest) - 1, -1, -1):
        sentence = rest[place]
        text, cut = sentence.text.lower(), None
        if len(text) < 2:
            continue
        if withdrawal := hedges.CORRECTION.search(text):
            cut = None if text.endswith("if ", 0, withdrawal.start()) else withdrawal.end()
        elif (rejection := hedges.REJECTION.search(text)) and not hedges.COURTESY.search(text):
            named = [each for each in sentence.mentions if each.end <= rejection.start() and not each.is_result]
            # "No, that is wrong" rejects what was asked, and not the "no".
            is_of_another = not named[-1].agrees(answer) if named else answer.key == {"no"}
            cut = None if is_of_another else rejection.end()
        elif (doubt := hedges.DOUBT.search(text)) and _is_abandoned(rest[place:][:_SECOND_THOUGHTS], answer, prefer):
            cut = doubt.end()
        if cut is not None:
            return [Sentence(sentence.text[cut:], sentence.find), *rest[place + 1 :]]
    return None


def _is_abandoned(rest: Sequence[Sentence], answer: Mention, prefer: Preference) -> bool:
    """Whether second thoughts come to another value, or to none. A check that uses the answer may end in any."""
    text = " ".join(each.words for each in rest)
    if not (later := conclusion(rest, prefer)):
        return bool(re.search(r"\b(?:wait|hold on|reconsider)\b", text)) and not hedges.ASSENT.search(text)
    if later.mention and later.mention.agrees(answer):
        return False
    return not (occurs_in(text, answer) and re.search(r"check|verify|confirm", text))


def contradicts_a_mark(reply: Sequence[Sentence], place: int, answer: Mention, earlier: Iterable[Claim]) -> bool:
    """An earlier marked answer must have been taken back, or be a step on the way to this one."""
    for claim in earlier:
        if (other := claim.mention) and claim.is_marked and not other.agrees(answer):
            lead, _ = around = reply[claim.place].around(other)
            parts = [each.text for each in reply[claim.place : place + 1]]
            parts[-1] = parts[-1][: answer.start]
            parts[0] = parts[0][other.end :]
            gap = "\n".join(parts).lower()
            if hedges.is_denied(*around) or hedges.changes_mind(gap):
                return False
            is_step = _FINAL.search(gap) or (_NEXT_STEP.search(gap) and len(gap.split()) > 3)
            return bool(_FINAL.search(lead) or not is_step or (_OTHER_CASE.search(gap) and not _FINAL.search(gap)))
    return False


def follows_a_rival(reply: Sequence[Sentence], claim: Claim, answer: Mention) -> bool:
    """As in "6 apples or 7 apples", "It is 6. Otherwise, it is 7" and a column of numbers."""
    sentence = reply[claim.place]
    before, after = sentence.around(answer)
    earlier = [each for each in sentence.mentions if each.end <= answer.start]
    if earlier and not earlier[-1].agrees(answer):
        gap = sentence.between(earlier[-1], answer)
        # "Or" may also bring in a way to work it out, or be part of what is counted: "rolls with a 5 or an even face".
        is_worked_out = answer.is_result and answer.is_boxed and not (earlier[-1].amount and len(gap) < 8)
        is_in_subject = gap.rstrip().endswith(" is") and not hedges.is_about_the_answer(gap)
        if hedges.changes_mind(gap) or is_worked_out or is_in_subject:
            return False
        lead, words = sentence.around(earlier[-1])[0], gap.strip(" ,;")
        is_repeated = len(words) > 1 and lead == words and not answer.is_result  # "It is 6, it is 7"
        if is_repeated or hedges.OR.search(gap) or (hedges.is_offered(gap, "") and "if" not in gap.split()):
            return True
    if (
        claim.place == 0
        or claim.is_marked
        or answer.is_result
        or len((previous := reply[claim.place - 1]).mentions) != 1
    ):
        return False
    if (other := previous.mentions[0]).agrees(answer):
        return False
    if hedges.is_offered(before, after) and "if" not in f"{before} {after}".split():
        return True
    is_bare = not other.is_result and re.fullmatch(r"(?:\w ?= ?)?-?[\w.]+", other.terms[0].text)
    return bool(is_bare) and previous.around(other) == (before, after)


def precedes_a_rival(reply: Sequence[Sentence], place: int, answer: Mention) -> bool:
    """After the answer, another is offered beside it or concluded, or the answer itself is denied."""
    is_checking, is_next = False, True
    for sentence in reply[place:]:
        is_own = sentence is reply[place]
        is_checking = is_checking or (not is_own and bool(CHECK.search(sentence.words)))
        for other in sentence.mentions:
            if is_own and other.start < answer.end:
                continue
            before, after = sentence.around(other)
            if other.agrees(answer):
                if hedges.is_denied(before, after) and not re.match(r" (?!is |was )\w", after):
                    return True
            elif not hedges.is_denied(before, after):
                gap = sentence.between(answer, other)[-120:] if is_own else before
                if _is_rival(other, gap, after, is_beside=is_own and is_next, is_checking=is_checking):
                    return True
                is_next = False
    if is_checking or place == len(reply) - 1:
        return False
    last = reply[-1]
    if not (THEREFORE.match(last.words) or _CONTRAST.match(last.words)) or hedges.COURTESY.search(last.words):
        return False
    values = [each for each in last.mentions[:20] if not hedges.is_hedged(*last.around(each))]
    return bool(values) and not any(each.agrees(answer) for each in values)


def ends_on_a_rival(rest: Sequence[Sentence], answer: Mention, prefer: Preference) -> bool:
    """The last word goes to another number, which is not given in passing. This needs no knowledge of the wording."""
    told = list(takewhile(lambda each: not CHECK.search(each.words), rest))
    sentence = next((each for each in reversed(told) if each.mentions), None)
    if sentence is None or hedges.COURTESY.search(sentence.words) or len(sentence.mentions) > 1:
        return False
    [other] = sentence.mentions
    if sentence is rest[0] and not re.search("[,;] (?!and )", sentence.text[: other.start]):
        return False
    are_numbers = all(as_number(term.text) is not None for term in (*other.terms, *answer.terms))
    is_number = are_numbers and len(other.terms) == 1 and not other.is_result
    is_recalled = any(each.agrees(answer) for part in rest for each in part.mentions)
    return is_number and not is_recalled and prefer(other) >= 0 and is_conclusive(sentence, other)


def _is_rival(other: Mention, gap: str, after: str, is_beside: bool, is_checking: bool) -> bool:
    if is_beside and (hedges.OR.search(gap[-40:]) or re.search(r"\b(?:if|but|though)\b.*(?:and|,) $", gap)):
        return True
    if is_beside and not other.terms[0].unit and re.search(r"\b(?:but|although|though) (?:i|it|some)\b", gap):
        return True
    if other.is_result or not re.fullmatch(r"-?[\w./: ]+|\\\w+\{.*\}", other.terms[0].text):
        return False
    clause = re.split(r"[;,] (?=\w+ )", gap)[-1]
    is_loose = hedges.is_about_the_answer(f"{clause} {re.split('[,;:] ', after)[0]}") and (is_beside or not is_checking)
    return is_loose or hedges.is_offered(gap, after)
