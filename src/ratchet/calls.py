"""An episode's token ids in their two forms: the calls that are stored, and the rows that are trained on."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ratchet.records import Call


class Episode(NamedTuple):
    """The fields of the same names in a `Sample` or an `Example`."""

    prompt_token_ids: list[int]
    token_ids: list[int]
    calls: list[Call]


class TokenRow(NamedTuple):
    """One sequence for the model: calls of which each extends the one before."""

    ids: list[int]
    own: list[range]
    """Where each of those calls' tokens stand. Only these get loss."""


def from_calls(calls: Iterable[tuple[Sequence[int], Sequence[int]]]) -> Episode:
    """From the ids that the model saw and the ids that it wrote, in each of one or more calls."""
    (prompt, first), later = next(each := iter(calls)), []
    own, before = list(first), [*prompt, *first]
    for seen, written in each:
        kept = shared_length(before, ids := list(seen))
        later.append(Call(len(own), kept, ids[kept:]))
        own += written
        before = [*ids, *written]
    return Episode(list(prompt), own, later)


def to_calls(prompt: Sequence[int], own: Sequence[int], calls: Sequence[Call]) -> Iterator[tuple[list[int], list[int]]]:
    """What `from_calls` was given."""
    for row in to_rows(prompt, own, calls):
        for span in row.own:
            yield row.ids[: span.start], row.ids[span.start : span.stop]


def to_rows(prompt: Sequence[int], own: Sequence[int], calls: Sequence[Call]) -> list[TokenRow]:
    """A new row starts wherever history was rewritten. Each of `own` gets loss in one row, in their order."""
    rows = [TokenRow([], [])]
    ends = [*(call.start for call in calls), len(own)]
    for call, end in zip([Call(0, 0, list(prompt)), *calls], ends, strict=True):
        if call.kept < len(rows[-1].ids):
            rows.append(TokenRow(rows[-1].ids[: call.kept], []))
        ids, spans = rows[-1]
        ids += call.added
        spans.append(range(len(ids), len(ids) + end - call.start))
        ids += own[call.start : end]
    return rows


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Of the beginning that two lists, or two texts, have in common. Slices compare far faster than a loop does."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low
