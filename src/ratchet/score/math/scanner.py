"""Tells mathematics from prose in a normalised sentence, and keeps each stretch of mathematics whole."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ratchet.score.math.normalise import CLOSE, OPEN
from ratchet.score.math.units import read_unit

_NUMBER = r"\d+(?:[.,:]\d+)*(?:\.(?=\\(?:overline|bar|dot)))?(?:[eE][-+]?\d+)?|(?<![\w.])\.\d+"
_COMMAND = r"\\begin\{(?:(?!\\begin).){1,1000}?\\end\{\w+\}|\\[A-Za-z]+"
_FUNCTION = r"(?:sqrt|cbrt|(?:arc)?(?:sin|cos|tan)|cot|csc|log|ln|exp|mod|abs)(?= ?[(\d^_\\]| [a-z]\b)"
# Words that make another value of the number beside them, in ways that are not worked out here.
_WORDS_BEFORE = (
    r"(?i:twice|thrice|double|triple|half(?: of| past)?|a (?:third|quarter|fifth|tenth) of|quarter (?:past|to|after)"
    r"|(?:square|cube|root|reciprocal|inverse|opposite|negative|negation|factorial|logarithm|sine|cosine|multiple) of"
    r"|(?<=is )a (?:factor|divisor) of|divisible by|(?:wurzel|hälfte) (?:aus|von)"
    r"|(?:racine(?: carrée)?|raíz(?: cuadrada)?|mitad|moitié) de"
    r"|(?:number|integer|minutes|hours?|shortly|just) (?:after|before))"
    r"(?= \x02?\$?\d)"
)
_WORDS_AFTER = (
    r"(?<=[\d\x03] )(?:repeating|recurring|doubled|tripled|halved|gross\b(?! \w)|y medi[oa]|et demie?"
    r"|(?:(?:in )?base|choose|(?:minutes )?past|(?:more|less|fewer) than|R|remainder)(?= ?\d)"
    r"|(?:reduced|increased|decreased|diminished) by(?= \d)|in(?= \d{1,3}\.?$)|[a-z]+(?:teen|en|tie)ths\b"
    r"|ppm\b|basis points|[a-z]+illion|(?:bil|bin|thou|lacs?)\b(?! \w)|in (?:thousand|[mb]illion)s\b(?! of)"
    r"|per (?:thousand|mille|million)|to the (?:\w+th|third|power)\b|in (?:hex\w*|binary|octal)"
    r"|\((?:negative|base \d+|(?:in )?\w+(?:ands|ions))\)"
    # Thousands, millions and billions in other languages.
    r"|(?i:mil+[ij]?[aoóö]|millier|[bt]r?il+[ij][aoó]|t[iyu]s[eií]|duizend|тыс|мил+и|мільй)\w*)"
    r"|(?<=\d)(?:的平方|的立方|的一半|的相反数|的倒数|个半|成(?!\w)|的\d+次方|[点點時时](?:半|(?=\d))|[兆京조])"
)
_OPERATOR = r"[-+*/^_=<>]|(?<=[\d)]):(?=[\d(])|(?<=\d)(?: : |')(?=\d)|(?:(?<=\.\d)|(?<=\d\d\d))\.\.\."
_TOKEN = re.compile(
    rf"(?P<number>(?:[$€£¥₹] ?-?)?(?:{_NUMBER}))|(?P<command>{_COMMAND}|{_FUNCTION}|{_WORDS_BEFORE}|{_WORDS_AFTER})"
    rf"|(?P<markup><answer>)|(?P<word>[A-Za-zÀ-ÖØ-öø-ɏ]+(?:'[a-z]+)?)|(?P<operator>{_OPERATOR})"
    r"|(?P<open>\\\{|[(\[{\x02])|(?P<close>\\\}|[)\]}\x03])|(?P<bar>(?<! )\||\|(?! ))|(?P<other>\S)"
)
_SHORT_WORDS = re.compile("am|an|as|at|be|by|do|go|he|if|in|is|it|me|my|no|of|on|or|so|to|up|us|we", re.IGNORECASE)
# After a number and a space these change its value, where other letters are units or words.
_FACTORS = frozenset("xyznikeabrtKMB")
_NAMED_VARIABLE = re.compile(r"(?<=answer is )[A-Za-z]\.?$")


class _Token(NamedTuple):
    kind: str
    start: int
    end: int
    text: str


def stretches(sentence: str) -> Iterator[tuple[int, int, str, int]]:
    """Where each unbroken stretch of mathematics starts and ends, its unit, and where that ends."""
    tokens = [_Token(each.lastgroup or "", *each.span(), each[0]) for each in _TOKEN.finditer(sentence)]
    tokens.append(_Token("other", len(sentence), len(sentence), ""))
    run: list[_Token] = []
    depth = skip_to = 0
    for index, token in enumerate(tokens):
        if token.start < skip_to:
            continue
        follows_value = run and run[-1].kind in ("number", "close", "command")
        may_be_unit = token.kind in ("word", "other") or token.text in "-/"
        unit, unit_end = read_unit(sentence, run[-1].end) if follows_value and may_be_unit else ("", 0)
        if unit in ("%", "°") and re.match(r"[)}]|\)? ?[-+*/=]", sentence[unit_end : unit_end + 3]):
            run.append(token._replace(kind="close", text=""))  # inside a calculation
            continue
        following = tokens[min(index + 1, len(tokens) - 1)]
        is_variable = token.kind == "word" and _NAMED_VARIABLE.match(sentence, token.start) is not None
        belongs = not unit and (is_variable or _is_mathematics(token, following, run, depth))
        if run and not (belongs and not _starts_anew(run, token, depth)):
            if whole := _trimmed(run):
                yield whole[0].start, whole[-1].end, unit, max(unit_end, whole[-1].end)
            run, depth, skip_to = [], 0, unit_end
        if belongs:
            run.append(token)
            if token.text not in (OPEN, CLOSE):
                depth = max(depth + (token.kind == "open") - (token.kind == "close"), 0)


def _is_mathematics(token: _Token, following: _Token, run: list[_Token], depth: int) -> bool:
    last = run[-1] if run else None
    if token.kind == "other":
        return depth > 0 and token.text in ",;:" and bool(token.text) and not _SHORT_WORDS.fullmatch(following.text)
    if token.kind != "word":
        return token.kind != "markup"
    touches_last, touches_next = last and last.end == token.start, token.end == following.start
    if touches_next and (following.kind == "number" or following.text in ("^", "_")):
        return not (token.text in ("Rs", "USD", "US", "x") and following.kind == "number" and not last)
    if len(token.text) > 2 and not token.text.isupper():
        is_factor = last and (
            last.text in ("{", "^") or (touches_last and last.kind != "open" and last.text not in "-/")
        )
        return bool(is_factor and len(token.text) == 3)
    if _SHORT_WORDS.fullmatch(token.text):
        return False
    if following.kind == "operator" or following.text in (r"\le", r"\ge", r"\ne", r"\in", r"\approx", r"\equiv"):
        return True
    if token.text in ("a", "A", "I") and following.kind in ("word", "number"):
        return bool(touches_last and last and last.kind == "number")
    if touches_next and following.kind in ("open", "command"):
        return True
    if last and last.kind in ("number", "close") and not touches_last:
        is_last_in_box = following.text == CLOSE and token.text.islower()
        return is_last_in_box or (token.text in _FACTORS and following.text != "&")
    return last is not None


def _starts_anew(run: list[_Token], token: _Token, depth: int) -> bool:
    """An aside in brackets, or a box that is set apart from its neighbour."""
    last = run[-1]
    if depth or last.kind in ("operator", "command", "open"):
        return False
    is_apart = token.start > last.end
    is_aside = token.text in ("(", "[") and not (run[0].text == OPEN and last.text != CLOSE)
    return (is_apart and (is_aside or (token.text == OPEN and last.kind != "number"))) or (
        last.text == CLOSE and token.text == OPEN
    )


def _trimmed(run: list[_Token]) -> list[_Token]:
    """Without the brackets and dashes that belong to the prose around it."""
    if not any(token.kind in ("number", "command", "word") for token in run):
        return []
    balance = sum((token.kind == "open") - (token.kind == "close") for token in run if token.text.strip(OPEN + CLOSE))
    start, end = 0, len(run)
    while (balance > 0 and run[start].kind == "open" and run[start].text != OPEN) or run[start].kind == "close":
        balance -= (run[start].kind == "open") - (run[start].text in (")", "]", "}"))
        start += 1
    while run[end - 1].text in ("-", "/", ",", ":", "(", "[", OPEN) or (balance < 0 and run[end - 1].text in ")]}"):
        end -= 1
        balance += (run[end].text in (")", "]", "}")) - (run[end].text in ("(", "["))
    return run[start:end]
