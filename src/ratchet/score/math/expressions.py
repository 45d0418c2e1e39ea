"""Reads the mathematics in a sentence as values: what each calculation comes to, and in which unit."""

import re

from ratchet.score.math.mentions import Mention, Term, in_lists
from ratchet.score.math.normalise import CLOSE, OPEN
from ratchet.score.math.numerals import as_number
from ratchet.score.math.scanner import stretches
from ratchet.score.math.units import amount, counted_thing

_CURRENCY = re.compile(r"[$€£¥₹] ?")
_RELATION = re.compile(r"=|\\(?:approx|equiv)\b")
_RANGE = re.compile(r" (?:to|through|bis|à) |到|至")
_CALCULATION = re.compile(r"[\d)%] ?(?:[-+*]| /) ?[(\d]")
_VARIABLE = re.compile(r"(?<![\\A-Za-z])[A-Za-z]+|\\(?:theta|alpha|beta|lambda)")


def find_expressions(sentence: str) -> list[Mention]:
    found: list[Mention] = []
    for start, end, unit, unit_end in stretches(sentence):
        text = sentence[start:end]
        if found and not found[-1].is_boxed and len(found[-1].terms) == 1:
            # "16 eggs - 3 eggs" is one calculation, and "5 to 7" one range.
            gap = sentence[found[-1].end : start]
            goes_on = re.match(r"[+*/]|- ", text) and re.fullmatch(r"[A-Za-z ]{0,30}", gap)
            if (goes_on or _RANGE.fullmatch(gap)) and len(found[-1].terms[0].text) < 200:
                last = found.pop()
                start, text = last.start, f"{last.terms[0].text}{' ' if goes_on else ' to '}{text}"
        value, is_result = _value(text)
        if not unit and (currency := _CURRENCY.search(value)):
            unit = currency[0].strip()
        elif currency := _CURRENCY.match(value):
            unit = f"{currency[0].strip()} {unit}".replace("$ $", "$")
        terms: tuple[Term, ...] = (Term(_CURRENCY.sub("", value), unit or counted_thing(sentence, end)),)
        key = frozenset([_key(terms[0])])
        is_boxed = sentence.rfind(OPEN, 0, end) > sentence.rfind(CLOSE, 0, start)
        if found and sentence[found[-1].end : start] in (" ", ", ", " and ") and amount(found[-1].terms + terms):
            last = found.pop()
            start, terms, key, is_result = last.start, last.terms + terms, last.key | key, last.is_result
        found.append(Mention(start, unit_end, terms, key, is_boxed, is_result, amount(terms)))
    return in_lists(sentence, found)


def _key(term: Term) -> str:
    """One spelling of a value, without the name that it is assigned to."""
    text = term.text.rpartition("=")[2].strip()
    number = as_number(text)
    return re.sub(r"[\s{}]", "", text) if number is None else str(number)


def has_variables(text: str) -> bool:
    return _VARIABLE.search(text) is not None


def _value(text: str) -> tuple[str, bool]:
    """What a chain of equalities comes to, and whether it was a calculation. An equation stays whole."""
    if (box := text.find(OPEN)) >= 0:
        close = text.find(CLOSE, box) % (len(text) + 1)
        lead = re.split(r"=|\\(?:approx|equiv|le|ge)\b", text[:box])
        tail = re.split(r"=|\\(?:approx|pmod)\b", text[close:])[0]
        name = f"{lead[0]}=" if len(lead) == 2 and re.fullmatch(r"[a-z] ?= ?", text[:box]) else ""
        value, is_result = _value((name + lead[-1] + text[box:close] + tail).replace(OPEN, "").replace(CLOSE, ""))
        return value, is_result or (len(lead) > 1 and not name)
    text = text.replace(CLOSE, "").strip()
    if text.startswith("(") and text.endswith(")") and not re.search(r"[(),]", text[1:-1]):
        text = text[1:-1]
    sides = [side.strip() for side in _RELATION.split(text)]
    if len(sides) == 1 or re.search(r"[,;] ", text.partition("=")[2]) or re.search(r"[<>]|\\[lgn]e\b", text):
        return text, False
    is_rounded = r"\approx" in text.rpartition("=")[2] and "." in sides[-1]
    if is_rounded and sides[-2] and not has_variables(sides[-2]) and not _CALCULATION.search(sides[-2]):
        sides.pop()
    if len(sides) == 2 and re.fullmatch(r"[A-Za-z]", sides[1]) and as_number(sides[0]) is not None:
        sides.reverse()
    first, last = sides[0], sides[-1]
    if len({as_number(each) for each in sides[-2:] if re.fullmatch(r"[\d.]+", each)}) > 1:  # 6 = 7 is two answers
        return text, False
    if len(sides) > 1 and has_variables(first) and (len(sides) == 2 or has_variables(last)):
        return f"{first} = {last}", False
    return last, len(sides) > 1
