"""Text without case and punctuation, its numbers, and hashes of its short stretches (shingles)."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

WIDTH = 24
"""Bytes of UTF-8 in a shingle: about five English words, or eight Chinese characters."""

_SAMPLED = np.uint64(2**62)
"""One shingle in four is used. Its content decides, so that every text picks the same ones."""
_MIX = np.uint64(0x9E3779B97F4A7C15)
_ENDS = 2**16
"""Of a longer text, only this many bytes at each end are hashed."""

_NUMBER = (
    r"\d+(?:\.\d+|,\d{3}(?!\d))*|[〇零一二两三四五六七八九十百千万亿]|\b(?:zero|one|two|three|four|five|six|seven"
    r"|eight|nine|ten|eleven|twelve|(?:thir|four|fif|six|seven|eigh|nine)teen|hundred|thousand|[mb]illion"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|half|twice|thrice|double|triple|third|quarter)\b"
)
_SIGN = r"[+^=<>\u00d7\u00f7\u2212]|(?<![^\W\d]{2})(?<!\*)[-*/](?= ?(?:[\d(\\]|\w\b))"
"""Not a hyphen, a bullet or the mark of bold type."""
_TERM = re.compile(f"{_NUMBER}|{_SIGN}")
_EXPRESSION = re.compile(rf"(?:(?<!\w)[-\u2212])?(?:{_NUMBER})(?:[^\w\n]{{0,8}}(?:{_NUMBER}))*")


def _is_dropped(character: str) -> bool:
    """Brackets and mathematical symbols stay, because they can be all that tells two tasks apart."""
    kind = unicodedata.category(character)
    return character in "`$" or (character not in "()[]{}" and (kind[0] in "PZ" or kind in ("Cc", "Cf", "Cs")))


class _Kept(dict[int, int | None]):
    def __missing__(self, code: int) -> int | None:
        return self.setdefault(code, None if _is_dropped(chr(code)) else code)


_KEPT, _DROPPED_ASCII = _Kept(), bytes(code for code in range(128) if _is_dropped(chr(code)))


def normalize(text: str) -> bytes:
    """Without spaces too, so that scripts that have none need no rule of their own."""
    if text.isascii():
        return text.encode().lower().translate(None, _DROPPED_ASCII)
    return _fold(text).translate(_KEPT).encode()


def numbers(text: str) -> list[str]:
    """In order. A list or an expression counts as one, so that `2 + 3` is neither `2 - 3` nor part of `2 + 3 + 4`."""
    return [terms(each) for each in _EXPRESSION.findall(_fold(text))]


def terms(text: str) -> str:
    """Its numbers and operators, which `normalize` runs together or drops."""
    return " ".join(_TERM.findall(_fold(text))).replace(",", "")


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def shingles(texts: Sequence[bytes]) -> tuple[NDArray[np.uint64], NDArray[np.intp]]:
    """The hashes of the sampled shingles of normalized texts, and the index of each one's text."""
    texts = [text if len(text) <= 2 * _ENDS else text[:_ENDS] + text[-_ENDS:] for text in texts]
    lengths = np.fromiter(map(len, texts), np.intp, len(texts))
    ends, joined = lengths.cumsum(), b"".join([*texts, bytes(WIDTH)])
    eight_bytes = np.ndarray(len(joined) - 7, "<u8", joined, strides=(1,)).copy()  # from each offset
    starts = np.flatnonzero(eight_bytes[: len(joined) - WIDTH] * _MIX < _SAMPLED)
    owners = np.repeat(np.arange(len(texts)), np.diff(starts.searchsorted(ends), prepend=0))
    fits = starts + WIDTH <= ends[owners]
    starts, owners = starts[fits], owners[fits]
    hashes = np.zeros(len(starts), np.uint64)
    for offset in range(0, WIDTH, 8):
        hashes = (hashes ^ hashes >> np.uint64(29) ^ eight_bytes[starts + offset]) * _MIX
    return hashes, owners
