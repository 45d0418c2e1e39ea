"""The protocol between whatever samples tokens and the stages that need answers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from ratchet.recipe.generate import Sampling
from ratchet.records import FinishReason

if TYPE_CHECKING:
    from ratchet.models.chat import Rendered
    from ratchet.models.locate import ModelFolder


@dataclass(frozen=True)
class Request:
    """A prompt, and one seed for each answer wanted."""

    token_ids: list[int]
    seeds: list[int]
    with_images: "Rendered | None" = None
    """The prompt that the ids came from, if it has images."""
    max_tokens: int | None = None
    """In place of `max_new_tokens`."""


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    """Up to and including the end token, or the token that completed a stop text."""
    logprobs: list[float] | None
    """After temperature and over the whole vocabulary. Greedy decoding reports them at temperature 1. None if
    the engine could only give numbers that mean something else."""
    finish_reason: FinishReason


class Engine(Protocol):
    def load(self, weights: "ModelFolder") -> None:
        """Answer from these weights from now on."""

    def park(self) -> None:
        """Leave the GPU to another role."""

    def unpark(self) -> None: ...

    def close(self) -> None: ...

    def complete(self, shards: Iterable[Sequence[Request]], sampling: Sampling) -> Iterator[list[list[Completion]]]:
        """For each shard in order, each request's completions in the order of its seeds.

        An engine may work ahead, but one shard's results never depend on another's.
        """
