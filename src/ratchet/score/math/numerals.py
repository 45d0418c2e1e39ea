"""Writes every number in plain digits, and the words that change one as the operators that they stand for."""

import re
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: value for value, word in enumerate(_SMALL.split())}
_WORDS |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_PARTS = {"half": 2, "halve": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "sixth": 6, "seventh": 7}
_PARTS |= {"eighth": 8, "ninth": 9, "tenth": 10, "twelfth": 12, "hundredth": 100, "thousandth": 1000}
_PARTS |= {"millionth": 10**6, "billionth": 10**9}
_PART_NAMES = {*_PARTS, *(f"{name}s" for name in _PARTS)}
_SCALE_NAMES = {
    12: "dozen dozens dutzend douzaines docenas",
    100: "hundred hundreds hundert 百 백",
    10
    ** 3: "thousand thousands grand tausend mil mille mila тысяч тысячи тысяча тыс 千 천 ألف آلاف हजार हज़ार nghìn ribu",
    10**4: "万 萬 만 หมื่น",
    10**5: "lakh lakhs लाख 十万",
    10**6: "million millions mn mln mio millionen millón millones milhões milioni миллион миллиона миллионов млн 百万 "
    "مليون ملايين triệu juta ล้าน",
    10**7: "crore crores करोड़ 千万",
    10**8: "亿 億 억",
    10**9: "billion billions bn milliard milliards milliarde milliarden mrd миллиарда миллиардов млрд مليار",
    10**12: "trillion trillions 万亿",
    10**15: "quadrillion",
}
_SCALES = {name: scale for scale, names in _SCALE_NAMES.items() for name in names.split()}
_MONEY_SCALES = {"k": 10**3, "m": 10**6, "b": 10**9}

_ONLY_LETTERS = bytes(byte if chr(byte).isascii() and chr(byte).isalpha() else 32 for byte in range(256))

_START, _END = r"(?<![\d.])(?<!\d[,'_])", r"(?!\d|[,'_]\d)"
# In brackets, (1,200) is a pair.
_GROUPED = re.compile(
    rf"(?=[1-9]){_START}(?!(?<=[(\[])\d+,\d+[)\]])(?<![\^_/:])"
    rf"(?:\d{{1,3}}(?P<by>[,' _])\d{{3}}(?:(?P=by)\d{{3}})*|\d\d?(?:,\d\d){{1,4}},\d{{3}}){_END}"
)
_GROUPED_BY_POINTS = re.compile(rf"{_START}[1-9]\d{{0,2}}(?:(?:\.\d{{3}})+,\d\d?|(?:\.\d{{3}}){{2,}})(?!\.?\d)")
_WORD = "|".join(sorted(_WORDS, key=len, reverse=True))
_SPELT = re.compile(
    rf"\b(?:(the|these|those|both|all|first|last|other|this|that|each|which|no|any|right|correct) )?"
    rf"((?:{_WORD}|a(?= (?:hundred|thousand|million|dozen)))"
    rf"(?:[ -](?:{_WORD}|hundred|thousand|million)|(?<=dred|sand) and (?:{_WORD})){{0,12}})\b",
    re.IGNORECASE | re.ASCII,
)
_IS_A_COUNT = re.compile(r"(?:^|\b(?:is|be|has|only|just|or|not|point)|[:=\x02]) ?$", re.IGNORECASE)
_NUMBER = r"(?<![\d.,])(\d{1,30}(?:[.,]\d{1,30})?)"
_SCALE = "|".join(sorted(_SCALES, key=len, reverse=True))
_SCALED = re.compile(rf"{_NUMBER}(\x03?)((?:[ -]?(?:{_SCALE})(?![a-zà-ÿа-я])){{1,3}})(\d?)", re.IGNORECASE)
_MONEY = re.compile(rf"(?<=[$€£¥₹]){_NUMBER} ?([kmb])\b", re.IGNORECASE)
_PART = re.compile(
    rf"(?<=\d)(?:-|(?<=\b1) | (?=\w+s\b)(?!quarters(?! of)))({'|'.join(_PARTS)})s?\b(?![ -]grade)",
    re.IGNORECASE | re.ASCII,
)

