"""What a loss is given, and what it declares."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from pydantic import BaseModel, StrictBool

from ratchet.errors import InputError
from ratchet.recipe.train import Train, TrainsOn
from ratchet.records import Example

if TYPE_CHECKING:
    from torch import Tensor


class Needs(BaseModel, from_attributes=True, frozen=True):
    """The declarations of a `Loss`, which explains them, as data that can leave the process that imported it."""

    trains_on: TrainsOn
    needs_reference: StrictBool
    needs_sampler_logprobs: StrictBool
    trains_reward_model: StrictBool
    needs_teacher: StrictBool
    reads: tuple[str, ...]


@dataclass(frozen=True)
class Response:
    """A response after the forward pass. Each tensor has one element for each of its tokens."""

    example: Example
    needs: Needs
    logprobs: "Tensor"
    _entropy: "Tensor"
    _score: "Tensor | None" = None

    @property
    def token_ids(self) -> list[int]:
        return self.example.token_ids

    @property
    def entropy(self) -> "Tensor":
        # Of a pair that is split over micro-batches, only the log-probs are known on both sides.
        _require(self.needs.trains_on != "pairs", "entropy", "train on responses or advantages")
        return self._entropy

    @property
    def score(self) -> "Tensor":
        """A reward model's one number for the whole conversation. It has no log-probs."""
        _require(self.needs.trains_reward_model, "score", "set trains_reward_model = True")
        assert self._score is not None
        return self._score

    @property
    def advantage(self) -> float:
        _require(self.needs.trains_on == "advantages", "advantage", 'set trains_on = "advantages"')
        return self.example.advantage

    @cached_property
    def old_logprobs(self) -> "Tensor":
        """Under the weights that the iteration's training began with."""
        _require(self.needs.trains_on == "advantages", "old_logprobs", 'set trains_on = "advantages"')
        old = self.example.old_logprobs
        return self.logprobs.detach() if old is None else self.logprobs.new_tensor(old)

    @cached_property
    def ratio(self) -> "Tensor":
        """p / p_old."""
        _require(self.needs.trains_on == "advantages", "ratio", 'set trains_on = "advantages"')
        return (self.logprobs - self.old_logprobs).exp()

    @cached_property
    def reference_logprobs(self) -> "Tensor":
        _require(self.needs.needs_reference, "reference_logprobs", "set needs_reference = True")
        return self.logprobs.new_tensor(self.example.reference_logprobs)

    @cached_property
    def teacher_logprobs(self) -> "Tensor":
        """At temperature 1."""
        _require(self.needs.needs_teacher, "teacher_logprobs", "set needs_teacher = True")
        return self.logprobs.new_tensor(self.example.teacher_logprobs)

    @cached_property
    def sampler_logprobs(self) -> "Tensor | None":
        """None for a response that was not sampled, such as a row of `select.fixed`."""
        sampled = self.example.sampler_logprobs
        return None if sampled is None else self.logprobs.new_tensor(sampled)


@dataclass(frozen=True)
class Batch:
    """A whole optimizer step, over all ranks. Dividing by its counts makes a loss independent of how it is split."""

    step: int
    size: int
    """Responses, or pairs."""
    tokens: int
    """In its responses; of a pair, in the chosen one."""
    max_new_tokens: int
    metrics: list[tuple[str, "Tensor"]] = field(default_factory=list)
    lags: bool = False
    """Whether older weights sampled it, under `generate.ahead`."""

    def log(self, name: str, values: "Tensor") -> None:
        """The step records the mean of all the elements that are logged under this name."""
        self.metrics.append((name, values))


class Loss(ABC):
    """The base class of a loss. It must keep no state, since each rank sees only some of a batch."""

    trains_on: str = "responses"
    """`responses`, `pairs` or `advantages`. With advantages, log-probs are taken at the sampling temperature."""
    trains_reward_model: bool = False
    """Whether the model gets a head that scores a conversation, in place of the one that writes. It needs pairs."""
    reads: tuple[str, ...] = ()
    """The recipe's keys that it uses, of those that only some losses do."""
    settings: Train
    """The recipe's `train` section, which is set after `__init__`."""

    @cached_property
    def needs_reference(self) -> bool:
        """Whether it uses `reference_logprobs`."""
        return False

    @cached_property
    def needs_sampler_logprobs(self) -> bool:
        """Whether `sampler_logprobs` must be those that the tokens were really drawn with."""
        return False

    @cached_property
    def needs_teacher(self) -> bool:
        """Whether it uses `teacher_logprobs`. Every response is then trained on, whatever the selector says of it."""
        return False

    @abstractmethod
    def compute(self, responses: Sequence[Response], batch: Batch) -> "Tensor":
        """Return the contribution to the batch loss of one response, or of a pair as (chosen, rejected)."""


def _require(is_declared: bool, name: str, remedy: str) -> None:
    if not is_declared:
        raise InputError(f"a loss that uses a response's {name} must {remedy}")
