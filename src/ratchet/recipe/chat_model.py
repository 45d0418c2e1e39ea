"""What a judge's and a teacher's settings share."""

from collections.abc import Callable, Iterator

from pydantic import ValidationError, field_validator
from pydantic.fields import FieldInfo

from ratchet.recipe.base import Section
from ratchet.recipe.hardware import Endpoint


class ChatModel(Endpoint):
    def walk(self, prefix: str = "") -> Iterator[tuple[str, Section, str, FieldInfo]]:
        """An endpoint's name for a model is no path: it stays as it is written, and a resume compares it."""
        for key, section, name, declared in super().walk(prefix):
            is_a_name = name == "model" and self.is_remote
            yield key, section, name, FieldInfo.from_annotation(str) if is_a_name else declared

    @field_validator("temperature", mode="wrap", check_fields=False)
    @classmethod
    def _is_a_temperature(cls, given: object, validate: Callable[[object], object]) -> object:
        try:
            return validate(given)
        except ValidationError:  # which would complain once for each type
            raise ValueError(f"write a number of 0 or more, or omit, not {given!r}") from None
