"""Compares the estimate of `ratchet check` with what is really used, on Linux.

    python benchmarks/estimates.py tensors [CASE...]   the backends' tensors on one rank, by torch's MemTracker
    python benchmarks/estimates.py runs [CASE...]      whole runs: host memory, scratch and store

`tensors` uses fake tensors and a fake process group, so a 70B model takes no memory. The `cuda` cases are real.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest.mock import MagicMock, patch

import psutil

_7B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "vocab_size": 151936}
_1B = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "vocab_size": 151936}
_SMALL = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 8, "vocab_size": 8192}
MODELS = {
    "Qwen2.5-7B": ("qwen2", _7B | {"num_attention_heads": 28, "num_key_value_heads": 4}),
    "Qwen3-8B": ("qwen3", _8B | {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}),
    "Llama-3-70B": ("llama", _70B | {"num_attention_heads": 64, "num_key_value_heads": 8}),
    "Qwen2.5-1.5B": ("qwen2", _1B | {"num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": True}),
    "36M": ("llama", _SMALL | {"num_attention_heads": 8, "num_key_value_heads": 2}),
}
_FSDP, _RECOMPUTED, _ZERO = {"backend": "fsdp"}, {"gradient_checkpointing": True}, {"backend": "deepspeed"}
TENSORS = {
    "7B": ("Qwen2.5-7B", 8, 8192, _FSDP | _RECOMPUTED),
    "8B-long": ("Qwen3-8B", 8, 4296, _FSDP),
    "7B-lora": ("Qwen2.5-7B", 8, 2048, _FSDP | {"lora": True}),
    "single": ("Qwen2.5-1.5B", 1, 4096, {}),
    "single-lora": ("Qwen2.5-1.5B", 1, 4096, {"lora": True}),
    **{f"zero{stage}": ("36M", 8, 128, _ZERO | {"zero_stage": stage}) for stage in (1, 2, 3)},
    "70B": ("Llama-3-70B", 64, 4096, _FSDP | _RECOMPUTED),
}
"""The model, the ranks, the tokens of a micro-batch, and `train`."""
CUDA = {
    "cuda": ("Qwen2.5-1.5B", 1, 4096, {}),
    "cuda-lora": ("Qwen2.5-1.5B", 1, 4096, {"lora": True}),
    "cuda-fsdp": ("Qwen2.5-1.5B", 1, 8192, _FSDP | _RECOMPUTED),
    **{f"cuda-zero{stage}": ("Qwen2.5-1.5B", 1, 4096, _ZERO | {"zero_stage": stage}) for stage in (1, 2, 3)},
}

_SHORT = [
    *("iterations=2", "data.prompts_per_iteration=8", "generate.max_new_tokens=12", "select.min_reward=0"),
    *("select.keep_cut_off=true", "evaluate.sources.0.limit=8", "evaluate.test=[]", "evaluate.gate=off"),
]
RUNS = {
    "quickstart": [],
    "short": _SHORT,
    "82M": [*_SHORT, "model=distilbert/distilgpt2", "data.system=null"],
    "lora": [*_SHORT, "train.lora=true", "keep_checkpoints=1"],
    "two-ranks": [*_SHORT, "train.backend=fsdp", "train.processes=2", "iterations=1"],
}
"""Changes to the quickstart."""


def tensors(case: str) -> None:
    import torch
    import torch.distributed as dist
    from torch._subclasses import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from transformers import AutoConfig, AutoModelForCausalLM

    from ratchet.estimate import trainer
    from ratchet.models.device import Placement
    from ratchet.models.locate import ModelFolder
    from ratchet.models.shape import shape_of
    from ratchet.recipe import load_settings
    from ratchet.records import Example
    from ratchet.train import lora, softmax
    from ratchet.train.choose_backend import backend_class
    from ratchet.train.logprobs import recompute_activations, response_logprobs
    from ratchet.train.ranks import Ranks, join_ranks

    name, ranks, tokens, train = (TENSORS | CUDA)[case]
    recipe, config = load_settings({"train": dict(train)}, []), AutoConfig.for_model(MODELS[name][0], **MODELS[name][1])
    on_cuda, is_deepspeed = case in CUDA, recipe.train.backend == "deepspeed"
    placement, tracker = Placement(torch.device("cuda" if on_cuda else "cpu"), torch.bfloat16), MemTracker()
    tracker._mod_tracker = MagicMock(is_bw=False)  # its figures for each module take most of the time
    kind = backend_class(recipe.train.backend, placement)
    with ExitStack() as stack:
        config.save_pretrained(folder := Path(stack.enter_context(tempfile.TemporaryDirectory())))
        shape = shape_of(ModelFolder(name, folder), True, False)
        if on_cuda:
            join_ranks(recipe.train, placement, folder)
        else:
            stack.enter_context(patch.dict(softmax.SOFTMAX_ELEMENTS, cpu=softmax.SOFTMAX_ELEMENTS["cuda"]))
            stack.enter_context(patch.dict(os.environ, RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks)))
            if dist.is_initialized() and dist.get_world_size() != ranks > 1:
                dist.destroy_process_group()
            if ranks > 1 and not dist.is_initialized():  # DeepSpeed remembers its first group, so that one stays
                dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        if is_deepspeed and not on_cuda:
            # It reads values, so its tensors are real. The model is small, and so are its buckets, in proportion.
            sizes = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], bucket := shape.parameters // 15)
            sizes |= dict.fromkeys(["sub_group_size", "max_live_parameters", "max_reuse_distance"], 2 * bucket)
            sizes |= {"prefetch_bucket_size": bucket // 10}
            stack.enter_context(patch.multiple(trainer, _ZERO_BUCKET=bucket, _ZERO_GROUP=2 * bucket))
            own = kind._config
            scaled = lambda self: (found := own(self)) | {"zero_optimization": found["zero_optimization"] | sizes}  # noqa: E731
            stack.enter_context(patch.object(kind, "_config", scaled))
        elif not on_cuda:
            if ranks > 1:  # a mesh needs real tensors
                mesh = dist.init_device_mesh("cpu", (ranks,))
                stack.enter_context(patch("ratchet.train.fsdp.init_device_mesh", lambda *_: mesh))
            stack.enter_context(patch("ratchet.train.single.suit_to_cpu"))
            stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
            stack.enter_context(
                patch.object(torch.nn.Module, "to", lambda self, *_, **__: self)
            )  # it refuses fake tensors
        with torch.device("cuda" if on_cuda else "meta" if not is_deepspeed else "cpu"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        if not (on_cuda or is_deepspeed):
            _fill_with_fakes(model)
        model = lora.add_adapter(model, recipe) if recipe.train.lora else model
        if recipe.train.gradient_checkpointing:
            recompute_activations(model)
        if is_deepspeed and not on_cuda:
            stack.enter_context(tracker)
        backend = kind(model, placement, recipe.train, Ranks(0, ranks))

        def micro_batch() -> None:
            example = Example(list(range(tokens // 8)), list(range(tokens - tokens // 8)))
            [logprobs] = response_logprobs(backend.forward, [example], placement.device, packed=backend.packs)
            backend.backward(logprobs.sum())

        if on_cuda or is_deepspeed:
            for _ in range(2):
                micro_batch(), micro_batch(), backend.step(0.0)
        else:  # a later micro-batch of a later step, when gradients and moments exist
            for parameter in backend.parameters.values():
                parameter.grad, *moments = (torch.empty_like(parameter) for _ in range(3))
                backend.optimizer.state[parameter] = dict(enumerate(moments))
            tracker.track_external(model, backend.optimizer)
            with tracker:
                micro_batch()
        estimate = trainer.TrainerMemory(recipe.train, shape, 2, ranks, tokens).peak
    peaks = tracker.get_tracker_snapshot("peak")
    _report(
        case, "tensors", estimate, torch.cuda.max_memory_allocated() if on_cuda else peaks[placement.device]["Total"]
    )


def _fill_with_fakes(model) -> None:
    import torch

    for module in model.modules():
        for name, each in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(torch.empty(each.shape, dtype=each.dtype)))
        for name, each in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty(each.shape, dtype=each.dtype))
    model.tie_weights()


def run(case: str, recipe: str = "quickstart") -> None:
    """Memory is the sum of all processes' own pages, without the files that they map."""
    arguments = [recipe, *(f"--set={each}" for each in RUNS[case])]
    with tempfile.TemporaryDirectory() as folder:
        (scratch := Path(folder, "tmp")).mkdir()
        store, ratchet = Path(folder, "store"), [sys.executable, "-m", "ratchet"]
        env = os.environ | {"TMPDIR": str(scratch), "RATCHET_STORE": str(store)}
        estimate = json.loads(subprocess.check_output([*ratchet, "check", "--json", *arguments], env=env))["estimate"]
        process = psutil.Popen([*ratchet, "run", *arguments], env=env, stdout=subprocess.DEVNULL)
        real = dict.fromkeys(["host_bytes", "scratch_bytes", "store_peak_bytes"], 0)
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                memory = [each.memory_info() for each in (process, *process.children(recursive=True))]
                now = sum(each.rss - each.shared for each in memory), _size(scratch), _size(store)
                real = {name: max(most, size) for (name, most), size in zip(real.items(), now, strict=True)}
            time.sleep(0.25)
        assert not process.returncode
        for name, size in (real | {"store_bytes": _size(store)}).items():
            _report(case, name, estimate[name], size)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _report(case: str, what: str, estimate: float, real: float) -> None:
    sizes = f"estimate {estimate / 1e9:8.3f} GB, real {real / 1e9:8.3f} GB"
    print(f"{case:12} {what:17} {sizes}: {estimate / real:.2f}×", flush=True)


if __name__ == "__main__":
    measure, cases = {"tensors": (tensors, TENSORS), "runs": (run, RUNS)}[sys.argv[1]]
    for each in sys.argv[2:] or cases:
        if each in CUDA and sys.argv[3:]:  # each needs a process group and a peak of its own
            subprocess.run([sys.executable, __file__, "tensors", each])
        else:
            measure(each)
