"""Whole runs on accelerators: `make test-gpu`."""

from functools import partial
from importlib.util import find_spec

import pytest
import torch

from ratchet import run_recipe
from ratchet.models.locate import locate_model
from ratchet.roles import build
from ratchet.workers.worker import Worker
from tests.support import models, vllm
from tests.support.data import sample, settings

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("prefect")]


def assert_improves_and_resumes(recipe, *overrides):
    run_recipe(recipe, overrides=[*overrides, "iterations=1"])
    status = run_recipe(recipe, overrides=overrides).status()
    assert (status["baseline"]["reward"], status["iterations"][1]["eval"]["reward"]) == (0, 1)


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_the_transformers_engine_and_single_backend(recipe, device):
    if not getattr(torch, device).is_available():
        pytest.skip(f"torch finds no {device} device")
    assert_improves_and_resumes(recipe, f"device={device}")


@pytest.mark.parametrize("shared", [True, False], ids=["shared", "separate"])
@pytest.mark.parametrize("backend", ["single", "fsdp", "deepspeed"])
def test_vllm_with_each_backend(recipe, backend, shared):
    if torch.cuda.device_count() < (1 if shared else 2) or (backend == "deepspeed" and not find_spec(backend)):
        pytest.skip("needs more GPUs, or DeepSpeed")
    engine = ["generate.engine=vllm", f"generate.vllm.command={vllm.program()}"]
    layout = f"gpus={{trainer: [0], sampler: [{int(not shared)}]}}"
    assert_improves_and_resumes(recipe, "device=cuda", f"train.backend={backend}", layout, *engine)


@pytest.mark.parametrize("backend", ["fsdp", "deepspeed"])
def test_two_ranks_take_turns_with_the_transformers_engine(recipe, backend):
    if torch.cuda.device_count() < 2 or (backend == "deepspeed" and not find_spec(backend)):
        pytest.skip("needs two GPUs, or DeepSpeed")
    assert_improves_and_resumes(
        recipe, "device=cuda", f"train.backend={backend}", "gpus={trainer: [0, 1], sampler: [0]}"
    )


@pytest.mark.parametrize(
    "overrides",
    [
        ["generate.vllm.replicas=2", "train={backend: fsdp, offload: true, learning_rate: 3e-3, batch_size: 2}"],
        ["generate.vllm.tensor_parallel_size=2", "train.backend=fsdp", "train.lora=true", "train.learning_rate=0.02"],
    ],
    ids=["replicas", "tensor-parallel"],
)
def test_vllm_on_two_gpus(recipe, overrides):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    engine = ["generate.engine=vllm", f"generate.vllm.command={vllm.program()}", "gpus.trainer=[0, 1]"]
    assert_improves_and_resumes(recipe, "device=cuda", *engine, *overrides)


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
@pytest.mark.parametrize(("backend", "stage"), [("single", 3), ("fsdp", 3), *(("deepspeed", n) for n in (1, 2, 3))])
def test_a_parked_trainer_leaves_the_gpu(tmp_path, backend, stage, lora):
    if not torch.cuda.is_available() or (backend == "deepspeed" and not find_spec(backend)):
        pytest.skip("needs a GPU, or DeepSpeed")
    model = models.random_model(hidden_size=1024, intermediate_size=8192, num_hidden_layers=16)
    recipe = settings(device="cuda", train={"backend": backend, "zero_stage": stage, "lora": lora})
    worker = Worker(
        "trainer", partial(build.trainer, recipe, locate_model(str(models.save(model, tmp_path))), tmp_path)
    )
    try:
        worker.remote.begin([sample()], 0, 0)
        worker.remote.step(0)
        free_before, _ = torch.cuda.mem_get_info()
        worker.remote.park()
        assert torch.cuda.mem_get_info()[0] - free_before > 1.8 * model.num_parameters()
        worker.remote.unpark()
        assert worker.remote.step(0).loss > 0
    finally:
        worker.stop()
