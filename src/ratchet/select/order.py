"""A user's function that decides which useful groups are trained on first."""

import math
from collections.abc import Sequence
from itertools import groupby

from ratchet.errors import InputError
from ratchet.functions import UserFunction
from ratchet.records import Sample


class Order:
    def __init__(self, location: str) -> None:
        self._location = location
        self._function = UserFunction(location, ["age", "rewards", "responses", "prompt", "row"])

    def priorities(self, samples: Sequence[Sample], iteration: int) -> dict[tuple[int, int], float]:
        """By each group's iteration and draw."""
        groups = groupby(samples, key=lambda sample: (sample.iteration, sample.draw))
        return {key: self._priority(list(group), iteration) for key, group in groups}

    def _priority(self, group: list[Sample], iteration: int) -> float:
        offered = {
            "age": iteration - group[0].iteration,
            "rewards": [sample.reward for sample in group],
            "responses": [sample.response for sample in group],
            "prompt": group[0].question,
            "row": group[0].row,
        }
        try:
            priority = float(self._function.call(**{name: offered[name] for name in self._function.keywords}))
            if math.isnan(priority):
                raise ValueError("it returned NaN")
        except Exception as error:
            cause = self._function.describe(error)
            raise InputError(f"{self._location} gave no number for {group[0].prompt_id}: {cause}.") from None
        return priority
