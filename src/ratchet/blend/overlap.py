"""Finds held-out prompts that nearly repeat another prompt (contamination).

The held-out prompts are indexed, and all prompts stream past the index once. A shingle that many prompts have is an
instruction, a few-shot example or a template. The rest are a prompt's own text, and only that counts as shared.
"""

from array import array
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from os.path import commonprefix
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ratchet.blend.shingles import WIDTH, normalize, numbers, shingles, terms
from ratchet.files.spool import Spool
from ratchet.records import Prompt

Use = Literal["test", "gate", "train"]
Kind = Literal["same", "contained", "span"]
"""Equal but for case, spacing and punctuation; one is whole within the other; or they share long spans."""

_USES: tuple[Use, ...] = ("test", "gate", "train")
"""A prompt is compared with those of each later use."""
_RARE = 4
"""The most prompts that may have a shingle of a prompt's own text. Exact copies count once."""
_MOST_SPELLINGS = 8
"""Where more prompts differ only in case and punctuation, that is the task, as in a maze or in Morse code."""
_LEAST_SHARED = 6
"""Sampled shingles, which come to a span of about ten English words."""
_MOST_INDEXED = 512
"""Shingles of one prompt, so that a long one takes no more memory."""
_BATCH_BYTES = 2**17


@dataclass(frozen=True)
class Pair:
    use: Use
    prompt: Prompt
    other_use: Use
    other: Prompt
    kind: Kind


class Overlap:
    def __init__(self, sources: Mapping[Use, Sequence[Spool[Prompt]]]) -> None:
        self._sources = [_Source(use, prompts) for use in _USES for prompts in sources.get(use, ())]
        self._starts = [0, *accumulate(len(source.prompts) for source in self._sources)]
        """A prompt's place counts through all sources, the held-out ones first."""
        self._copies: dict[int, array[int]] = defaultdict(lambda: array("q"))
        """Only the first of several exact copies is compared. These are the places of the others."""
        self._matches: list[tuple[int, int, Kind]] = []

        keys, sketches = [], []
        for source in self._sources:
            for prompt in source.prompts if source.use != "train" else ():
                text = normalize(_text(prompt))
                keys.append((_key(prompt, text), hash(terms(_text(prompt)))))
                sketches.append(np.unique(shingles([text[source.core]])[0])[:_MOST_INDEXED].copy())
        self._same: dict[int, dict[int, list[int]]] = {key: defaultdict(list) for key, _ in keys}
        """The places that have a held-out prompt's normalized text, by that text and by their numbers."""
        index = _Index(sketches)
        self._scan(index)
        for place, ((text_key, numbers_key), sketch) in enumerate(zip(keys, sketches, strict=True)):
            if len(same := self._same[text_key][numbers_key]) > _MOST_SPELLINGS:
                continue
            sharing, having_rarest = index.candidates(sketch)
            for other in sorted({*same, *sharing, *having_rarest}):
                last_copy = self._copies.get(other, [other])[-1]
                if self._is_later(last_copy, place) and (
                    kind := "same" if other in same else self._compare(place, other, other in sharing)
                ):
                    self._matches.append((place, other, kind))

    def pairs(self) -> Iterator[Pair]:
        for place, other, kind in self._places():
            (source, prompt), (other_source, other_prompt) = self._at(place), self._at(other)
            yield Pair(source.use, prompt, other_source.use, other_prompt, kind)

    def counts(self) -> Counter[tuple[Use, str, Use]]:
        """How many held-out prompts are in some pair: by their use, their source and the other prompt's use."""
        found = dict.fromkeys((place, self._source(other).use) for place, other, _ in self._places())
        return Counter((self._source(place).use, self._at(place)[1].source, use) for place, use in found)

    def _places(self) -> Iterator[tuple[int, int, Kind]]:
        for place, first, kind in self._matches:
            copies = (first, *self._copies.get(first, ()))
            yield from ((place, other, kind) for other in copies if self._is_later(other, place))

    def _scan(self, index: "_Index") -> None:
        firsts: dict[int, int] = {}  # of the prompts that may yet be compared
        batch: dict[int, tuple[int, bytes]] = {}
        same, size = set(), 0
        prompts = (prompt for source in self._sources for prompt in source.prompts)
        for place, prompt in enumerate(prompts):
            given = _text(prompt)
            if (first := firsts.setdefault(exact := _key(prompt, given), place)) != place:
                self._copies[first].append(place)
            else:
                batch[place] = exact, (text := normalize(given))
                size += len(text) + WIDTH
                by_numbers = self._same.get(_key(prompt, text))
                if by_numbers is not None and len(places := by_numbers[hash(terms(given))]) <= _MOST_SPELLINGS:
                    places.append(place)
                    same.add(place)
            if size >= _BATCH_BYTES or place == self._starts[-1] - 1:
                for unneeded in batch.keys() - same - index.add(list(batch), [text for _, text in batch.values()]):
                    del firsts[batch[unneeded][0]]
                    self._copies.pop(unneeded, None)
                batch, same, size = {}, set(), 0

    def _compare(self, place: int, other_place: int, shares_spans: bool) -> Kind | None:
        (source, prompt), (_, other) = self._at(place), self._at(other_place)
        text, other_text = normalize(_text(prompt)), normalize(_text(other))
        if prompt.images != other.images or text == other_text:  # then their numbers differ
            return None
        is_contained = (text in other_text and _is_whole(prompt, len(other_text) - len(text))) or (
            other_text in text and text[source.core] in other_text and _is_whole(other, len(text) - len(other_text))
        )
        if not (is_contained or (shares_spans and _ends_alike(prompt, other_text))):
            return None
        own, others = numbers(_text(prompt)), numbers(_text(other))
        if not (_has_run(others, own[source.own_numbers]) or _has_run(own, others)):
            return None
        return "contained" if is_contained else "span"

    def _is_later(self, place: int, than: int) -> bool:
        return _USES.index(self._source(place).use) > _USES.index(self._source(than).use)

    def _source(self, place: int) -> "_Source":
        return self._sources[bisect_right(self._starts, place) - 1]

    def _at(self, place: int) -> tuple["_Source", Prompt]:
        number = bisect_right(self._starts, place) - 1
        return self._sources[number], self._sources[number].prompts[place - self._starts[number]]