_BEFORE, _AFTER = r"(?<=[\d)}%\x03])", r"(?= ?[$(\x02-]?[\d\\])"
# For speed, each is tried only on a text that has one of the words in its first item, or else is not ASCII.
_OPERATORS = [
    (hint.split(), re.compile(pattern, re.IGNORECASE | re.ASCII), symbol)
    for hint, pattern, symbol in [
        ("half", rf"{_BEFORE}( [a-z]+)? and a half\b", r" 1/2\1"),
        ("quarter", rf"{_BEFORE}( [a-z]+)? and a quarter\b", r" 1/4\1"),
        ("and", r"(?<=\d) and (?=\d/\d)", " "),
        ("point", r"(?<=\d) point (?=\d)", "."),
        ("minus", rf"plus or minus{_AFTER} ?", r"\\pm "),
        ("plus", rf" plus{_AFTER}", " +"),
        ("minus", rf"{_BEFORE} minus{_AFTER}", " -"),
        ("minus", rf"\bminus{_AFTER} ?", "-"),
        ("negative", rf"\bnegative{_AFTER} ?", "-"),
        ("moins menos", r"\b(?:moins|menos) (?=\d)", "-"),
        ("", r"(?:минус |[负負]的?|零下|マイナス|마이너스 ?)(?=\d)", "-"),
        ("below", rf"{_NUMBER}((?: ?°[CF]?| degrees?)?) below zero", r"-\1\2"),
        ("times", rf"{_BEFORE} times{_AFTER}", " *"),
        ("multiplied", rf" multiplied by{_AFTER}", " *"),
        ("divided", rf" divided by{_AFTER}", " /"),
        ("over out", rf"{_BEFORE} (?:over|out of) (?=\d)", "/"),
        ("cent percent", rf"{_BEFORE} ?per ?cent\b", "%"),
        ("of", r"(?:(?<=%)|(?<=/\d)) of(?= \$?\d)", " *"),
        ("power", r" (?:raised )?to the power(?: of)? ", "^"),
        ("st nd rd th", rf"{_BEFORE} (?:raised )?to the (\d+)(?:st|nd|rd|th)(?: power|(?![ \w]))", r"^\1"),
        ("squared", rf"{_BEFORE} squared\b", "^2"),
        ("cubed", rf"{_BEFORE} cubed\b", "^3"),
        ("factorial", rf"{_BEFORE} factorial\b", r"\\fact "),
        ("root", r"(?:\bthe )?\b(?:square |(?<=\d ))root (?:of )?(\d+(?:\.\d+)?)", r"\\sqrt{\1}"),
        ("", r"根号(\d+)", r"\\sqrt{\1}"),
        ("", r"百分之(\d+(?:\.\d+)?)", r"\1%"),
        ("", r"(?<!\d)(\d+)分之(\d+)", r"\2/\1"),
        ("st nd rd th", r"(?<=\d)(?:st|nd|rd|th)\b", ""),
    ]
]
_DECIMAL = re.compile(r"[-+]?(?:\d{1,400}(?:\.\d{0,400})?|\.\d{1,400})(?:[eE][-+]?\d{1,3})?")
_FRACTION = re.compile(r"(-?)(?:(\d{1,99})(?: |(?=\\)))?(?:(\d{1,99})/(\d{1,99})|\\frac\{(\d{1,99})\}\{(\d{1,99})\})")


def in_digits(text: str) -> str:
    if re.search(r"\d\d\d", text):
        text = _GROUPED_BY_POINTS.sub(lambda number: number[0].replace(".", "").replace(",", "."), text)
        text = _GROUPED.sub(lambda number: re.sub(r"\D", "", number[0]), text)
    words = set(text.lower().encode(errors="replace").translate(_ONLY_LETTERS).decode().split())
    may_scale = not text.isascii() or not words.isdisjoint(_SCALES)
    if may_scale or not words.isdisjoint(_WORDS):
        text = _SPELT.sub(_spelt, text)
    if not words.isdisjoint(_PART_NAMES):
        text = _PART.sub(lambda part: f"/{_PARTS[part[1].lower()]}", text)
    for hints, pattern, symbol in _OPERATORS:
        if not (words.isdisjoint(hints) if hints else text.isascii()):
            text = pattern.sub(symbol, text)
    if not words.isdisjoint(_MONEY_SCALES):
        text = _MONEY.sub(lambda money: _times(money[1], _MONEY_SCALES[money[2].lower()]), text)
    return _SCALED.sub(_scaled, text) if may_scale else text


@lru_cache(maxsize=4096)
def as_number(text: str) -> Fraction | None:
    """The exact value of a decimal, a fraction of whole numbers or a mixed number."""
    if _DECIMAL.fullmatch(text):
        return Fraction(int(text)) if text.isdigit() else Fraction(text)
    if (parts := _FRACTION.fullmatch(text)) and (denominator := int(parts[4] or parts[6])):
        size = int(parts[2] or 0) + Fraction(int(parts[3] or parts[5]), denominator)
        return -size if parts[1] else size
    return None


def _spelt(phrase: re.Match[str]) -> str:
    """ "The two boys" and "this one" give no count."""
    words, text = re.split(r"[ -]", phrase[2].lower()), phrase.string
    is_pronoun = words == ["one"] and not (
        _IS_A_COUNT.search(text[max(phrase.start() - 6, 0) : phrase.start()].rpartition("\n")[2])
        or re.match(rf"[ -](?:{'|'.join(_PARTS)}|billion|dozen|and a)", text[phrase.end() : phrase.end() + 12])
    )
    if phrase[1] or is_pronoun or re.search(r"(?:below|\d) $", text[max(phrase.start() - 6, 0) : phrase.start()]):
        return phrase[0]
    total = group = 0
    for word in words:
        if word == "hundred":
            group *= 100
        elif word in _SCALES:
            total, group = total + group * _SCALES[word], 0
        elif word != "and":
            value = _WORDS.get(word, 1)
            if group % (100 if value >= 10 else 10) or group % 100 == 10:  # "three four" is no number, and not 7
                return " ".join(str(_WORDS.get(each, each)) for each in words)
            group += value
    return str(total + group)


def _scaled(number: re.Match[str]) -> str:
    scale = 1
    for name in re.findall(_SCALE, number[3].lower()):
        scale *= _SCALES[name]
    # The space keeps the digits of 3万5000 from running together.
    return f"{_times(number[1], scale)}{number[2]}{number[4] and ' ' + number[4]}"


def _times(number: str, scale: int) -> str:
    return f"{(Decimal(number.replace(',', '.')) * scale).normalize():f}"
