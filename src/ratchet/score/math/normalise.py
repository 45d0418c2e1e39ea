"""Rewrites a reply or a reference in one notation, so that all later steps need know only that one.

The result has ASCII digits, LaTeX's names for symbols, and no markup. `OPEN` and `CLOSE` stand round what was boxed.
"""

import re
import unicodedata
from collections.abc import Callable

from ratchet.score.math.numerals import in_digits

OPEN, CLOSE = "\x02", "\x03"

_BY_NAME = {
    "-": "MINUS SIGN, EN DASH, HYPHEN, NON-BREAKING HYPHEN, FIGURE DASH, HEAVY MINUS SIGN, MODIFIER LETTER MINUS SIGN",
    "/": "FRACTION SLASH, DIVISION SLASH",
    " / ": "DIVISION SIGN",
    "*": "MULTIPLICATION SIGN, MIDDLE DOT, DOT OPERATOR, ASTERISK OPERATOR, MULTIPLICATION X",
    ":": "RATIO",
    ".": "ARABIC DECIMAL SEPARATOR",
    ",": "ARABIC THOUSANDS SEPARATOR",
    "%": "ARABIC PERCENT SIGN",
    "°": "MASCULINE ORDINAL INDICATOR",
    ", ": "FULLWIDTH COMMA, IDEOGRAPHIC COMMA, ARABIC COMMA",
    ". ": "IDEOGRAPHIC FULL STOP, DEVANAGARI DANDA",
    "'": "RIGHT SINGLE QUOTATION MARK, LEFT SINGLE QUOTATION MARK",
    '"': "RIGHT DOUBLE QUOTATION MARK, LEFT DOUBLE QUOTATION MARK",
    " so ": "RIGHTWARDS ARROW, RIGHTWARDS DOUBLE ARROW, THEREFORE",
}
_COMMANDS = {"π": "pi", "∞": "infty", "±": "pm", "∓": "mp", "≤": "le", "≥": "ge", "≠": "ne", "≈": "approx", "∈": "in"}
_COMMANDS |= {"\N{UNION}": "cup", "∩": "cap", "∅": "emptyset", "θ": "theta", "‰": "permil", "\u0305": "repeating"}
_COMMANDS |= {"⌊": "lfloor", "⌋": "rfloor", "⌈": "lceil", "⌉": "rceil", "\u0307": "repeating"}
_SYMBOLS = str.maketrans(
    {unicodedata.lookup(name): plain for plain, names in _BY_NAME.items() for name in names.split(", ")}
    | {symbol: f"\\{name} " for symbol, name in _COMMANDS.items()}
    | {"√": r"\sqrt ", "∛": r"\sqrt[3] ", "∜": r"\sqrt[4] "}
)
_GREEK = re.compile(r"(?<![^\W\d])[\u03b1-\u03ba\u03c1\u03c3-\u03c9](?![^\W\d])")
_RAISED = re.compile("[⁰¹²³⁴-⁹⁺⁻ⁿˣ]+|[₀-₉]+|[¼-¾⅐-⅞]")

_GROUP = re.compile(
    r"\\(?:(boxed|fbox)|(text(?!style)\w*|mbox|mathrm|emph)|(math(?:bf|it|sf)|bm|boldsymbol|underline))\b *"
)
_MATHEMATICS = re.compile(
    r"\$\$([^$]{1,1000})\$\$|\\\[((?:(?!\\\[).){1,1000}?)\\\]|\\\(((?:(?!\\\().){1,1000}?)\\\)"
    r"|(?<!\\)\$((?:\\.|[^$\\\n]){1,500})(?<! )\$(?!\d)",
    re.DOTALL,
)
_MATRIX = re.compile(r"(\\begin\{(?:\w?matrix|cases)\}(?:(?!\\begin).){1,1000}?\\end\{\w+\})", re.DOTALL)


_Replacement = str | Callable[[re.Match[str]], str]
_Rules = list[tuple[str, re.Pattern[str], _Replacement]]


def _rules(*rules: tuple[str, str, _Replacement]) -> _Rules:
    return [(hint, re.compile(pattern, re.MULTILINE), plain) for hint, pattern, plain in rules]


