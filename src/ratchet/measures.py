"""How a model did on held-out data, and which of two figures is better."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

Measure = Literal["reward", "loss", "accuracy"]
"""A run's held-out figure: of sampled responses, of the rows' own responses, or of the rows' pairs."""


@dataclass(frozen=True)
class Metrics:
    """How one model did on some held-out prompts."""

    prompts: int
    reward: float | None
    interval: tuple[float, float] | None
    finished: float
    length: float | None
    """None where nothing was sampled."""
    unscored: int
    pass_at: dict[str, float] = field(default_factory=dict)
    majority: float | None = None
    rewards: dict[str, float] = field(default_factory=dict)
    """The mean of each named score."""
    loss: float | None = None
    accuracy: float | None = None
    """A run has one of these three. `interval` is of that one."""


@dataclass(frozen=True)
class Evaluation(Metrics):
    sources: dict[str, Metrics] = field(default_factory=dict)


class Measured(Protocol):
    """`Metrics`, or one sample."""

    @property
    def reward(self) -> float | None: ...
    @property
    def loss(self) -> float | None: ...
    @property
    def accuracy(self) -> float | None: ...


def merit(reward: float | None, loss: float | None, accuracy: float | None) -> float | None:
    """Whichever figure there is, signed so that higher is better."""
    return -loss if loss is not None else reward if accuracy is None else accuracy


def merit_of(measured: Measured) -> float | None:
    return merit(measured.reward, measured.loss, measured.accuracy)
