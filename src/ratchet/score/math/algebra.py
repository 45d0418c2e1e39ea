"""Compares two expressions with math-verify."""

import logging
import re
from functools import lru_cache
from typing import Any

import math_verify
import sympy

from ratchet.score.math.numerals import as_number

# It warns that its own timeouts are off. They rely on signals, so the scorer kills a stuck worker instead.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_LONGEST_EXPRESSION = 1000
_UNREADABLE = re.compile(
    # It would read words as products of letters,
    r"(?<![\\A-Za-z{])(?!(?:arc)?(?:sin|cos|tan)|cot|sec|csc|log|exp)[A-Za-z]{4,}|\b(?:to|of|mod)\b|[^\x00-\x7f°]"
    # only a part of these,
    r"|(?<![_^])\d +\d|\d\.\d+\.\d|\.\.\.|\d[_']|^[*/^]|[-+*/^=]$"
    r"|\\(?:permil|repeating|[lc]?dots|approx|sim|overline|bar|dot)\b"
    # and might never finish with these.
    r"|[({\[]{12}|\^[{(]?\d+\}?\^|\^[{(]?-?\d{5}|(?:\d{5}|\\fact ?\)?) ?\\fact|\d[eE][-+]?\d{4}"
    r"|\^\{?\d{3,}\}?\)\^|\^[{(]\d+(?: ?\* ?\d+){2}|binom\{\d{5}|\\(?:sum|prod)_\S{1,20}\^\{\d{4}"
)
# Its own removal of units would also take the variable off `3c`.
_LATEX_ONLY = [
    math_verify.LatexExtractionConfig(
        boxed_match_priority=0,
        normalization_config=math_verify.LatexNormalizationConfig(units=False, malformed_operators=True, nits=True),
    )
]


def warm_up() -> None:
    """The first parse builds the grammar."""
    _parse("x")


def same_by_algebra(expected: str, found: str) -> bool:
    if any(not each or len(each) > _LONGEST_EXPRESSION or _UNREADABLE.search(each) for each in (expected, found)):
        return False
    if ("=" in expected) != ("=" in found):
        return False
    gold, answer = _parse(expected), _parse(found)
    if not math_verify.verify(gold, answer, timeout_seconds=None, allow_set_relation_comp=True):
        return False
    return not _differ_in_value(gold, answer)


@lru_cache(maxsize=4096)
def _parse(text: str) -> list[Any]:
    if (number := as_number(text)) is not None and "." not in text:
        text = rf"\frac{{{number.numerator}}}{{{number.denominator}}}" if number.denominator > 1 else str(number)
    for plain, command in [
        (r" ?\\fact\b ?", "!"),
        ("°", r"^{\\circ}"),
        (r"\^\(?(-?\d+)\)?(?![\d.)])", r"^{\1}"),
        (r"(?<![\\a-z])(sin|cos|tan|cot|sec|csc|log|ln|exp)(?![a-z])", r"\\\1"),
    ]:
        text = re.sub(plain, command, text)
    return math_verify.parse(f"$\\boxed{{{text}}}$", _LATEX_ONLY, extraction_mode="first_match", parsing_timeout=None)


def _differ_in_value(gold: list[Any], answer: list[Any]) -> bool:
    """math-verify rounds to fixed decimal places, which makes all tiny numbers equal. This compares ratios."""
    pair = [each[0].rhs if isinstance(each[0], sympy.Eq) else each[0] for each in (gold, answer)]
    if isinstance(gold[0], sympy.Eq) or not all(
        isinstance(each, sympy.Expr) and each.is_number and not each.has(sympy.UnevaluatedExpr) for each in pair
    ):
        return False
    first, second = (sympy.N(each, 50) for each in pair)
    tolerance = 1e-5 if any(each.has(sympy.Float) for each in pair) else 1e-40
    try:
        return bool(abs(first - second) > tolerance * abs(first) + (0 if first else 1e-100))
    except TypeError:  # infinities do not compare
        return False