# Each rule is tried only where its first item stands in the text.
_MARKUP = _rules(
    ("<<", r"<<[^<>\n]*>>", ""),  # GSM8K's calculator
    ("[asy]", r"\[asy\](?:(?!\[asy\])[\s\S])*?\[/asy\]", "\n"),  # MATH's diagrams
    ("~~", r"~~[^~\n]+~~ ?|<(s|del)>[^<]*</\1>", ""),
    ("\\", r"\\(?:[bx]?cancel|sout|[hv]?phantom|(?:text)?color)\{[^{}]*\}", ""),
    ("<su", r"<sup>([^<]*)</sup>", r"^{\1}"),
    ("<su", r"<sub>([^<]*)</sub>", r"_{\1}"),
    ("&", r"&minus;", "-"),
    ("/", r"(?i)[<\[]/(?:final_)?answer[>\]]", "\n"),
    ("", r"(?i)[<\[](?:final_)?answer[>\]]", "<answer> "),
    ("<", r"</?(?!answer)(?:[a-z_]{2,20}|[A-Z][A-Za-z_]{3,20}|[biup])>", " "),
    ("nswer -", r"(?<=[Aa]nswer) - ", ": "),
    ("**", r"(?<![0-9A-Za-z)])\*\*((?:[^*\n]|\*(?!\*)){1,300})\*\*", r"\1"),
    ("**", r"(?<=[\w)]) ?\*\* ?(?=[\d(-])", "^"),
    ("*", r"\*\*+|(?<![\w)*])\*(?=\S)([^*\n]{1,100})(?<=\S)\*(?!\w)", r"\1"),
    ("_", r"(?<![\w}])__?([^_\n]{1,100})__?(?!\w)", r"\1"),
    ("`", r"```[a-z]*\n|`", ""),
    ('"', '"', ""),
    ("| ", r"^\| .* \|$", lambda row: row[0].strip("| ").replace(" | ", ": ")),
    ("", r"(?:(?<=\n)|\A(?!- \d))(?: *(?:[-*•]|>(?! \d+\W*$)) +)+", ""),
    ("#", r"^(#+) *\d\d?[.)] +(?=[^\n.]+\n\s*\S)", r"\1 "),
    ("tep ", r"\b[Ss]tep \d\d?\b", "Step"),
    ("ase ", r"\b([Cc]ase) \d(?=:| gives)", r"\1"),
    ("tion ", r"\b([Oo]ption|[Ii]nterpretation|[Ss]olution) \d(?=:| gives)", r"\1"),
)
_LATEX = _rules(
    ("", r"(?<=\d)(?:\{,\}|,\\! ?|\\[,;: ]|\\!)(?=\d{3}(?!\d))", ","),
    ("{", r"\{([,:])\}", r"\1"),
    ("", r"\\(?:begin|end)\{(?:align|equation|gather|eqnarray)\w*\*?\}|\\\\", "\n"),
    ("", r"(?:(?<=[\d)}]) )?\\(?:left|right|[Bb]igg?[lr]?|displaystyle|textstyle)(?![a-zA-Z])\.?|\\[!()\[\]]|&", ""),
    ("", r"\\(?:[,;: ]|q?quad\b|checkmark|blacksquare)|~", " "),
    ("", r"\\(?:Rightarrow|Longrightarrow|implies|therefore)\b", " so "),
    ("frac", r"\\[dtc]frac", r"\\frac"),
    ("frac", r"\\frac ?(?:(\d)|\{(\d+)\}) ?(?:(\d)|\{(\d+)\})", r"\\frac{\1\2}{\3\4}"),
    ("", r"\\(?:times|cdot)(?![a-z])", "*"),
    ("varnothing", r"\\varnothing", r"\\emptyset"),
    ("^", r"(?<=\d)\^\{? ?(?:st|nd|rd|th)\b ?\}?", ""),
    ("div", r"\\div(?![a-z])", " / "),
    ("q", r"\\([lgn]e)q(?:slant)?(?![a-z])", r"\\\1"),
    ("", r" ?(?:\^ ?(?:\\circ|\{\\circ\})|\\degree)", "°"),
    ("", r"\\([%$])", r"\1"),
)
_PLAIN = _rules(
    ("$", r"\$(?! ?[-\x02]?\.?\d)", ""),
    ("<=", "<=", r"\\le "),
    (">=", ">=", r"\\ge "),
    ("!=", "!=", r"\\ne "),
    ("+/-", r"\+/-", r"\\pm "),
    ("pi", r"(?<![\\A-Za-z])pi\b", r"\\pi "),
    ("infinity", r"\binfinity\b", r"\\infty "),
    ("sqrt", r"\\?sqrt(\[\d\])? ?(?:\(([^()]{1,100})\)|(\d+(?:\.\d+)?|[a-z]\b))", r"\\sqrt\1{\2\3}"),
    ("x", r"(?<=[\d%a-z]) x (?=\$?\d)|(?<=\d)x(?=\d)", " * "),
    ("", r"(?<=[\d\x03]) *(?i:([ap])\.? ?m)\b(?:\.(?= *[a-z,\x03]))?", r" \1m"),
    ("clock", r"(?<![:\d])(\d\d?) o'clock", r"\1:00"),
    ("in the", r"(?<=\d) in the (?:(m)orning|afternoon|evening)", lambda half: " am" if half[1] else " pm"),
    ("night", r"(?<![:\d])((?:[6-9]|1[01])(?::\d\d)?) at night", r"\1 pm"),
    ("noon", r"(?i:(?:^|(?<=is )|(?<=at )|(?<=: )|(?<=\x02))(?:12(?::00)? )?noon)\b", "12:00 pm"),
    ("night", r"(?i:(?:^|(?<=is )|(?<=at )|(?<=: )|(?<=\x02))(?:12(?::00)? )?midnight)\b", "12:00 am"),
    ("\x02", r"([$€£¥₹]) ?\x02", "\x02\\1"),
)


