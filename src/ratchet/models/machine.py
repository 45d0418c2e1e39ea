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
