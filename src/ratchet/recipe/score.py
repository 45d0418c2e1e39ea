"""The `score` section."""

from typing import Annotated, Self

from pydantic import model_validator

from ratchet.recipe.base import HOW_TO_RUN, NEEDED_BY_LOOP, Section, Share
from ratchet.recipe.rewards import AnyReward, check_cascades
from ratchet.recipe.sources import give_names


class Score(Section):
    """How responses are scored."""

    rewards: Annotated[list[AnyReward], NEEDED_BY_LOOP] = []
    """The rewards whose weighted sum scores a response. Optional under `generate.by: data`."""
    normalize: bool = False
    """Before selection, shift and scale an iteration's rewards to a mean of 0 and a standard deviation of 1."""
    max_unscored: Annotated[Share, HOW_TO_RUN] = 0.5
    """The stage fails if a larger share of responses cannot be scored."""

    @model_validator(mode="after")
    def _name_rewards(self) -> Self:
        give_names(self.rewards)
        check_cascades(self.rewards)
        return self