def normalise(text: str) -> str:
    text = text.replace(OPEN, "").replace(CLOSE, "").replace("\r", "").replace("\t", " ")
    if not text.isascii():
        text = _in_ascii_symbols(text)
    text = _apply(_MARKUP, text)
    if ("1. " in text or "1) " in text) and re.search(r"^ *1[.)] +\S", text, re.MULTILINE):
        text = re.sub(r"^ *\d\d?[.)] +(?=\S)", "", text, flags=re.MULTILINE)
    if "\\" in text or "$" in text:
        text = _MATHEMATICS.sub(lambda span: _one_line(span[span.lastindex or 0]), text)
    if "\\" in text:
        parts = _MATRIX.split(_without_groups(text))
        parts[::2] = [_apply(_LATEX, part) for part in parts[::2]]
        text = "".join(parts)
    text = re.sub(r"  +", " ", text).replace(f"{OPEN} ", OPEN).replace(f" {CLOSE}", CLOSE)
    return in_digits(_apply(_PLAIN, text)).strip()


def _apply(rules: _Rules, text: str) -> str:
    for hint, pattern, plain in rules:
        if hint in text:
            text = pattern.sub(plain, text)
    return text


def _in_ascii_symbols(text: str) -> str:
    # NFKC alone would make 2² into 22, and 2½ into 21/2.
    text = _RAISED.sub(_lowered, text).translate(_SYMBOLS)
    text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    text = re.sub(r"(?<![^\s:])—(?=\d)|(?<=\d)—(?=\d)", "-", text)
    text = re.sub(r" ?— ?", ", ", text)
    text = re.sub(r"(?<=[\u3040-\u9fff])(?=[A-Za-z])", " ", text)  # a word boundary
    text = _GREEK.sub(lambda letter: f"\\{unicodedata.name(letter[0]).split()[-1].lower()} ", text)
    return re.sub(r"[^\x00-\x7f]", lambda each: _plain_character(each[0]), text)


def _lowered(raised: re.Match[str]) -> str:
    plain, tag = unicodedata.normalize("NFKC", raised[0]), unicodedata.decomposition(raised[0][0])
    return f" {plain}" if "fraction" in tag else f"{'_' if 'sub' in tag else '^'}{{{plain}}}"


def _plain_character(character: str) -> str:
    if character.isdecimal():
        return str(int(character))
    category = unicodedata.category(character)
    return "" if category in ("Cf", "Me") or character == "\ufe0f" else "-" if category == "Pd" else character


def _one_line(mathematics: str) -> str:
    """In mathematics an exclamation mark is a factorial, and neither it nor a line break ends a sentence."""
    return re.sub(r"(?<=[\w)}])!(?!= )|(?<=\d)!", r"\\fact ", mathematics).replace("\n", " ")


def _without_groups(text: str) -> str:
    """Unwraps boxes, `\\text{}` and fonts. A box that is never closed becomes an empty one, and ends the text."""
    text = re.sub(r"\\boxed +([^\s${]{1,100}?)(?=\.?(?:\s|$))", r"\\boxed{\1}", text)
    parts: list[str] = []
    groups: list[tuple[str, int]] = []  # what closes each open brace, and where its content starts
    position = boxes = 0
    for token in re.finditer(rf"{_GROUP.pattern}\{{|\\.|[{{}}]", text):
        parts.append(text[position : token.start()])
        position = token.end()
        if token[1] and not boxes:
            groups.append((CLOSE, len(parts)))
            boxes = 1
        elif token.lastindex or token[0] == "{":
            groups.append((" " if token[2] else "" if token.lastindex else "}", len(parts)))
            parts.append(groups[-1][0].replace("}", "{"))
        elif token[0] == "}" and groups:
            closing, start = groups.pop()
            if closing == CLOSE:
                content = _one_line("".join(parts[start:])).strip()
                parts[start:], boxes = [OPEN, re.sub(r"(?<!\.[mM])[.?] ", ", ", content)], 0
            parts.append(closing)
        else:
            parts.append(token[0])
    if boxes:
        return "".join(parts[: next(start for closing, start in groups if closing == CLOSE)]) + OPEN + CLOSE
    return "".join(parts) + text[position:]