@dataclass
class _Source:
    use: Use
    prompts: Spool[Prompt]

    @cached_property
    def core(self) -> slice:
        """The part of a normalized text between the start and the end that all of these prompts share."""
        return _between_shared_ends(normalize(_text(prompt)) for prompt in self.prompts)

    @cached_property
    def own_numbers(self) -> slice:
        """Leaves out the numbers of a shared instruction or of few-shot examples."""
        return _between_shared_ends(numbers(_text(prompt)) for prompt in self.prompts)


class _Index:
    """For each shingle of the held-out prompts, how many prompts have it, and the places of the first few."""

    def __init__(self, sketches: list[NDArray[np.uint64]]) -> None:
        self._hashes = np.unique(np.concatenate([*sketches, np.array([2**64 - 1], np.uint64)]))  # no search ends beyond
        self._counts = np.zeros(len(self._hashes), np.int32)
        self._places = np.full((len(self._hashes), _RARE), -1, np.int32)
        bits = len(self._hashes).bit_length() + 3
        self._shift, self._may_have = np.uint64(64 - bits), np.zeros(2**bits, bool)  # spares most of the searches
        self._may_have[self._hashes >> self._shift] = True

    def add(self, places: list[int], texts: list[bytes]) -> set[int]:
        """Returns the places that it has noted."""
        hashes, owners = shingles(texts)
        likely = self._may_have[hashes >> self._shift]
        hashes, owners = hashes[likely], owners[likely]
        rows = self._hashes.searchsorted(hashes)
        counted = (self._hashes[rows] == hashes) & (self._counts[rows] <= _RARE)
        rows, owners = np.divmod(np.unique(rows[counted] * len(texts) + owners[counted]), len(texts) or 1)
        columns = self._counts[rows] + np.arange(len(rows)) - rows.searchsorted(rows)
        np.add.at(self._counts, rows, 1)
        fits = columns < _RARE
        noted = self._places[rows[fits], columns[fits]] = np.array(places, np.int32)[owners[fits]]
        return set(noted.tolist())

    def candidates(self, sketch: NDArray[np.uint64]) -> tuple[list[int], list[int]]:
        """The places that share at least half of a prompt's own text, and those that have its rarest shingle."""
        rows = self._hashes.searchsorted(sketch)
        own = rows[self._counts[rows] <= _RARE]
        places, shared = np.unique(self._places[own], return_counts=True)
        sharing = places[(places >= 0) & (shared >= max(_LEAST_SHARED, len(own) / 2))]
        rarest = self._places[rows[self._counts[rows].argsort()[:1]]]
        return sharing.tolist(), rarest[rarest >= 0].tolist()


def _text(prompt: Prompt) -> str:
    if isinstance(prompt.prompt, str):
        return prompt.prompt
    return "\n".join([turn["content"] for turn in prompt.prompt if turn["role"] != "system"])


def _key(prompt: Prompt, text: str | bytes) -> int:
    return hash((text, *prompt.images))


def _is_whole(prompt: Prompt, added: int) -> bool:
    """Whether a longer text wraps this one, and does not just go on, as `Spell: catalog` does from `Spell: cat`."""
    return added >= WIDTH or prompt.question.rstrip().endswith(tuple(".?!\u3002\uff1f\uff01"))


def _ends_alike(prompt: Prompt, other_text: bytes) -> bool:
    """Earlier turns may be few-shot examples, so half of a conversation's last question must be shared too."""
    if sum(turn["role"] == "user" for turn in prompt.messages) < 2:
        return True
    question = normalize(prompt.question)[-4096:]
    pieces = [question[start : start + WIDTH // 2] for start in range(0, len(question), WIDTH // 2)]
    return 2 * sum(piece in other_text for piece in pieces) > len(pieces)


def _has_run(whole: list[str], part: list[str]) -> bool:
    return "\n".join(["", *part, ""]) in "\n".join(["", *whole, ""]) or not part


def _between_shared_ends(sequences: Iterator[Any]) -> slice:
    first = start = next(sequences, b"")
    end, differ = first[::-1], False
    for each in sequences:
        start, end = map(commonprefix, ([start, each], [end, each[::-1]]))
        differ |= each != first
        if not (start or end):
            break
    return slice(len(start), -len(end) or None) if differ else slice(None)
