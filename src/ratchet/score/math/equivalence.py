"""Whether two values are the same. Numbers, times, units and lists are compared here, and algebra by math-verify."""

import re
from collections.abc import Sequence

from ratchet.score.math.algebra import same_by_algebra
from ratchet.score.math.expressions import has_variables
from ratchet.score.math.mentions import Term
from ratchet.score.math.numerals import as_number
from ratchet.score.math.units import amount, same_unit

_LONGEST_LIST = 30

_CLOCK = re.compile(r"(\d\d?)(?::([0-5]\d)(?::([0-5]\d))?)?")
_BASE = re.compile(r"(\d[\dA-F.]*)_\{?(\w+)\}?")
_NAME = re.compile(r"\\?[A-Za-z]+(?:_\{?\w+\}?)?(?:\([^()]*\))?|\([a-z](?:, ?[a-z])+\)")
# A sum that is restated and not worked out. Paying for it would teach a model to copy the question.
_UNFINISHED = re.compile(r"(?=.*[\d)}%] ?(?:[-+*]| /) ?[-(\d\\])(?:[-+*/(){}\d.% ]|\\frac)+")
_DATE_OR_SCORE = re.compile(r"\d+(?:-\d+)+|\d+/\d+/\d+")
_REPEATING = re.compile(r"(-?)(\d{0,30})\.(\d{0,30})\\(?:overline|bar|dot)\{?(\d{1,30})\}?")


def equivalent(reference: Sequence[Term], given: Sequence[Term]) -> bool:
    """A list matches in any order. Against one value, every entry of it must be that value."""
    if len(reference) == len(given) == 1:
        (number, unit), (text, given_unit) = reference[0], given[0]
        if number.isdigit() and text.isdigit() and not unit and given_unit != "%":  # by far the commonest case
            return number.lstrip("0") == text.lstrip("0")
        if "." in number and re.fullmatch(r"-?\d+,\d\d?", text):  # a decimal comma
            given = [Term(text.replace(",", "."), given_unit)]
    if all(term.unit for term in (*reference, *given)) and (size := amount(reference)) and (other := amount(given)):
        return size == other
    expected, found = _entries(reference), _entries(given)
    if len(found) > max(_LONGEST_LIST, len(expected)):
        return False
    if len(expected) == 1 and len(found) > 1 and (inside := _in_brackets(expected[0].text, "()")):
        return _same_in_order([Term(each) for each in inside], found)
    if len(found) == 1 and len(expected) > 1 and (inside := _in_brackets(found[0].text, "()")):
        return _same_in_order(expected, [Term(each) for each in inside])
    if len(expected) == 1:
        return _same(expected[0], found[0]) and all(_same(found[0], each) for each in found[1:])
    if len({_sides(each.text)[0] for each in expected} - {""}) > 1 and not any("=" in each.text for each in found):
        return _same_in_order(expected, found)
    if len(expected) != len(found):
        return False
    for term in expected:
        if (match := next((each for each in found if _same(term, each)), None)) is None:
            return False
        found.remove(match)
    return True


def _entries(terms: Sequence[Term]) -> list[Term]:
    """Lists and sets taken apart, and each ± written out."""
    entries = []
    for term in terms:
        for text in _split(term.text[2:-2] if re.fullmatch(r"\\\{[^|:]+\\\}", term.text) else term.text):
            signs = "+-" if text.count(r"\pm") == 1 else "+"
            entries += [Term(re.sub(r"\\pm ?", sign, text) if len(signs) > 1 else text, term.unit) for sign in signs]
    return entries


def _split(text: str) -> list[str]:
    """At the commas outside all brackets. Not at all if a bracket closes that was never opened."""
    parts, depth, start = [], 0, 0
    for mark in re.finditer(r"[(\[{]|[)\]}]|,", text):
        depth += (mark[0] in "([{") - (mark[0] in ")]}")
        if depth < 0:
            return [text]
        if mark[0] == "," and not depth:
            parts.append(text[start : mark.start()].strip())
            start = mark.end()
    return [*parts, text[start:].strip()]


def _in_brackets(text: str, brackets: str) -> list[str]:
    parts = _split(text[1:-1]) if text[:1] + text[-1:] == brackets else []
    return parts if len(parts) > 1 else []


def _same_in_order(expected: Sequence[Term], found: Sequence[Term]) -> bool:
    return len(expected) == len(found) and all(map(_same, expected, found))


