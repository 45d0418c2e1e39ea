"""Whole runs on accelerators: `make test-gpu`."""

from importlib.util import find_spec

import pytest
import torch

from ratchet import run_recipe
from tests.support import vllm

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("prefect")]


def assert_improves_and_resumes(recipe, *overrides):
    run_recipe(recipe, overrides=[*overrides, "iterations=1"])
    status = run_recipe(recipe, overrides=overrides).status()
    assert (status["baseline"]["reward"], status["iterations"][1]["eval"]["reward"]) == (0, 1)


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_the_embedded_engine_and_single_backend(recipe, device):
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
def test_two_ranks_take_turns_with_the_embedded_engine(recipe, backend):
    if torch.cuda.device_count() < 2 or (backend == "deepspeed" and not find_spec(backend)):
        pytest.skip("needs two GPUs, or DeepSpeed")
    assert_improves_and_resumes(
        recipe, "device=cuda", f"train.backend={backend}", "gpus={trainer: [0, 1], sampler: [0]}"
    )
