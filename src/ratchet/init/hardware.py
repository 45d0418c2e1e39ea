"""The engine, the backend and the precision that suit this machine, and what makes the run fit in it."""

from contextlib import suppress
from pathlib import Path

from ratchet.estimate.shortages import Capacity, shortages_with_cures
from ratchet.estimate.work import Facts
from ratchet.init.draft import Draft
from ratchet.init.task import Task
from ratchet.models.machine import Device
from ratchet.recipe.base import Section

_WORTH_SHARDING = 1e9


def choose_precision(draft: Draft, device: Device) -> None:
    """Other CPUs multiply bfloat16 no faster than float32, or several times slower."""
    with suppress(OSError):
        if device.kind == "cpu" and "amx_bf16" in Path("/proc/cpuinfo").read_text():
            draft.choose(
                {"precision": "bfloat16"}, "This CPU has AMX, which is fast in bfloat16. Remove this on another."
            )


def choose_engine(draft: Draft, task: Task, facts: Facts, gpus: int, has_vllm: bool) -> None:
    if facts.device.kind != "cuda":
        where = "Apple's GPU" if facts.device.kind == "mps" else "the CPU"
        draft.choose({"device": "auto"}, f"This machine will use {where}, where one process does all the work.")
        return
    if task.is_sampled and has_vllm:
        copies = {"generate.vllm.replicas": gpus} if gpus > 1 else {}
        why = f"vLLM is installed, and samples on {f'each of the {gpus} GPUs' if copies else 'the GPU'}."
        draft.choose({"generate.engine": "vllm", **copies, "generate.shard_size": 1024}, why)
    elif task.is_sampled:
        draft.choose({"generate.engine": "transformers"}, "vLLM is not installed. It is made for sampling on GPUs.")
    if gpus > 1 and facts.policy.parameters >= _WORTH_SHARDING:
        draft.choose({"train.backend": "fsdp", "train.processes": gpus}, f"Training is sharded over the {gpus} GPUs.")
    else:
        draft.choose({"train.backend": "single"}, "The model trains on one GPU.")


def make_it_fit(draft: Draft, facts: Facts, capacity: Capacity) -> None:
    """One shortage at a time, since a cure may end the others too."""
    tried = set[str]()
    while found := next(
        (each for each in shortages_with_cures(draft.recipe, facts, capacity) if each[0] not in tried), None
    ):
        resource, what, cure = found
        tried.add(resource)
        plain = {key: True if isinstance(value, Section) else value for key, value in (cure or {}).items()}
        draft.choose(plain, f"Without {' and '.join(plain)}, by estimate {what}.")
