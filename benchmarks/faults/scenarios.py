"""What is run, and which faults each run meets."""

from dataclasses import dataclass, field

SNAPSHOTS = ["train.snapshot_minutes=0", "train.batch_size=8"]
RECIPES = {
    "offline": ["iterations=12", *SNAPSHOTS],
    "online": [
        "iterations=15",
        "checkpoint_every=3",
        "select={method: groups, refill: {groups: 6}}",
        "train={loss: grpo, grpo: {kl_weight: 0.01}, learning_rate: 1e-4, batch_size: 8, snapshot_minutes: 0}",
    ],
    "ahead": [
        "iterations=6",
        "checkpoint_every=3",
        "generate.ahead=1",
        "select={method: groups}",
        "train={loss: grpo, learning_rate: 1e-4, batch_size: 16, snapshot_minutes: 0}",
    ],
    "ranks": ["iterations=4", "train.backend=fsdp", "train.processes=2", *SNAPSHOTS],
    "vllm": ["iterations=4", "generate.engine=vllm", "generate.vllm.concurrency=4", *SNAPSHOTS],
    "short": ["iterations=4", *SNAPSHOTS],
}
NO_SERVER = "Cannot reach the Prefect server|The Prefect server does not answer"


@dataclass(frozen=True)
class Scenario:
    name: str
    recipe: str
    faults: dict[str, int] = field(default_factory=dict)
    """How many of each fault in `injuries.FAULTS`."""
    on_s3: bool = False
    stage: str | None = None
    """Where they all strike. By default the stages take turns."""
    own_server: bool = False
    """It starts a Prefect server for itself, as it does for a user who has none."""
    writers: int = 1
    """How many are started together, each time that the run is started."""
    errors: str | None = None
    """What a process may end with. By default every fault but a kill of the flow must be ridden out."""


def _kills(flow: int = 0, trainer: int = 0, reward: int = 0, prefect: int = 0, vllm: int = 0) -> dict[str, int]:
    return {f"kill {victim}": count for victim, count in locals().items() if count}


SCENARIOS = [
    Scenario("kills-offline-disk", "offline", _kills(flow=8, trainer=8, reward=14, prefect=1), errors=NO_SERVER),
    Scenario(
        "kills-online-s3", "online", _kills(flow=9, trainer=8, reward=10, prefect=2), on_s3=True, errors=NO_SERVER
    ),
    Scenario("kills-offline-s3", "offline", _kills(flow=6, trainer=6, reward=15), on_s3=True),
    # Its sampler is a worker of its own, which cannot be told from the trainer, so "trainer" is either.
    Scenario("kills-ahead", "ahead", _kills(flow=2, trainer=3, reward=1)),
    Scenario("kills-ranks", "ranks", _kills(flow=1, trainer=3, reward=2), on_s3=True),
    Scenario("kills-vllm", "vllm", _kills(flow=1, trainer=1, reward=2, vllm=2)),
    Scenario("kills-own-prefect", "short", _kills(prefect=1), own_server=True),
    Scenario("s3-checkpoints", "short", {"s3 unreachable": 1, "s3 503": 1}, on_s3=True, stage="checkpoint"),
    Scenario("s3-anywhere", "offline", {"s3 unreachable": 1, "s3 503": 1, "s3 slow": 1}, on_s3=True),
    Scenario("full-disk", "short", {"fill scratch": 2}, errors="disk is full"),
    Scenario("full-disk-s3", "short", {"fill scratch": 1}, on_s3=True, own_server=True, errors="disk is full"),
    Scenario("frozen", "short", {"freeze trainer": 2, "freeze reward": 1}),
    Scenario("frozen-rank", "ranks", {"freeze trainer": 1}, stage="train"),
    Scenario("frozen-vllm", "vllm", {"freeze vllm": 1}, stage="generate"),
    Scenario("two-writers-disk", "short", writers=2, errors="taken over|is being written"),
    Scenario("two-writers-s3", "short", on_s3=True, writers=2, errors="taken over|is being written"),
]
