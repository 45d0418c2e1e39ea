"""What all sections of a recipe share."""

import json
import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator
from pydantic.fields import FieldInfo
from pydantic_core import PydanticCustomError

from ratchet.errors import suggest


class Mark(Enum):
    HOW_TO_RUN = auto()
    """May change between attempts at one run. Every other setting shapes results."""
    LOCATION = auto()
    """A path, relative to the recipe. A resume compares what is there, not the path."""
    OR_BUILT_IN = auto()
    """Beside `LOCATION`: the value is `file.py:Class`, or else a name and no path."""
    NEEDED_BY_LOOP = auto()
    """Optional only for the single-stage commands."""


HOW_TO_RUN, LOCATION, OR_BUILT_IN, NEEDED_BY_LOOP = Mark

Texts = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Switch = BeforeValidator(lambda value: {"true": {}, "false": None}.get(str(value).lower(), value))
"""For an optional section, which `true` gives with its defaults."""
Share = Annotated[float, Field(ge=0, le=1)]


def _typed(value: JsonValue) -> JsonValue:
    if isinstance(value, dict):
        return {name: _typed(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    is_literal = isinstance(value, str) and re.fullmatch(r"(?i)true|false|-?(0|[1-9][0-9]*)(\.[0-9]+)?", value)
    return json.loads(str(value).lower()) if is_literal else value


Arguments = Annotated[dict[str, JsonValue], AfterValidator(_typed)]
"""Keywords for another library. No declared type reads them, and the text `false` would count as true."""


class Unquoted(str):
    """A scalar that stood in YAML without quotes."""


def _as_written(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_written(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_as_written, value))
    if not isinstance(value, Unquoted):
        return value
    if re.fullmatch(r"(?i)true|false|-?(0|[1-9][0-9]*)", value):
        return json.loads(value.lower())
    is_float = re.fullmatch(r"(?i)-?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?", value)
    return float(value) if is_float else str(value)


Keywords = Annotated[dict[str, JsonValue], BeforeValidator(_as_written)]
"""For a user's own code. In YAML, `1e-3` is a number and `"42"` is text. Values from Python stay as they are."""


def is_code(given: str) -> bool:
    return bool(re.fullmatch(r".+\.py:\w+", given))


def one_of_or_class(names: Any) -> BeforeValidator:
    """One error for a setting that takes the names of a `Literal` or a `Function`, where pydantic would give two."""

    def check(given: Any) -> Any:
        if given in get_args(names) or (isinstance(given, str) and is_code(given)):
            return str(given)
        hint = suggest(str(given), get_args(names))
        raise ValueError(f"there is no '{given}'. {hint} A class of your own is written as 'file.py:Class'")

    return BeforeValidator(check)


def _names_a_function(given: str) -> str:
    if not is_code(given):
        raise ValueError(f"write the function as 'file.py:name', not '{given}'")
    return given


Function = Annotated[str, AfterValidator(_names_a_function)]


def file_of(location: str) -> str:
    """A location without the name of the function that it may end in."""
    return re.sub(r"(?<=\.py):\w+$", "", location)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if given is None:  # a heading with nothing under it
            return {}
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                context = {"key": str(key), "hint": suggest(str(key), cls.model_fields)}
                raise PydanticCustomError("unknown_key", "is not a setting. {hint}", context)
        return given

    def walk(self, prefix: str = "") -> Iterator[tuple[str, "Section", str, FieldInfo]]:
        """Every setting at any depth, as (dotted key, its section, its name there, its declaration)."""
        for name, declared in type(self).model_fields.items():
            yield prefix + name, self, name, declared
            value = getattr(self, name)
            if isinstance(value, Section):
                yield from value.walk(f"{prefix}{name}.")
            for index, item in enumerate(value if isinstance(value, list) else ()):
                if isinstance(item, Section):
                    yield from item.walk(f"{prefix}{name}.{index}.")


def sections_in(annotation: Any) -> list[type[Section]]:
    """The section classes that a setting's type allows, through lists and unions."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    return [section for argument in get_args(annotation) for section in sections_in(argument)]
