"""A text as words, without its case, punctuation and articles, in any script."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ratchet.score.math.normalise import normalise

# To `re`, the vowel signs of Indic scripts are no part of a word.
_MARKS = "".join(each for each in map(chr, range(0x300, 0x3100)) if unicodedata.category(each).startswith("M"))
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30fa\u30fc\u3400-\u9fff\uac00-\ud7a3\U00020000-\U0003ffff"
"""Scripts without spaces between words, and Korean, which has none before its endings. A character is a token."""
UNSPACED = re.compile(f"[{_UNSPACED}]")
_TOKEN = re.compile(
    rf"[{_UNSPACED}][{_MARKS}]*|(?:(?<![\w.-])[-.])?\d+(?:[.:/]\d+)*"
    rf"|(?:[^\W\d_{_UNSPACED}]|[{_MARKS}])+(?:\+\+|[+#](?!\w)|(?<=\b[ABO])-(?!\w))?"
    r"|(?:(?<=[\w)])|(?<=[\w)] ))(?<!<answer)[<>+](?= ?[\w(-])"  # x < 3 is not x > 3
)
_ARTICLES = ("a", "an", "the")
_NOUN = re.compile(r" (?!(?:and|or|is|because)\b)\W?\w")
# "George W. Bush" is one sentence, and "Vitamin C. It heals" is two.
_ABBREVIATED = re.compile(
    r"\b([A-Z\u0410-\u042f]|St|Mt|Ft|Jr|Sr|Inc|Ltd|Co|Gen|Prof|Rev|Capt|Bros|No(?=\. \d)|v)\."
    r"(?= (?!(?:It|Its|This|That|The|There|They|These|He|She|I|Or|But|No|So|Maybe|Wait|Actually|However)\b)\w)"
)


class Token(NamedTuple):
    text: str
    start: int
    end: int


def prepared(text: str) -> str:
    """In the notation of `normalise`, with a space after each sentence, and no full stop within one."""
    text = re.sub("[\N{FULLWIDTH QUESTION MARK}\N{ARABIC QUESTION MARK}]", "? ", text)
    text = re.sub(r" ?\N{EM DASH} ?(?!\d)", " - ", text)  # in Russian it stands for "is"
    text = re.sub("[\u03b1-\u03c9]+", lambda greek: greek[0].upper(), text)  # or they would become LaTeX
    return _ABBREVIATED.sub(r"\1", normalise(text.replace("\N{FULLWIDTH EXCLAMATION MARK}", "! ")))


def lowered(text: str) -> str:
    """With each character in its place, which "İ".lower() would shift."""
    return "".join(each if len(low := each.lower()) > 1 else low for each in text)


def tokens(text: str) -> list[Token]:
    """Of a prepared text. The "A" that ends "vitamin A" is no article."""
    found = [Token(_folded(each[0]), *each.span()) for each in _TOKEN.finditer(text)]
    return [each for each in found if not (each.text in _ARTICLES and _NOUN.match(text, each.end))]


def spelling(words: Sequence[Token]) -> str:
    """Equal for "e-mail" and "email", but not for "1-2" and "12"."""
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(each.text for each in words))


def occurrences(wanted: str, words: Sequence[Token]) -> Iterator[tuple[int, int]]:
    """The first and the last of the words that have this spelling, wherever some do."""
    for first in range(len(words) if wanted else 0):
        for last in range(first, len(words)):
            if not wanted.startswith(spelt := spelling(words[first : last + 1])):
                break
            if spelt == wanted:
                yield first, last


def _folded(word: str) -> str:
    """Turkish has an i without a dot, and a capital with one."""
    return word.casefold().replace("\N{COMBINING DOT ABOVE}", "").replace("\N{LATIN SMALL LETTER DOTLESS I}", "i")
