"""What torch finds on a machine, as data that a process without torch can read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    torch: str
    device: str
    precision: str
    gpus: list[str]
    """The name of each."""
    gpu_bytes: int
    """Of the smallest."""
    cores: int
    peak_flops: float
    """Of a large matrix product in `precision`, on one GPU or on all cores."""
    vllm: str | None
    """Its program, if there is one."""


@dataclass(frozen=True)
class Device:
    """Where a recipe's models compute on this machine."""

    kind: str
    value_bytes: int
    """Of a number in its precision."""
    gpu_bytes: int = 0
    """Of the smallest GPU."""


@dataclass(frozen=True)
class Shape:
    """The sizes of a model. Weights are counted in parameters, and widths in numbers for each token."""

    parameters: int
    layers: int
    in_a_layer: int
    in_vision: int
    vocabulary: int
    """0 for a model that gives a score."""
    hidden: int
    queries: int
    keys: int
    feed_forward: int
    """Of all the experts that a token meets."""
    normalizes_heads: bool
    context: int
    linears: dict[str, tuple[int, int]]
    """By name, the inputs and outputs of those that can take an adapter."""
    is_bfloat16: bool
    """As it is stored."""
    other_bytes: int
    """Of the files that are no weights."""
