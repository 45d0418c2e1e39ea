"""The settings of a Ray cluster."""

import re
from pathlib import PurePosixPath
from typing import Annotated

from pydantic import Field, PositiveInt, field_validator

from ratchet.recipe.base import HOW_TO_RUN, Section, Texts
from ratchet.recipe.hardware import Variable


class Ray(Section):
    """Runs the workers on a Ray cluster."""

    address: Annotated[str | None, HOW_TO_RUN] = None
    """`auto` or the head's `host:port`; the run starts on one of the cluster's nodes. Without an address, all workers
    run on this machine."""
    gpus: Annotated[PositiveInt | None, HOW_TO_RUN] = None
    """How many GPUs the roles are laid out on. Defaults to all that the cluster has, so set it on one that is shared,
    or that grows on demand."""
    samplers: Annotated[PositiveInt, HOW_TO_RUN] = 1
    """Copies of the `transformers` engine. For vLLM, set `generate.vllm.replicas`."""
    wait_minutes: Annotated[float, Field(gt=0), HOW_TO_RUN] = 15
    """How long to wait for room in the cluster, at the start and after a node is lost."""
    reward_files: Annotated[Texts, HOW_TO_RUN] = []
    """Patterns, such as `data/*.json`, for files that your own code, such as a reward or a tool, reads from its folder.
    Modules and packages there reach the nodes anyway."""
    variables: Annotated[list[Variable], HOW_TO_RUN] = []
    """Names of environment variables that the workers get from this machine, besides the store's and endpoints'."""

    @field_validator("address")
    @classmethod
    def _joins_a_cluster(cls, address: str | None) -> str | None:
        found = re.fullmatch(r"auto|([\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", address or "auto")
        if not found or int(found[2] or 0) > 65535:
            raise ValueError("write auto, or the head's host:port, as in 10.0.0.1:6379. Ray Client is not supported")
        return address

    @field_validator("reward_files")
    @classmethod
    def _stay_beside_the_reward(cls, patterns: list[str]) -> list[str]:
        for pattern in map(PurePosixPath, patterns):
            if pattern.is_absolute() or ".." in pattern.parts or not pattern.parts:
                raise ValueError(f"'{pattern}' should name files within the folder of the reward's file")
        return patterns
