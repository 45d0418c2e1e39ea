"""Collects the workers' calls as they end, for the journal's next entry to carry."""

import threading

from ratchet.recipe.hardware import Role
from ratchet.store.entries import Span

SHORTEST_GAP = 0.01
"""Seconds. Calls of one kind that follow each other more closely are kept as one, so that entries stay small."""


class BusyLog:
    """Any thread may add and take."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._spans: dict[tuple[Role, str], list[list[float]]] = {}

    def add(self, role: Role, call: str, start: float, end: float) -> None:
        with self._lock:
            spans = self._spans.setdefault((role, call), [])
            if spans and spans[-1][0] <= start < spans[-1][1] + SHORTEST_GAP:
                spans[-1][1] = max(spans[-1][1], end)
            else:
                spans.append([start, end])

    def take(self) -> list[Span]:
        """Those since the last time, to the millisecond."""
        with self._lock:
            taken, self._spans = self._spans, {}
        spans = (Span(*kind, round(start, 3), round(end, 3)) for kind, each in taken.items() for start, end in each)
        return [span for span in spans if span.end > span.start]
