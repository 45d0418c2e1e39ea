"""Finds the final answer in a response: the last marked one, else the last piece of mathematics."""

import re
from collections.abc import Iterator

_NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_SIGN = r"(?:(?<![\w)%])[-+]|±\s?|\\pm\s?|\+/-\s?)"
_VALUE = rf"{_SIGN}?(?:\\?\$)?(?<!\d)(?:{_NUMBER})(?:[eE][-+]?\d+|\s?/\s?\d+|\^\{{?\(?-?\d+\)?\}}?| \d+/\d+)?(?:\\?%)?"
# Two numbers with only a comma between them are more often two clauses than a list.
_VALUES = rf"{_VALUE}(?:(?:, {_VALUE}){{0,50}},? (?:and|or) {_VALUE}|(?:, {_VALUE}){{2,50}})?"
# As in Pandoc, no digit may follow the closing dollar: "$5 and $6" is money.
_LATEX = r"\$\$[^$]{1,500}\$\$|(?<!\\)\$(?:\\\$|[^$\n]){1,500}(?<!\\)\$(?!\d)|\\\(.{1,500}?\\\)|\\\[(?s:.){1,500}?\\\]"
_FRACTION = r"-?\\[dt]?frac\{[^{}]{1,50}\}\{[^{}]{1,50}\}"
_PIECE = re.compile(rf"(?P<latex>{_LATEX})|{_FRACTION}|{_VALUES}")
_LEADS_ON = re.compile(r"[ \t]*[-+*/x\N{MULTIPLICATION SIGN}\N{DIVISION SIGN}=][ \t]*")

_BOX = re.compile(r"\\(?:boxed|fbox)\s*")
_MARK = re.compile(
    r"(?<!#)####(?!#)(?![ *]*(?:Step|Part|Case|\d+[.)] +[A-Z]))"  # not a Markdown heading
    r"|^A:|<answer>|(?i:\banswer\**:|\b(?:the|my|final|correct) answer is\b:?)",
    re.MULTILINE,
)
_WORD = re.compile(
    r"(?<![\\A-Za-z])(?!(?:and|or|sqrt|pi|sin|cos|tan|cot|log|ln|exp)\b)[^\W\d_]{3,}|\b(?:is|so|of|it)\b"
)
_TEXT_COMMAND = re.compile(r"\\(?:text\w*|mbox|math\w+|begin|end)\{[^{}]*\}")
_BARE_ARITHMETIC = re.compile(r"[\d.]+(?: ?[-+*x\N{MULTIPLICATION SIGN}] ?[\d.]+)+")
_LONGEST = 1000


def final_answer(response: str) -> str | None:
    """The answer as LaTeX or plain mathematics, or None if the response gives none."""
    text = response.replace("\N{MINUS SIGN}", "-")
    boxes = list(_boxes(text))
    marks = [mark for mark in _MARK.finditer(text) if not boxes or mark.start() >= boxes[-1][1]]
    worded = None
    for mark in reversed(marks):
        line = _bare(text[mark.end() : mark.end() + _LONGEST].lstrip(" *\n").partition("\n")[0].partition("</")[0])
        sentence = _bare(re.split(r"(?<=[.!?]) ", line)[0])
        if answer := _if_all_mathematics(sentence) or _first_result(sentence):
            return answer
        worded = worded or sentence
    if boxes:
        return _last_boxes(text, boxes)
    whole = _bare(text)
    if "\n" not in whole and not _BARE_ARITHMETIC.fullmatch(whole) and _if_all_mathematics(whole):
        return _if_all_mathematics(whole)
    if worded and len(worded.split()) <= 3:
        return worded
    pieces = list(_pieces(text))
    return pieces[-1][2] if pieces else whole if 0 < len(whole.split()) <= 3 else None


def _bare(text: str) -> str:
    return re.sub(r"(?<![\w)])\*\*|\*\*(?![\w(-])|`", "", text).strip().rstrip(".!").strip()


def _if_all_mathematics(text: str) -> str | None:
    if not text or len(text) > _LONGEST or _WORD.search(_TEXT_COMMAND.sub("", text)):
        return None
    if re.fullmatch(rf"({_VALUE}) [^\W\d]{{1,2}}", text):  # a unit, as in "12 cm"
        return text.rpartition(" ")[0]
    return _without_delimiters(text)


def _without_delimiters(text: str) -> str:
    return re.sub(r"(?<!\\)\\[()\[\]]|\\?\$", "", text).strip()


def _pieces(text: str) -> Iterator[tuple[int, int, str]]:
    """Each number, list of numbers or LaTeX span, with where it starts and ends."""
    position = 0
    while piece := _PIECE.search(text, position):
        if piece["latex"] and _WORD.search(_TEXT_COMMAND.sub("", piece[0])):  # prose between two dollar signs
            position = piece.start() + 1
        else:
            position = piece.end()
            yield piece.start(), position, _without_delimiters(piece[0])


def _first_result(sentence: str) -> str | None:
    """The first piece, or the end of the calculation that it begins: 12 in "3 x 4 = 12 apples for 2 people"."""
    result, end = None, 0
    for start, stop, piece in _pieces(sentence):
        if result is not None and not _LEADS_ON.fullmatch(sentence[end:start]):
            break
        result, end = piece, stop
    return result


def _boxes(text: str) -> Iterator[tuple[int, int, str]]:
    end = 0
    for box in _BOX.finditer(text):
        if box.start() < end:
            continue
        rest = text[box.end() : box.end() + _LONGEST]
        if not rest.startswith("{"):
            if unbraced := re.match(r"[^\s$]+", rest):
                yield box.start(), (end := box.end() + unbraced.end()), unbraced[0].rstrip(".")
            continue
        depth = 0
        for brace in re.finditer(r"\\.|[{}]", rest):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                if content := rest[1 : brace.start()].strip():
                    yield box.start(), (end := box.end() + brace.end()), content
                break


def _last_boxes(text: str, boxes: list[tuple[int, int, str]]) -> str:
    """The last box, with those that stand in a list with it."""
    first = len(boxes) - 1
    while first and re.fullmatch(r"[$ ,]*(?:,|and|or)[$ ]*", text[boxes[first - 1][1] : boxes[first][0]]):
        first -= 1
    return ", ".join(dict.fromkeys(content for _, _, content in boxes[first:]))
