"""The settings of evaluation and the gate."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from ratchet.recipe.base import HOW_TO_RUN, Section
from ratchet.recipe.rewards import AnyReward, check_cascades
from ratchet.recipe.sources import Source, give_names

HELD_OUT = "evaluate.held_out"
"""Where the key of a source would stand, for the prompts that are held out of a training source."""


class Guard(Section):
    """A held-out source that must not get worse, whatever is gained elsewhere."""

    source: str
    """Its name."""
    max_drop: Annotated[float, Field(ge=0)]
    """A candidate is rejected if its mean reward there is below the starting model's by more than this."""

    @property
    def name(self) -> str:
        return self.source


class Evaluate(Section):
    """How checkpoints are measured, and which of them are kept."""

    sources: list[Source] = []
    """Held-out prompts that the gate decides on. With none, some of each training source's are held out."""
    hold_out: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """With no `sources`, the share of each training source's prompts to hold out."""
    hold_out_at_most: PositiveInt = 500
    """With no `sources`, the most prompts to hold out of one training source."""
    test: list[Source] = []
    """Prompts that no decision depends on, scored only for the starting and the best model."""
    rewards: list[AnyReward] | None = None
    """Defaults to `score.rewards`."""
    gate: Literal["not_worse", "improve", "off", "proven"] = "not_worse"
    """`proven` makes a candidate the best only if a sequential test shows that it is better, and rejects one that it
    shows to be worse. Under the others any lead makes a new best: `not_worse` rejects a candidate that a paired 95%
    interval shows to be worse, `improve` rejects all but a new best, and `off` rejects none."""
    risk: Annotated[float, Field(gt=0, le=0.5)] = 0.05
    """The chance, over the whole run, of ever calling a model proven that is no better."""
    guards: list[Guard] = []
    """They hold under every gate."""
    patience: Annotated[PositiveInt | None, HOW_TO_RUN] = None
    """Stop after this many checkpoints in a row that are no new best, and do not have the highest mean so far."""
    n: PositiveInt | None = None
    """Responses for each prompt. Defaults to the largest of `pass_at`, else 1."""
    temperature: Annotated[float, Field(ge=0)] | None = None
    """Defaults to greedy for one response, and to `generate.temperature` for several."""
    max_new_tokens: PositiveInt | None = None
    """Defaults to `generate.max_new_tokens`."""
    pass_at: list[PositiveInt] = []
    """For each k here, report the chance that one of k responses passes."""
    majority: bool = False
    """Report how often the commonest final answer passes."""
    pass_reward: float = 1.0
    """The reward at which a response passes, or counts as right in the shares of groups."""

    @property
    def answers(self) -> int:
        return self.n or max(self.pass_at, default=1)

    @model_validator(mode="after")
    def _name_and_check(self) -> Self:
        for named in (self.sources, self.test, self.rewards or []):
            give_names(named)
        check_cascades(self.rewards or [])
        if len({guard.source for guard in self.guards}) < len(self.guards):
            raise ValueError("two guards name the same source; keep one")
        if max(self.pass_at, default=1) > self.answers:
            raise ValueError(f"pass@{max(self.pass_at)} needs at least that many responses; raise n")
        if self.majority and self.answers < 2:
            raise ValueError("a majority vote needs several responses; set n")
        return self
