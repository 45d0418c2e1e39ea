"""Which GPUs each role gets. The flow's process has no torch, so it counts them as the driver's tools do."""

import os
import shutil
import subprocess
from collections.abc import Collection
from dataclasses import dataclass, field

import psutil

from ratchet.errors import InputError
from ratchet.recipe import Recipe
from ratchet.recipe.hardware import Role

ROLES: tuple[Role, ...] = ("sampler", "trainer", "scorer", "teacher")


@dataclass(frozen=True)
class GpuAssignment:
    gpus: dict[Role, list[str]]
    """As CUDA_VISIBLE_DEVICES names them. Empty for a role that uses none."""
    ranks: int
    replicas: int
    threads: dict[Role, int] = field(default_factory=dict)
    """Of the roles that compute on the same CPU at the same time."""

    def environment(self, role: Role) -> dict[str, str]:
        if role in self.threads:
            return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(self.threads[role]))
        return {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus[role])} if self.gpus[role] else {}

    def shares(self, role: Role) -> list[list[str]]:
        """The GPUs of each rank of the trainer, of each replica of the sampler, or of another role as a whole."""
        count, gpus = {"trainer": self.ranks, "sampler": self.replicas}.get(role, 1), self.gpus[role]
        each = len(gpus) // count
        return [gpus[index * each :][:each] for index in range(count)]

    def blocks(self) -> list[list[str]]:
        """The sets of GPUs that must each be in one machine, because a process uses them together."""
        blocks: list[set[str]] = []
        for share in (set(share) for role in self.gpus for share in self.shares(role) if share):
            joined = share.union(*(block for block in blocks if block & share))
            blocks = [*(block for block in blocks if not block & share), joined]
        return [sorted(block) for block in blocks]

    def overlap(self, one: Role, other: Role) -> bool:
        return one != other and bool(set(self.gpus[one]) & set(self.gpus[other]))

    def sharing_with(self, role: Role) -> list[Role]:
        """The roles that take turns with it."""
        return [other for other in self.gpus if self.overlap(role, other)]


def visible_gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout
    count = sum(line.startswith("GPU ") for line in listing.splitlines())
    named = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    return [name.strip() for name in named.split(",") if count and name.strip() not in ("", "-1")]


def _split_threads(replicas: int) -> dict[Role, int]:
    """Each would otherwise take a thread for every core, and wait for those that the other has pushed aside."""
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    if (given := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        cores = int(given)
    return {"sampler": max(cores // 2 // replicas, 1), "trainer": max(cores - cores // 2, 1)}


def assign_gpus(recipe: Recipe, roles: Collection[Role], visible: list[str]) -> GpuAssignment:
    asked, vllm = recipe.gpus, recipe.generate.vllm
    embedded = recipe.generate.engine == "transformers"
    managed = not embedded and not vllm.url
    copies = recipe.ray.samplers if embedded and recipe.ray.address else 1
    runs_ahead = {"sampler", "trainer"} <= set(roles) and bool(recipe.generate.lag)
    if recipe.device in ("cpu", "mps") or not visible:
        replicas = (vllm.replicas or 1) if managed else copies
        threads = _split_threads(replicas) if runs_ahead and (embedded or managed) else {}
        return GpuAssignment({role: [] for role in ROLES}, recipe.train.processes or 1, replicas, threads)
    everything = list(range(len(visible)))
    replicas = (vllm.replicas or max(len(asked.sampler or ()) // vllm.tensor_parallel_size, 1)) if managed else copies

    def take(role: Role, count: int, setting: str, *choices: list[int]) -> list[int]:
        if role not in roles or not count:
            return []
        named = getattr(asked, role)
        if named and max(named) >= len(visible):
            raise InputError(f"gpus.{role} names GPU {max(named)}, and only {len(visible)} are visible.")
        if named and len(set(named)) != count:
            raise InputError(f"gpus.{role} names {len(set(named))} GPUs, and {setting} needs {count}.")
        if count > len(visible):
            raise InputError(f"{setting} needs {count} GPUs, and only {len(visible)} are visible. Lower it.")
        return (
            list(dict.fromkeys(named or ()))
            or next(choice for choice in (*choices, everything) if len(choice) >= count)[:count]
        )

    def free(*taken: list[int] | None) -> list[int]:
        return [index for index in everything if not any(index in each for each in taken if each)]

    local = recipe.teacher if "teacher" in roles and recipe.teacher and not recipe.teacher.is_remote else None
    reserved = [*(asked.scorer or ()), *((local and asked.teacher) or ())]
    unclaimed = free(asked.sampler, reserved)
    ranks = 1 if recipe.train.backend == "single" else recipe.train.processes
    if runs_ahead and not (ranks or asked.trainer or asked.sampler):  # the sampler needs GPUs of its own
        ranks = max(len(unclaimed) - replicas * (vllm.tensor_parallel_size if managed else embedded), 0)
    ranks = ranks or len(asked.trainer or unclaimed or everything)
    trainer = take("trainer", ranks, "train.processes", unclaimed)
    if managed:
        setting = "generate.vllm.replicas times tensor_parallel_size"
        sampler = take("sampler", replicas * vllm.tensor_parallel_size, setting, free(trainer, reserved))
    else:
        preferred = trainer if recipe.train.backend == "single" and not runs_ahead else free(trainer, reserved)
        sampler = take("sampler", replicas * embedded, "the transformers engine", preferred)
    has_model = any(reward.needs_gpu for reward in (*recipe.score.rewards, *recipe.evaluation_rewards))
    spread = len(set(asked.scorer or ())) or 1
    scorer = take("scorer", spread * has_model, "a reward model", free(trainer, sampler, reserved), sampler[-1:])
    spread = (len(set(asked.teacher or ())) or 1) if local and local.engine == "vllm" else int(bool(local))
    teacher = take("teacher", spread, "a teacher on transformers", free(trainer, sampler, scorer), sampler[-1:])
    indices: dict[Role, list[int]] = {"trainer": trainer, "sampler": sampler, "scorer": scorer, "teacher": teacher}
    return GpuAssignment({role: [visible[index] for index in each] for role, each in indices.items()}, ranks, replicas)
