"""A whole run's estimate, and a job's."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate

from ratchet.errors import InputError
from ratchet.estimate.disk import disk_of
from ratchet.estimate.roles import Holder, holders, trainer_memory
from ratchet.estimate.trainer import TrainerMemory
from ratchet.estimate.work import Facts, Work, work_of
from ratchet.history.measure import roles_of
from ratchet.recipe import Recipe
from ratchet.recipe.hardware import Role
from ratchet.recipe.weight_sync import direct_sync
from ratchet.runtime.gpus import GpuAssignment, assign_gpus
from ratchet.runtime.pool import trainer_samples
from ratchet.train.sizes import BUCKET_BYTES, PART_BYTES

CUDA_CONTEXT = 0.7e9
"""Of each process on a GPU, even a parked one."""
_FLOW = 0.4e9
"""With a temporary Prefect server."""
_PROCESS = {"reward": 0.08e9, "cpu": 0.3e9, "cuda": 1.5e9, "vllm": 3e9}
"""Host memory without tensors."""
_VLLM_CPU_CACHE = 3 * 2**30
_TOKEN_IN_MEMORY = 80
_UNUSED_ON_CPU = 1.1
"""glibc is told to keep freed memory, and cannot use all of it again."""


@dataclass(frozen=True)
class Estimate:
    gpu_bytes: dict[Role, int]
    """On each of a role's GPUs. A machine without any gets what they would need."""
    host_bytes: int
    scratch_bytes: int
    store_bytes: int
    """At the end."""
    store_peak_bytes: int


@dataclass(frozen=True)
class Demand:
    estimate: Estimate
    gpus: GpuAssignment
    is_one_worker: bool
    """Whether the trainer samples too."""
    vllm_bytes: dict[Role, list[float]]
    """The least that each of a role's servers can do with."""


def demand_of(recipe: Recipe, facts: Facts, visible: list[str]) -> Demand:
    """`visible` are this machine's GPUs."""
    on_cluster = bool(recipe.ray.address)
    work, roles, gpus = work_of(recipe, facts), roles_of(recipe), _assignment(recipe, visible)
    on_gpu = facts.device.kind == "cuda" or (on_cluster and recipe.device != "cpu")
    gpu_size = facts.device.value_bytes if facts.device.kind == "cuda" else 4 if recipe.precision == "float32" else 2
    size, is_one_worker = gpu_size if on_gpu else facts.device.value_bytes, trainer_samples(recipe, roles, gpus)

    def models(size: int, on_gpu: bool) -> tuple[TrainerMemory, list[Holder]]:
        trainer = trainer_memory(recipe, facts, work, gpus.ranks, size, on_gpu)
        return trainer, holders(recipe, facts, work, gpus, size, on_gpu)

    gpu_bytes, served = dict.fromkeys(roles, 0.0), dict[Role, list[float]]()
    if recipe.device not in ("cpu", "mps"):
        trainer, others = models(gpu_size, True)
        gpu_bytes["trainer"] = trainer.peak + CUDA_CONTEXT
        for each in others:
            beside = trainer.idle if each.role == "sampler" and is_one_worker else 0
            gpu_bytes[each.role] += each.peak + beside + CUDA_CONTEXT
            if each.role == "sampler" and direct_sync(recipe) == "ipc":  # its weights wake while the trainer is there
                sending = trainer.idle - trainer.offloaded + each.weights + 4 * min(BUCKET_BYTES, each.weights)
                gpu_bytes["trainer"] = max(gpu_bytes["trainer"], max(sending, each.weights) + CUDA_CONTEXT)
            served.setdefault(each.role, []).extend([each.peak + CUDA_CONTEXT] * each.is_vllm)
    trainer, others = models(size, on_gpu)
    tensors = _beside_gpus(trainer, others, gpus, is_one_worker) if on_gpu else _on_cpu(trainer, others, is_one_worker)
    host = tensors + _processes(recipe, work, trainer, others, is_one_worker)
    disk = disk_of(recipe, facts, work, trainer, "sampler" in roles and not is_one_worker)
    totals = (round(each) for each in (host, disk.scratch, disk.store, disk.store_peak))
    estimate = Estimate({role: round(each) for role, each in gpu_bytes.items()}, *totals)
    return Demand(estimate, gpus, is_one_worker, served)


