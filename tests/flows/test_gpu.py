"""Whole runs on accelerators: `make test-gpu`."""

from importlib.util import find_spec

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from ratchet import run_recipe
from tests.support import models, vision, vllm
from tests.support.data import ONLINE
from tests.support.runs import weights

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


@pytest.mark.parametrize(
    "overrides",
    [
        ["train.backend=fsdp"],
        ["train.backend=deepspeed"],
        ["train.lora=true", "train.learning_rate=0.02"],
    ],
    ids=["fsdp", "deepspeed", "lora"],
)
def test_the_trainer_takes_turns_with_the_transformers_engine(recipe, cuda, overrides):
    assert_improves_and_resumes(recipe, "device=cuda", *overrides)


def test_online_grpo_with_a_reward_model_on_the_same_gpu(recipe, cuda, tmp_path):
    scorer = models.random_model(auto_class=AutoModelForSequenceClassification, num_labels=1, initializer_range=0.3)
    reward = f"score.rewards.1={{kind: model, model: {models.save(scorer, tmp_path / 'scorer')}, weight: 0.01}}"
    status = run_recipe(recipe, overrides=["device=cuda", *ONLINE, reward]).status()
    assert status["state"] == "complete"
    assert status["iterations"][0]["stages"]["score"]["rewards"].keys() == {"regex", "model"}


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl", "gemma3"])
def test_a_model_with_images(cuda, tmp_path, kind):
    recipe = vision.write_recipe(tmp_path, vision.save(kind, tmp_path / "model"))
    grpo = ["select={method: groups, keep_cut_off: true}", "train.loss=grpo", "train.freeze_vision=false"]
    assert len(set(weights(run_recipe(recipe, overrides=["device=cuda", "generate.n=8", *grpo])))) == 2
