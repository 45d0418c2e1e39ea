"""The settings of each kind of reward."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ratchet.recipe.base import HOW_TO_RUN, LOCATION, Function, Section, Texts

Timeout = Annotated[float, Field(gt=0), HOW_TO_RUN]


class BaseReward(Section):
    kind: str
    name: str = ""
    """Its key in the `rewards` column. Defaults to the kind."""
    weight: float = 1.0
    """A sample's reward is the sum of weight times score."""
    sources: Texts | None = None
    """Names of the sources, for training or evaluation, that it applies to. Defaults to all."""

    def applies_to(self, source: str) -> bool:
        return self.sources is None or source in self.sources

    @property
    def needs_answer(self) -> bool:
        return False

    @property
    def local_model(self) -> str | None:
        """A model that runs on this machine: it is fetched and fingerprinted, and takes its turn on the GPUs."""
        return None


class MathReward(BaseReward):
    """1 if the final answer equals the reference, else 0. A cut-off answer scores 0."""

    kind: Literal["math"]
    timeout: Timeout = 10
    """Seconds for one answer, after which it is unscored."""

    @property
    def needs_answer(self) -> bool:
        return True


class RegexReward(BaseReward):
    """1 if the response holds a match, else 0. A cut-off answer scores 0."""

    kind: Literal["regex"]
    pattern: str
    """A Python regular expression, searched for anywhere in the response."""
    equals_answer: bool = False
    """Also require that the last match (its first group, if it has one) is the reference answer."""
    timeout: Timeout = 10
    """Seconds for one answer, after which it is unscored."""

    @property
    def needs_answer(self) -> bool:
        return self.equals_answer

    @model_validator(mode="after")
    def _compiles(self) -> Self:
        try:
            re.compile(self.pattern)
        except re.error as error:
            raise ValueError(f"the pattern is not a regular expression: {error}") from None
        return self


class PythonReward(BaseReward):
    """What a function of yours returns."""

    kind: Literal["python"]
    function: Annotated[Function, LOCATION]
    """`file.py:name`."""
    timeout: Timeout = 60
    """Seconds for one answer, after which it is unscored."""


class ModelReward(BaseReward):
    """The output of a sequence-classification model."""

    kind: Literal["model"]
    model: Annotated[str, LOCATION]
    """A Hugging Face hub name, or a folder."""
    label: str | None = None
    """For a model with several labels, the one whose probability is the score."""
    reads: Literal["conversation", "response"] = "conversation"
    """Whether the model sees the prompt and the response, or the response alone."""
    batch_tokens: Annotated[int, Field(ge=1), HOW_TO_RUN] = 4096
    """Tokens in one forward pass, padding included."""

    @property
    def local_model(self) -> str | None:
        return self.model


AnyReward = Annotated[MathReward | RegexReward | PythonReward | ModelReward, Field(discriminator="kind")]