def _sides(text: str) -> tuple[str, str]:
    """The name and the value of an assignment such as `x = 5` or `x \\in (1, 2)`. Anything else has no name."""
    name, *value = re.split(r"=|\\in\b", text, maxsplit=1)
    return (name.replace(" ", ""), value[0].strip()) if value and _NAME.fullmatch(name.strip()) else ("", text)


def _same(reference: Term, given: Term) -> bool:
    if _spelling("".join(reference)) == _spelling("".join(given)):
        return True
    (name, expected), (given_name, found) = _sides(reference.text), _sides(given.text)
    if (name and "=" in found) or (given_name and "=" in expected) or (name and given_name and name != given_name):
        return has_variables(expected + found) and same_by_algebra(reference.text, given.text)
    if "=" in found and "=" not in expected:  # "a + b = 17" names what was asked for; "2x = 5" is left to solve
        asked, _, found = (part.strip() for part in found.partition("="))
        if (
            "=" in found
            or found == "0"
            or not has_variables(asked)
            or re.search(r"\d", re.sub(r"\(-?\d+\)", "", asked))
        ):
            return False
    reference, given = Term(expected, reference.unit), Term(found, given.unit)
    if _is_time(reference) or _is_time(given):
        return _same_time(reference, given)
    if given.unit.isalpha() and not reference.unit and has_variables(expected):  # `2 mg` may be a product
        return _same_value(expected, found) or _same_value(expected, f"{found} {given.unit}")
    if not same_unit(reference.unit, given.unit):
        return False
    if _same_value(expected, found):
        return True
    percent, other = (reference, given) if reference.unit == "%" else (given, reference)
    if percent.unit != "%" or other.unit:
        return False
    share, number = as_number(percent.text), as_number(other.text)
    return share is not None and share / 100 == number


def _spelling(text: str) -> str:
    return re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"(?<=[_^])\{(\w)\}", r"\1", text))


def _is_time(term: Term) -> bool:
    """10:20 may also be a ratio, but cannot be told from a time."""
    return term.unit in ("am", "pm") or (":" in term.text and _CLOCK.fullmatch(term.text) is not None)


def _same_time(reference: Term, given: Term) -> bool:
    """If the reference says am or pm, the reply must too, or use the 24-hour clock."""
    readings = []
    for term in (reference, given):
        if not (clock := _CLOCK.fullmatch(term.text)):
            return False
        hour, half = int(clock[1]), term.unit if term.unit in ("am", "pm") else ""
        if not half and clock[2] and (hour > 12 or term.text.startswith("0")):
            half = "pm" if hour > 12 else "am"
        readings.append(((hour % 12 if hour < 24 else hour, clock[2] or "00", clock[3] or "00"), half))
    (time, half), (given_time, given_half) = readings
    if reference.unit not in ("am", "pm") and given.unit not in ("am", "pm"):
        return ":" in given.text and given.text.lstrip("0") in (spelt := reference.text.lstrip("0"), f"{spelt}:00")
    return time == given_time and half in ("", given_half)


def _same_value(expected: str, found: str) -> bool:
    if _spelling(expected) == _spelling(found):
        return True
    if base := _BASE.fullmatch(expected):
        return found in (base[1], f"{base[1]}_{base[2]}", f"{base[1]}_{{{base[2]}}}")
    if expected.count(":") > 1 or found.count(":") > 1 or _DATE_OR_SCORE.fullmatch(expected):
        return False
    expected, found = (_as_fraction(each) for each in (expected, found))
    first, second = as_number(expected), as_number(found)
    if first is not None and second is not None:
        # Only a fraction whose decimals never end may be rounded.
        if first == second or all(10**400 % each.denominator == 0 for each in (first, second)):
            return first == second
    elif first is not None and _UNFINISHED.fullmatch(found):
        return first.denominator > 1 and as_number(found.replace(" / ", "/")) == first
    brackets = expected[:1] + expected[-1:]
    inside = _in_brackets(expected, brackets) if brackets in ("()", "[]", "(]", "[)") else []
    if inside and not re.search(r"[<>]|\\[lg]e\b", found):
        return _same_in_order([*map(Term, inside)], [*map(Term, _in_brackets(found, brackets))])
    return same_by_algebra(expected, found)


def _as_fraction(text: str) -> str:
    """A ratio or a repeating decimal as a fraction."""
    if repeating := _REPEATING.fullmatch(text):
        sign, whole, lead, period = repeating.groups()
        numerator = int(whole + lead + period) - int(whole + lead or 0)
        return f"{sign}{numerator}/{'9' * len(period)}{'0' * len(lead)}"
    return re.sub(r"^(\d+) ?: ?(\d+)$", r"\1/\2", text)
