"""The `math` reward: whether a response's final answer equals the reference."""

import logging
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

import math_verify
import sympy

from ratchet.recipe.rewards import MathReward
from ratchet.records import Sample
from ratchet.score.final_answer import final_answer
from ratchet.score.reward import Reward, Score

# It warns that its own timeouts are off. They rely on signals, so the scorer kills a stuck worker instead.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_DECIMAL = re.compile(r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,4})?")
# A sum that is restated and not worked out. Paying for it would teach a model to copy the question.
_UNFINISHED = re.compile(
    r"\(?-?[\d.]+(?:(?: ?(?:[-+*x\N{MULTIPLICATION SIGN}\N{DIVISION SIGN}]|\\(?:times|cdot|div)) ?| / | )[\d.]+)+\)?"
)
_NO_ANSWER = re.compile(r"^not |[({\[]{12}")
_SCALES = {"thousand": "e3", "million": "e6", "billion": "e9"}


class MathVerifier(Reward):
    def __init__(self, settings: MathReward) -> None:
        _parse("x")  # the first parse builds the grammar, which should not count against a row's timeout

    def score_one(self, sample: Sample) -> Score:
        if sample.answer is None:
            return Score(None, "no_reference")
        given = final_answer(sample.response) if sample.finished else None
        if given is None:
            return Score(0.0, final_answer="")
        return Score(float(equivalent(_reference(sample.answer), given)), final_answer=_canonical(given))


def equivalent(reference: str, given: str) -> bool:
    expected, found = _decimal(reference), _decimal(given)
    if expected is not None and found is not None:
        return expected == found
    if _words(reference) == _words(given):
        return True
    if (expected is not None and _UNFINISHED.fullmatch(given)) or _NO_ANSWER.search(given):
        return False
    if re.fullmatch(r"[a-z ]{2,}", _words(reference)) and re.fullmatch(r"[a-z]{2,}", _words(given)):
        return False  # as products of letters, "no" would equal "on"
    gold, answer = _parse(reference), _parse(given)
    return math_verify.verify(gold, answer, timeout_seconds=None) and not _differ_in_value(gold, answer)


def _reference(answer: str) -> str:
    """A reference may be a worked solution or a number with its unit; anything else is taken whole."""
    worked = re.search(r"\\boxed|####|\$|\\\(|[Aa]nswer|^[\d,.]+ [a-z]{3,}\.?$", answer)
    return (worked and final_answer(answer)) or answer.strip()


def _decimal(text: str) -> Decimal | None:
    text = re.sub(r"(?<=\d)(?:\{,\}|\\,)(?=\d{3})", ",", re.sub(r"\\?\$|\\!\s*", "", text)).strip()
    text = re.sub(rf" ({'|'.join(_SCALES)})$", lambda scale: _SCALES[scale[1]], text)
    return Decimal(text.replace(",", "")) if _DECIMAL.fullmatch(text) else None


def _words(text: str) -> str:
    """`\\text{East}` and `east` alike. Single letters keep their case, since they may be variables."""
    bare = re.sub(r"\\text\w*\{([^{}]*)\}", r"\1", text).strip()
    return bare.lower() if re.fullmatch(r"[^\W\d_]{2,}( [^\W\d_]+)*", bare) else bare


@lru_cache(maxsize=4096)
def _parse(text: str) -> list[Any]:
    number = _decimal(text)
    latex = text if number is None or abs(number.adjusted()) > 100 else f"{number:f}"
    for plain, command in [
        (r"\*\*", "^"),
        (r"\^\(?(-?\d+)\)?(?![\d/.)])", r"^{\1}"),
        (r"(?<!\\)sqrt\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"(?<!\\)\bpi\b|π", r"\\pi "),
        (r"±|\+/-", r"\\pm "),
        (r"(?<=\d) [x\N{MULTIPLICATION SIGN}] (?=\d)", r" \\times "),
        (r"^(\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}"),
        (r",? (?:and|or) (?![^{}]*\})", ", "),
    ]:
        latex = re.sub(plain, command, latex)
    only_latex = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
    return math_verify.parse(f"$\\boxed{{{latex}}}$", only_latex, extraction_mode="first_match", parsing_timeout=None)


def _differ_in_value(gold: list[Any], answer: list[Any]) -> bool:
    """math-verify rounds to fixed decimal places, which makes all tiny numbers equal. This compares ratios."""
    pair = [each[0].rhs if isinstance(each[0], sympy.Eq) else each[0] for each in (gold, answer)]
    if not all(
        isinstance(each, sympy.Expr) and each.is_number and not each.has(sympy.UnevaluatedExpr) for each in pair
    ):
        return False
    first, second = (sympy.N(each, 50) for each in pair)
    tolerance = 1e-5 if any(each.has(sympy.Float) for each in pair) else 1e-40
    try:
        return bool(abs(first - second) > tolerance * abs(first) + (0 if first else 1e-100))
    except TypeError:  # infinities do not compare
        return False


def _canonical(given: str) -> str:
    number = _decimal(given)
    return "".join(given.split()) if number is None else f"{number.normalize():f}"
