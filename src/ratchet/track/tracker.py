"""What a tracker is given, and what it does."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from ratchet.store.entries import Ending
from ratchet.store.objects import Store


@dataclass(frozen=True)
class Point:
    axis: Literal["iteration", "step"]
    x: int
    time: float
    """The journal's, so that a point is the same whenever it is sent."""
    values: dict[str, float]


@dataclass(frozen=True)
class TrackedRun:
    id: str
    """The same for every attempt at a run, and another for a later run of the same name."""
    name: str
    recipe: dict[str, Any]
    folder: Store


class Tracker(Protocol):
    """Made from a `TrackedRun`, whose counterpart it finds or creates. Any call may raise, or hang."""

    def received(self) -> int:
        """How many of the run's points it had when it was made."""

    def send(self, first: int, points: Sequence[Point]) -> None:
        """`first` is the number of points before these."""

    def close(self, ending: Ending) -> None:
        """Returns when all that was sent is safe."""