def of_job(phases: Sequence[Estimate]) -> Estimate:
    """Phases take the machine one after another, and all stay in the store."""
    roles = dict.fromkeys(role for each in phases for role in each.gpu_bytes)
    before = list(accumulate((each.store_bytes for each in phases), initial=0))
    return Estimate(
        gpu_bytes={role: max(each.gpu_bytes.get(role, 0) for each in phases) for role in roles},
        host_bytes=max(each.host_bytes for each in phases),
        scratch_bytes=max(each.scratch_bytes for each in phases),
        store_bytes=before[-1],
        store_peak_bytes=max(stored + each.store_peak_bytes for stored, each in zip(before, phases, strict=False)),
    )


def _assignment(recipe: Recipe, visible: list[str]) -> GpuAssignment:
    """A cluster is not asked. It is taken to have as many GPUs as the settings call for."""
    if recipe.ray.address:
        vllm, named = recipe.generate.vllm, [index + 1 for _, each in recipe.gpus for index in each or ()]
        asked = (recipe.train.processes or 1, (vllm.replicas or 1) * vllm.tensor_parallel_size, recipe.ray.samplers)
        with suppress(InputError):  # it may have none, and then ignores what names them
            return assign_gpus(recipe, roles_of(recipe), list(map(str, range(recipe.ray.gpus or max(*asked, *named)))))
        visible = []
    return assign_gpus(recipe, roles_of(recipe), visible)


def _beside_gpus(trainer: TrainerMemory, others: list[Holder], gpus: GpuAssignment, is_one_worker: bool) -> float:
    """bfloat16 weights are read from a mapped file, and so count only once they have been on a GPU."""

    def takes_turns(role: Role) -> bool:
        apart = {"sampler", "trainer"} if is_one_worker and role == "trainer" else {role}
        return any(gpus.overlap(role, other) for other in gpus.gpus if other not in apart)

    ranks, whole = trainer.ranks, trainer.value_bytes * trainer.shape.parameters
    loading = ranks * whole * (trainer.value_bytes == 4)
    saving = max(whole, min(12 * trainer.trained, ranks * PART_BYTES))  # more of the state only where there is room
    waiting = ranks * trainer.idle * takes_turns("trainer")
    of_trainer = max(loading, waiting, ranks * trainer.offloaded + saving) + ranks * trainer.reference
    separate = (each for each in others if not (is_one_worker and each.role == "sampler"))
    return of_trainer + sum(each.processes * each.parked * takes_turns(each.role) for each in separate)


def _on_cpu(trainer: TrainerMemory, others: list[Holder], is_one_worker: bool) -> float:
    """A process keeps the most that it has ever held, so roles add up even though they take turns."""
    whole = trainer.value_bytes * trainer.shape.parameters
    sampling = [each.peak - each.weights for each in others if is_one_worker and each.role == "sampler"]
    # One process saves its own tensors. The first of several gathers the model, and an adapter is merged into a copy.
    saving = whole * ((trainer.ranks > 1) + bool(trainer.settings.lora))
    rank = max(trainer.peak + trainer.offloaded, whole, *(trainer.idle + each for each in sampling))
    of_trainer = (trainer.ranks - 1) * rank + max(rank, trainer.idle + saving) + trainer.ranks * trainer.reference
    separate = (each for each in others if not (is_one_worker and each.role == "sampler"))
    return _UNUSED_ON_CPU * of_trainer + sum(
        each.processes * (each.weights + _VLLM_CPU_CACHE if each.is_vllm else each.peak) for each in separate
    )


def _processes(recipe: Recipe, work: Work, trainer: TrainerMemory, others: list[Holder], is_one_worker: bool) -> float:
    worker = _PROCESS["cuda" if trainer.on_gpu else "cpu"]
    separate = [each for each in others if not (is_one_worker and each.role == "sampler")]
    servers = sum(each.processes for each in separate if each.is_vllm)
    rewards = len({each.model_dump_json() for each in (*recipe.score.rewards, *recipe.evaluation_rewards)})
    examples = (trainer.ranks + 1) * max(work.kept, work.examples) * work.tokens * _TOKEN_IN_MEMORY
    workers = (trainer.ranks + len(separate)) * worker + servers * _PROCESS["vllm"] + rewards * _PROCESS["reward"]
    return _FLOW + workers + examples
