"""The protocol between a judge and the model that writes its verdicts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Ask:
    """A user's message, and one seed for each reply wanted."""

    text: str
    seeds: list[int]


@dataclass(frozen=True)
class Reply:
    text: str = ""
    cut_off: bool = False
    failure: str | None = None
    """Why this message can get no reply, as `reason: detail`. A fault that may pass is raised instead."""


class Respondent(Protocol):
    def prepare(self, weights: bool) -> None: ...

    def park(self) -> None: ...

    def reply(self, asks: Sequence[Ask]) -> Iterator[list[Reply]]:
        """For each message in order, its replies in the order of its seeds."""
