"""Where this machine is too small for a run, and the fewest changes of settings that would make it fit."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import combinations
from pathlib import Path
from typing import Any

import yaml
from rich.filesize import decimal

from ratchet import host_memory
from ratchet.errors import InputError
from ratchet.estimate.total import CUDA_CONTEXT, Demand, demand_of
from ratchet.estimate.work import Facts, work_of
from ratchet.recipe import Recipe
from ratchet.recipe.train import Lora
from ratchet.recipe.weight_sync import direct_sync
from ratchet.runtime.gpus import visible_gpus
from ratchet.urls import is_url

Change = dict[str, Any]

_USABLE = 0.95
"""Of a GPU's memory. The allocator cannot use all that it has cached."""
_MOST_CHANGES = 4
_LAST_RESORT = {
    "trainer": "Use more or larger GPUs, or a smaller model.",
    "sampler": "Use more or larger GPUs, or a smaller model.",
    "scorer": "Name more GPUs in gpus.scorer, lower a judge's concurrency, or give the reward a url.",
    "teacher": "Set teacher.engine to vllm and name more GPUs in gpus.teacher, or give the teacher a url.",
    "host": "Use a machine with more memory, or a smaller model.",
    "scratch": "Set TMPDIR to a folder on a larger disk.",
    "store": "Give a --store on a larger disk.",
}


@dataclass(frozen=True)
class Capacity:
    gpus: list[str]
    host_bytes: int
    scratch_bytes: int
    store_bytes: int | None
    """None on S3."""
    share_a_disk: bool = False

    @classmethod
    def here(cls, store: str) -> "Capacity":
        scratch = Path(tempfile.gettempdir())
        found = visible_gpus(), host_memory.total_bytes(), shutil.disk_usage(scratch).free
        if is_url(store):
            return cls(*found, None)
        root = Path(store).expanduser().absolute()
        folder = next(each for each in (root, *root.parents) if each.exists())
        return cls(*found, shutil.disk_usage(folder).free, folder.stat().st_dev == scratch.stat().st_dev)


def shortages(recipe: Recipe, facts: Facts, capacity: Capacity, stored: int = 0) -> Iterator[str]:
    """`stored` is what a job's earlier phases put in the store. A cluster's machines are not known."""
    for resource, what, cure in shortages_with_cures(recipe, facts, capacity, stored):
        advice = f"It would fit with {_written(cure)}." if cure else _LAST_RESORT[resource]
        yield f"By estimate, {what}. {advice}"


def shortages_with_cures(
    recipe: Recipe, facts: Facts, capacity: Capacity, stored: int = 0
) -> Iterator[tuple[str, str, Change | None]]:
    """Each resource that is short, by how much, and the change that would end that."""

    def lacks(recipe: Recipe) -> dict[str, str]:
        return dict(_lacks(recipe, facts, demand_of(recipe, facts, capacity.gpus), capacity, stored))

    def cures(change: Change, resource: str) -> bool:
        with suppress(InputError):  # it does not go with the GPUs that the recipe names
            return lacks(_changed(recipe, change)).keys() <= found.keys() - {resource}
        return False

    found = {} if recipe.ray.address else lacks(recipe)
    for resource, what in found.items():
        remedies = [each for each in _remedies(recipe, facts, capacity)[resource] if _news(recipe, each)]
        # The last remedy is the most drastic, so any number of the others goes before it.
        tries = [each for count in range(1, _MOST_CHANGES + 1) for each in combinations(remedies, count)]
        tries.sort(key=lambda chosen: remedies.index(chosen[-1]))
        changes = (_news(recipe, reduce(dict.__or__, chosen)) for chosen in tries)
        yield resource, what, next((change for change in changes if cures(change, resource)), None)


