"""The settings of what is trained on."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from ratchet.recipe.base import HOW_TO_RUN, LOCATION, OR_BUILT_IN, Function, Keywords, Section, Share, one_of_or_class
from ratchet.recipe.sources import Source, give_names

MethodName = Literal["best_of_n", "conditional", "pairs", "groups", "rloo"]


class Refill(Section):
    """`select.refill` draws more prompts until enough groups teach something. Surplus groups wait in a buffer."""

    groups: PositiveInt
    """Useful groups to train on in each iteration. Prompts are drawn in waves of `data.prompts_per_iteration`."""
    max_prompts: PositiveInt | None = None
    """After this many prompts an iteration trains on what it has. Defaults to eight times `groups`."""
    max_age: NonNegativeInt = 2
    """Iterations that a group may wait. 0 keeps no buffer."""
    order: Annotated[Function | None, LOCATION, HOW_TO_RUN] = None
    """`file.py:name` of a function that gives a group's priority. Defaults to the oldest first."""

    @property
    def budget(self) -> int:
        return self.max_prompts or 8 * self.groups

    @model_validator(mode="after")
    def _budget_can_fill_a_batch(self) -> Self:
        if self.budget < self.groups:
            raise ValueError(f"{self.budget} prompts cannot give {self.groups} groups; raise max_prompts")
        return self


class Select(Section):
    """Which responses are trained on."""

    method: Annotated[MethodName | Function, one_of_or_class(MethodName), LOCATION, OR_BUILT_IN] = "best_of_n"
    """`best_of_n` keeps each prompt's best responses, `conditional` all with their reward in the prompt, `pairs` better
    against worse, `groups` all with GRPO's advantage, and `rloo` all with the leave-one-out advantage.
    `file.py:Class` is [a selector of your own](extending.md)."""
    method_args: Keywords = {}
    """Keyword arguments for the class of a selector of your own."""
    min_reward: float | None = None
    """`best_of_n` keeps, and `pairs` chooses, only responses with at least this reward."""
    keep_cut_off: bool = False
    """Let a response that hit `generate.max_new_tokens` be imitated, or be the chosen one of a pair."""
    max_cut_off: Share = 0.9
    """An iteration trains nothing if a larger share of its responses is cut off, unless `keep_cut_off` is set."""
    top_k: PositiveInt = 1
    """For `best_of_n`: responses to keep for each prompt. The earlier one wins a tie."""
    keep_duplicates: bool = False
    """For `best_of_n`: keep a response whose text repeats a better or earlier one to the same prompt."""
    reward_template: str = "{prompt} <rm_score>: {reward}"
    """For `conditional`: what the last user turn becomes. The reward has two decimals."""
    target_reward: float = 1.0
    """For `conditional`: the reward that trained weights are asked for, in sampling and evaluation."""
    pairing: Literal["best_worst", "random", "all"] = "best_worst"
    """For `pairs`: the best response against the worst, a random right one against a random wrong one, or every right
    one against every wrong one. Right is at least `min_reward`, or without it above the group's mean."""
    min_margin: Annotated[float, Field(ge=0)] = 0.0
    """For `pairs`: the least difference in reward. Equal rewards never make a pair."""
    scale_advantages: bool = True
    """For `groups`: divide a response's distance from its group's mean by the group's standard deviation."""
    accumulate: bool = False
    """Train on the examples of all earlier iterations too."""
    fixed: list[Source] = []
    """Examples to mix into every iteration: `prompt` and `response`, or for `dpo` `prompt`, `chosen` and `rejected`."""
    fixed_per_iteration: PositiveInt | None = None
    """Rows of `fixed` in each iteration. Defaults to `data.prompts_per_iteration`."""
    refill: Refill | None = None
    """Replace groups that teach nothing with fresh draws."""

    @model_validator(mode="after")
    def _name_and_check(self) -> Self:
        give_names(self.fixed)
        if "{prompt}" not in self.reward_template or "{reward}" not in self.reward_template:
            raise ValueError("the reward_template should hold {prompt} and {reward}")
        return self
