"""The `length` reward."""

import re

from ratchet.errors import InputError
from ratchet.recipe.rewards import LengthReward
from ratchet.records import Sample
from ratchet.score.reward import Reward, Score


class LengthPenalty(Reward):
    def __init__(self, settings: LengthReward) -> None:
        self._settings = settings

    def score_one(self, sample: Sample) -> Score:
        start, limit = self._settings.start, self._settings.limit
        return Score((start - min(max(self._tokens(sample), start), limit)) / (limit - start))

    def _tokens(self, sample: Sample) -> int:
        if sample.token_ids is not None:
            return len(sample.token_ids)
        stated = str(sample.row.get("num_tokens")).strip()
        if not re.fullmatch(r"\d+(\.0)?", stated):
            raise InputError(
                f"The reward '{self._settings.name}' counts tokens, and row {sample.draw + 1} has neither token ids "
                "nor a whole number in a 'num_tokens' column. Add that column, as `ratchet generate` does."
            )
        return int(float(stated))
