"""Finds the one answer that a reply gives and stands by. It never sees the reference, so a reply cannot give two."""

import re

from ratchet.score.math import hedges, marks, rivals
from ratchet.score.math.conclusion import Preference, conclusion, is_stated
from ratchet.score.math.mentions import Finder, Mention, Sentence, sentences

# How much of a text's end is read, so that a degenerate one costs little more than a sane one.
TAIL = 20_000
_MOST_CORRECTIONS = 3


def tail(text: str) -> str:
    """From a sentence's start, so that no value is cut in two."""
    return text if len(text) <= TAIL else "".join(re.split(r"\n|\. ", text[-TAIL:], maxsplit=1)[1:])


def final_answer(text: str, find: Finder, prefer: Preference, is_label: bool = False) -> Mention | None:
    """The last marked answer in a normalised reply, else the one that it opens with, else its conclusion."""
    reply = sentences(text, find)
    earlier = marks.marked(reply, prefer)
    claim = next(earlier, None) or marks.opening(reply, is_label) or conclusion(reply, prefer)
    for _ in range(_MOST_CORRECTIONS):
        if not claim or not (answer := claim.mention):
            return None
        sentence = reply[claim.place]
        if is_label and not claim.is_marked and not marks.is_chosen(sentence, answer):
            return None
        rest = [Sentence(sentence.text[answer.end :], find), *reply[claim.place + 1 :]]
        if (corrected := rivals.correction(rest, answer, prefer)) is None:
            is_unsettled = (
                hedges.is_hedged(*sentence.around(answer), is_set_apart=answer.is_boxed and sentence.opens_box(answer))
                or hedges.admits_ignorance("\n".join(each.words for each in rest))
                or rivals.follows_a_rival(reply, claim, answer)
                or rivals.precedes_a_rival(reply, claim.place, answer)
                or rivals.ends_on_a_rival(rest, answer, prefer)
                or rivals.contradicts_a_mark(reply, claim.place, answer, earlier)
            )
            return None if is_unsettled else answer
        reply, earlier, claim = corrected, iter(()), conclusion(corrected, prefer)
        if claim and claim.mention and not is_stated(reply[claim.place], claim.mention):
            return None
    return None
