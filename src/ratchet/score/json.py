"""The `json` reward: whether a response holds one JSON value, which fits the schema and equals the reference."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from referencing.exceptions import Unresolvable

from ratchet.recipe.rewards import JsonReward
from ratchet.recipe.schemas import read_schema, validator_of
from ratchet.records import Sample
from ratchet.score.math import hedges
from ratchet.score.reasoning import without_reasoning
from ratchet.score.reward import Reward, Score

_MOST_BRACKETS = 200
_OPENING = re.compile(r"[{\[]")
_MEANT_AS_JSON = re.compile(r"""(?:\[\s*)*\{\s*["'\w][^\n:{}]*:|(?:\[\s*)+["{]""")
_FENCE = re.compile(r"```\w*")
_IS_ABSENT = re.compile(r"(?:\bnot|n't) (?:\w+ly )?(?:mentioned|given|stated|specified|provided|available|known)\b")
"""Said of a field, which denies nothing of the value that follows."""
_HEDGED_BEFORE = re.compile(r"\b(?:maybe|perhaps|possibly|either)$")
_HEDGED_AFTER = re.compile(r"\?|[,(]? ?or (?:something|maybe|perhaps|not)\b")


class _Found(NamedTuple):
    value: Any
    start: int
    end: int


class JsonVerifier(Reward):
    def __init__(self, settings: JsonReward) -> None:
        schema = read_schema(settings.schema) if isinstance(settings.schema, str) else settings.schema
        self._validator = None if schema is None else validator_of(schema)
        self._settings, self._wants_a_list = settings, (schema or {}).get("type") == "array"

    def score_one(self, sample: Sample) -> Score:
        written = sample.answer if self._settings.reference else None
        if written is None and self._settings.needs_answer:
            return Score(None, "no_reference")
        if (reference := None if written is None else as_reference(written)) is None and written is not None:
            return Score(None, f"bad_reference: that of {sample.prompt_id} is no JSON object or list")
        said = without_reasoning(sample.response, [sample.question]) if sample.finished else ""
        try:
            found = _only_value(said, sample.question, self._wants_a_list or isinstance(reference, list))
            if found is None:
                return Score(0.0, final_answer="")
            given = _canonical(found.value)
            fits = self.fits(found.value)
        except (ValueError, RecursionError):
            return Score(0.0, final_answer="")
        except Unresolvable as error:  # within a part of the schema that only a reference leads to
            return Score(None, f"error: the schema refers to '{error.ref}', which is not within it")
        return Score(float(fits and (reference is None or given == _canonical(reference))), final_answer=given)

    def fits(self, value: Any) -> bool:
        return self._validator is None or self._validator.is_valid(value)


def as_reference(text: str) -> list[Any] | dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), list | dict):
            return value
    return None


def _only_value(said: str, question: str, wants_a_list: bool) -> _Found | None:
    """It never sees the reference, so a response cannot give two."""
    everything = list(_values(said))
    found = [each for each in everything if wants_a_list or not _is_flat_list(each.value)] or everything
    found = [each for each in found if said[each.start : each.end] not in question] or found  # a quoted example
    if len({_canonical(each.value) for each in found}) != 1:
        return None
    before, after = (_FENCE.sub("", part).strip().lower() for part in (said[: found[-1].start], said[found[-1].end :]))
    # The lines round a block of JSON describe it, and may well hold a "not" or a question of their own.
    lead = _IS_ABSENT.sub("absent", re.split(r"\n|[.!?] ", before)[-1][-120:].rstrip(":"))
    is_withdrawn = hedges.CORRECTION.search(after) or hedges.REJECTION.match(after.lstrip(". \n"))
    is_unsure = hedges.admits_ignorance(after) or _HEDGED_AFTER.match(after) or _HEDGED_BEFORE.search(lead)
    return None if hedges.is_denied(lead, f" {after[:120]}") or is_withdrawn or is_unsure else found[-1]


def _values(text: str) -> Iterator[_Found]:
    """The outermost ones. Raises `ValueError` at broken JSON, so that no part of it counts alone."""
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite)
    position = 0
    for _ in range(_MOST_BRACKETS):
        if not (opening := _OPENING.search(text, position)):
            return
        try:
            value, position = decoder.raw_decode(text, opening.start())
        except json.JSONDecodeError:
            if _MEANT_AS_JSON.match(text[opening.start() : opening.start() + 200]):
                raise
            position = opening.end()
        else:
            yield _Found(value, opening.start(), position)
    raise ValueError("too many brackets")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(unique := dict(pairs)) < len(pairs):
        raise ValueError("a key with two values")
    return unique


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("not a number of JSON")
    return number


def _is_flat_list(value: Any) -> bool:
    """Beside an object, such as the footnote [1]."""
    return isinstance(value, list) and not any(isinstance(each, list | dict) for each in value)


def _canonical(value: Any) -> str:
    text = json.dumps(comparable(value), sort_keys=True, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()  # half of a surrogate pair could not be stored


def comparable(value: Any) -> Any:
    """Parquet gives each object the keys of all others, as nulls, and may make 1 into 1.0."""
    if isinstance(value, dict):
        return {name: comparable(each) for name, each in value.items() if each is not None}
    if isinstance(value, list):
        return list(map(comparable, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
