"""The paths that are tried, in order. Each is one line."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from ratchet.doctor import host_trials
from ratchet.doctor.bench import Trial
from ratchet.doctor.model_trials import (
    arithmetic,
    resuming,
    sampler_turns,
    sampling,
    trainer_turns,
    training,
    weight_sync,
)
from ratchet.errors import InputError
from ratchet.models.machine import Machine
from ratchet.recipe import Recipe
from ratchet.sandbox.wrappers import wrapper_for

MACHINE = "machine"


@dataclass(frozen=True)
class Check:
    name: str
    trial: Trial
    settings: Sequence[str] = ()
    """Recipe keys. Neighbours with the same ones share their workers, which saves starting them."""
    lacks: str | None = None
    """Why this machine does not have the path."""
    after: str | None = None
    """The check without which it cannot pass."""
    if_broken: str = ""
    if_working: str = ""
    clean_up: Trial | None = None
    """For when the trial was cut short."""


def model_checks(machine: Machine) -> Iterator[Check]:
    gpus = len(machine.gpus)
    no_gpu, one_gpu = None if gpus else "needs a CUDA GPU", None if gpus > 1 else "needs two CUDA GPUs"
    no_ranks = "does not run on MPS" if machine.device == "mps" else None
    no_deepspeed = no_ranks or (None if find_spec("deepspeed") else "not installed: pip install '.[deepspeed]'")
    no_vllm = None if machine.vllm else "not installed: give it an environment of its own, and set RATCHET_VLLM"
    ranks, shared = f"train.processes={min(gpus or machine.cores, 2)}", "gpus={trainer: [0], sampler: [0]}"

    def backend(name: str, lacks: str | None, instead: str, *settings: str, parks: bool = True) -> Iterator[Check]:
        yield (first := Check(f"backend: {name}", training, settings, lacks, if_broken=instead))
        yield Check(f"resume: {name}", resuming, settings, lacks, first.name, instead)
        if parks:
            yield Check(f"turns: {name}", trainer_turns, settings, lacks or no_gpu, first.name, _OWN_GPUS)

    yield Check("engine: transformers", sampling, [shared], if_broken="Set generate.engine to vllm.")
    yield from backend("single", None, "Set train.backend to fsdp.", shared)
    yield Check("arithmetic: single", arithmetic, [shared], no_gpu, "backend: single")
    # With an adapter the sampler is a worker of its own, as it is beside several ranks.
    lora = [shared, "train.lora=true"]
    yield Check("backend: single, LoRA", training, lora, if_broken="Leave train.lora out.")
    yield Check("weight sync: files, transformers", weight_sync, lora, after="backend: single, LoRA")
    yield Check("turns: transformers", sampler_turns, lora, no_gpu, "engine: transformers", _OWN_GPUS)

    fsdp, other = ["train.backend=fsdp", ranks], "Choose a train.backend that works here."
    yield from backend("fsdp", no_ranks, other, *fsdp)
    yield Check("arithmetic: fsdp", arithmetic, fsdp, one_gpu, "backend: fsdp")
    yield from backend("fsdp, offload", no_gpu, _NO_OFFLOAD, *fsdp, "train.offload=true", parks=False)
    deepspeed = ["train.backend=deepspeed", ranks]
    for stage in (1, 2, 3):
        yield from backend(f"deepspeed, ZeRO {stage}", no_deepspeed, other, *deepspeed, f"train.zero_stage={stage}")
    offload = [*deepspeed, "train.offload=true"]
    yield from backend("deepspeed, offload", no_deepspeed or no_gpu, _NO_OFFLOAD, *offload, parks=False)

    def sync(name: str, *settings: str, lacks: str | None = None, if_working: str = "") -> Check:
        own = ["generate.engine=vllm", *settings]
        return Check(f"weight sync: {name}", weight_sync, own, no_vllm or lacks, "engine: vllm", if_working=if_working)

    def direct(path: str, where: str, *settings: str, lacks: str | None) -> Check:
        advice = f"Where the sampler {where}, set generate.vllm.weight_sync to {path}: it is quicker than files."
        return sync(f"{path}, vllm", f"generate.vllm.weight_sync={path}", *settings, lacks=lacks, if_working=advice)

    vllm = ["generate.engine=vllm", shared]
    yield Check("engine: vllm", sampling, vllm, no_vllm, if_broken="Set generate.engine to transformers.")
    yield Check("turns: vllm", sampler_turns, vllm, no_vllm or no_gpu, "engine: vllm", _OWN_GPUS)
    yield sync("files, vllm", shared)
    yield sync("files, vllm on two GPUs", "generate.vllm.tensor_parallel_size=2", lacks=one_gpu)
    yield sync("adapter, vllm", *lora, "checkpoint_every=2")
    yield direct("ipc", "shares the trainer's GPUs", shared, lacks=no_gpu)
    yield direct("nccl", "has GPUs of its own", "gpus={trainer: [0], sampler: [1]}", lacks=one_gpu)


def host_checks(recipe: Recipe) -> Iterator[Check]:
    no_sandbox = None
    if recipe.sandbox.wrapper == "bubblewrap":
        try:
            wrapper_for(recipe.sandbox)
        except InputError as error:
            no_sandbox = str(error)
    yield Check("sandbox", host_trials.sandbox, lacks=no_sandbox, if_broken="The code reward and python tool need it.")
    yield Check("store", host_trials.store, if_broken="Give another --store.", clean_up=host_trials.clear_store)


_OWN_GPUS = "Give each role GPUs of its own, under gpus."
_NO_OFFLOAD = "Leave train.offload off."