def _lacks(recipe: Recipe, facts: Facts, demand: Demand, has: Capacity, stored: int) -> Iterator[tuple[str, str]]:
    needs, gpu = demand.estimate, facts.device.gpu_bytes
    for role, size in needs.gpu_bytes.items() if gpu else ():
        if role == "sampler" and demand.is_one_worker and needs.gpu_bytes["trainer"] > _USABLE * gpu:
            continue  # the trainer's weights are to blame
        size += round(CUDA_CONTEXT * sum(demand.gpus.overlap(role, other) for other in needs.gpu_bytes))
        servers = demand.vllm_bytes.get(role, [])
        share = int(gpu * recipe.generate.vllm.gpu_memory_utilization / max(len(servers), 1))
        if servers and (least := int(max(servers))) > share:
            yield role, f"the {role}'s vLLM needs {decimal(least)} of a GPU, and is given {decimal(share)}"
        elif size > _USABLE * gpu:
            yield role, f"the {role} needs {decimal(size)} of a GPU that has {decimal(int(_USABLE * gpu))} to use"
    if needs.host_bytes > has.host_bytes:
        yield "host", f"the run needs {decimal(needs.host_bytes)} of memory, and there is {decimal(has.host_bytes)}"
    if needs.scratch_bytes > has.scratch_bytes:
        yield "scratch", f"TMPDIR needs {decimal(needs.scratch_bytes)}, and has {decimal(has.scratch_bytes)} free"
    size = stored + needs.store_peak_bytes + needs.scratch_bytes * has.share_a_disk
    if has.store_bytes is not None and size > has.store_bytes:
        who = "the store and TMPDIR need" if has.share_a_disk else "the store needs"
        yield "store", f"{who} {decimal(size)} for a whole run, on a disk with {decimal(has.store_bytes)} free"


def _remedies(recipe: Recipe, facts: Facts, capacity: Capacity) -> dict[str, list[Change]]:
    """By resource, the mildest first."""
    train, generate, gpus = recipe.train, recipe.generate, len(capacity.gpus)
    backend = "fsdp" if train.backend == "single" else train.backend
    shorter = [{"train.micro_batch_tokens": tokens} for tokens in (4096, 1024) if tokens < train.micro_batch_tokens]
    activations: list[Change] = [*shorter[:1], {"train.gradient_checkpointing": True}, *shorter[1:]]
    sharding: list[Change] = [{"train.zero_stage": 3}] if backend == "deepspeed" else []
    sharding += [{"train.backend": backend, "train.processes": gpus}] if gpus > 1 else []
    lora: list[Change] = [] if train.lora else [{"train.lora": Lora()}]
    halves: list[Change] = [{"precision": "bfloat16"}] if facts.device.value_bytes == 4 else []
    sampling: list[Change] = [{"generate.batch_size": rows} for rows in (32, 8) if rows < generate.batch_size]
    split: list[Change] = [
        {"generate.engine": "vllm", "generate.vllm.tensor_parallel_size": size, "generate.vllm.replicas": gpus // size}
        for size in (2, 4, 8)
        if generate.vllm.tensor_parallel_size < size <= gpus
    ]
    if generate.engine == "vllm":
        length = -(-(work_of(recipe, facts).longest + (recipe.evaluate.max_new_tokens or 0)) // 1024) * 1024
        sampling = [{"generate.vllm.args": [*generate.vllm.args, f"--max-model-len={length}"]}]
    offload: Change = {"train.backend": backend, "train.offload": True}
    files: list[Change] = [{"generate.vllm.weight_sync": "files"}] if direct_sync(recipe) == "ipc" else []
    fewer: list[Change] = [{"keep_checkpoints": keep} for keep in (2, 1) if keep < (recipe.keep_checkpoints or 3)]
    fewer = [] if recipe.keep_checkpoints == 0 else fewer
    in_teacher: list[Change] = [{"teacher.concurrency": 8}] if recipe.teacher and recipe.teacher.at_once > 8 else []
    return {
        "trainer": [*files, *activations, *sharding, *halves, offload, *lora],
        "sampler": [*sampling, *halves, *split, *lora],
        "scorer": halves,
        "teacher": [*in_teacher, *shorter, *halves],
        "host": [*activations, *sampling, *([{"train.offload": False}] if train.offload else []), *halves, *lora],
        "scratch": [],
        "store": [*fewer, *lora],
    }


def _news(recipe: Recipe, change: Change) -> Change:
    return {key: value for key, value in change.items() if reduce(getattr, key.split("."), recipe) != value}


def _changed(recipe: Recipe, change: Change) -> Recipe:
    recipe = recipe.model_copy(deep=True)
    for key, value in change.items():
        *sections, name = key.split(".")
        setattr(reduce(getattr, sections, recipe), name, value)
    return recipe


def _written(change: Change) -> str:
    """As `--set` takes them."""
    plain = {key: True if isinstance(value, Lora) else value for key, value in change.items()}
    return ", ".join(f"{key}={yaml.safe_dump([value], default_flow_style=True)[1:-2]}" for key, value in plain.items())
