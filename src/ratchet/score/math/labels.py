"""Finds answers that are not mathematics: a choice's letter, yes or no, and a few words."""

import re

from ratchet.score.math import hedges
from ratchet.score.math.mentions import Mention, Term, in_lists, plain
from ratchet.score.math.normalise import CLOSE, OPEN

TRUTHS = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}

_LINKS = "is|and|or|because|since|as|if|but"
# "A lot" and "B cells" choose nothing, and a small letter is a choice only where it can be nothing else.
_CHOICE = re.compile(
    r"\(([A-Ja-j])\)|\[([A-J])\]"
    rf"|(?<![A-Za-z0-9'\\°^-])(?!I w(?:ould|as) (?!be\b))"
    rf"(?:([A-J](?! (?!(?:{_LINKS}|was|would|seems|says|for|in|here|though|with)\b)[a-z]))"
    r"|(?:^|(?<=is )|(?<=: )|(?<=or )|(?<=\x02))([a-j])(?=[).,\x03]|$| or\b))(?![A-Za-z0-9'^]|-\w| ?[=+])\)?"
)
_OPTIONS = re.compile(r"(?:^|(?<=: )(?=\(?A[).]))(?:\(?[A-J][).:] [^\n]*(?:\n+|\Z)){2,}", re.MULTILINE)
_TRUTH = re.compile(
    rf"\b(yes|no|true|false)\b(?= ?(?:[^\w\s-]|- |$)| (?:{_LINKS}|it|yes|no|otherwise)\b)(?!, wait)",
    re.IGNORECASE | re.ASCII,
)
_LEAD = re.compile(r"(?i:answer(?: is:?|:|>)|^#### ) ?")
_COPULA = re.compile(r"(?:\b(?:is|are|was|be|falls on)|'s|:)(?: on)? (?!.*\b(?:is|are|was|be)\b)")
_REMARK = re.compile(r",? (?:because|since)\b|, (?:which|as|not|who)\b| \(")


def find_choices(sentence: str) -> list[Mention]:
    return in_lists(sentence, letters_in(sentence))


def letters_in(sentence: str) -> list[Mention]:
    return [mention(sentence, *each.span(), each[each.lastindex or 0].upper()) for each in _CHOICE.finditer(sentence)]


def without_options(text: str) -> str:
    """A list that goes through the options chooses none."""
    return _OPTIONS.sub(lambda lines: re.sub(r"(?m)^\(?[A-J][).:]", "", lines[0]), text)


def find_truths(sentence: str) -> list[Mention]:
    words = _TRUTH.finditer(sentence)
    return in_lists(sentence, (mention(sentence, *each.span(), TRUTHS[each[0].casefold()]) for each in words))


def find_phrases(sentence: str) -> list[Mention]:
    """What is boxed; else what follows "answer:" or "is"; else all of a short sentence."""
    if boxes := list(re.finditer(f"{OPEN}[^{CLOSE}]*{CLOSE}", sentence)):
        return in_lists(sentence, (mention(sentence, *each.span(), as_phrase(each[0])) for each in boxes))
    if hedges.COURTESY.search(sentence.lower()):
        return []
    remark = _REMARK.search(sentence)
    clause = sentence[: remark.start() if remark else 300]
    lead = _LEAD.search(clause) or _COPULA.search(clause)
    start = lead.end() if lead else 0
    phrase = as_phrase(clause[start:])
    return [mention(sentence, start, len(clause), phrase)] if phrase and (lead or len(phrase.split()) < 7) else []


def as_phrase(text: str) -> str:
    return re.sub(r"^(?:the|an?) ", "", " ".join(re.sub(r"[.,] ", " ", plain(text)).split()).strip(" .!'"))


def mention(sentence: str, start: int, end: int, label: str) -> Mention:
    is_boxed = sentence.rfind(OPEN, 0, end) > sentence.rfind(CLOSE, 0, start)
    return Mention(start, end, (Term(label),), frozenset([label]), is_boxed)
