"""Text from users and models made safe to show, and numbers made short to read."""

import json
import unicodedata
from collections.abc import Collection, Sequence
from itertools import groupby

from ratchet.records import Row
from ratchet.terminal import printable
from ratchet.transcripts import Turn, turns_of

ENDINGS = {"length": "cut off", "max_turns": "out of turns", "context": "out of context", "broken": "broken"}
"""For each `finish_reason` but `stop`."""


def one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")


def shortened(text: str, limit: int) -> str:
    """Without its middle, if it is long: an answer's verdict is usually at its end."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[… {len(text) - limit // 2 * 2:,} characters left out …]\n{text[-(limit // 2) :]}"


def directed(text: str) -> list[tuple[str, str]]:
    """Its stretches of lines, each with `rtl` or `ltr`.

    Most of a line's words decide. A browser goes by the first letter, which may be that of `Q:` or `<think>`. A line
    with no letters follows the one before it.
    """
    lines = text.split("\n")
    if text.isascii():
        return [("ltr", text)]
    current = next(filter(None, map(_direction, lines)), "ltr")
    directions = [current := _direction(line) or current for line in lines]
    stretches = groupby(zip(directions, lines, strict=True), key=lambda pair: pair[0])
    return [(direction, "\n".join(line for _, line in pairs)) for direction, pairs in stretches]


def _direction(line: str) -> str | None:
    words = [set(map(unicodedata.bidirectional, filter(str.isalpha, word))) for word in line.split()]
    right, lettered = sum(not each.isdisjoint({"R", "AL"}) for each in words), sum(map(bool, words))
    return ("rtl" if 2 * right >= lettered else "ltr") if lettered else None


def stored_turns(row: Row) -> list[Turn]:
    return turns_of(json.loads(row["transcript"] or "null"), row["response"])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def spans(numbers: Sequence[int]) -> str:
    """Sorted numbers in short: `1-3, 7`."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), key=lambda at: at[1] - at[0])]
    return ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def iterations(numbers: Collection[int]) -> str:
    return f"iteration{'' if len(numbers) == 1 else 's'} {spans(sorted(numbers))}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"
