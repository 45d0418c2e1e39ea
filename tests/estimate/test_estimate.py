"""The estimate of `ratchet check`. benchmarks/estimates.py compares its memory with the backends and with real runs."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from transformers import AutoConfig, AutoModelForSequenceClassification

from ratchet import run_recipe
from ratchet.estimate.shortages import Capacity, shortages
from ratchet.estimate.total import demand_of
from ratchet.estimate.trainer import TrainerMemory
from ratchet.estimate.work import Data, Facts
from ratchet.models.locate import ModelFolder
from ratchet.models.machine import Device
from ratchet.models.shape import shape_of
from ratchet.recipe import load_settings
from ratchet.train.lora import add_adapter
from tests.support import models

GB = 10**9
MATH = "score.rewards=[{kind: math}]"


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    """Llama 3 8B on GPUs of 80 GB."""
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    config = AutoConfig.for_model("llama", max_position_embeddings=131072, dtype="bfloat16", **sizes)
    config.save_pretrained(folder := tmp_path_factory.mktemp("8b"))
    shape = shape_of(ModelFolder("8b", folder), True, False)
    return Facts(Device("cuda", 2, 80 * GB), shape, {"other": shape}, Data(200, 400, 10_000, 500, 0))


def needs(facts, *overrides, gpus=8):
    return demand_of(load_settings({}, [MATH, *overrides]), facts, [*map(str, range(gpus))]).estimate


def warnings(facts, *overrides, gpus=8, **room):
    capacity = replace(Capacity([*map(str, range(gpus))], 10**13, 10**13, None), **room)
    return list(shortages(load_settings({}, [MATH, *overrides]), facts, capacity))


def test_a_shape_has_the_published_count_of_parameters(facts):
    assert facts.policy.parameters == 8_030_261_248


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("some", [False, True])
def test_an_adapter_has_as_many_parameters_as_peft_makes(tmp_path, kind, some):
    targets = ["c_attn" if kind == "gpt2" else "q_proj"] if some else None
    recipe, model = load_settings({"train": {"lora": {"target_modules": targets}}}, []), models.random_model(kind)
    model.config.save_pretrained(tmp_path)
    memory = TrainerMemory(recipe.train, shape_of(ModelFolder("m", tmp_path), True, False), 4, 1, 1)
    assert memory.trained == add_adapter(model, recipe).num_parameters(only_trainable=True)


def test_each_way_to_save_gpu_memory_saves_some(facts):
    zero = [["train.backend=deepspeed", f"train.zero_stage={stage}"] for stage in (1, 2, 3)]
    fsdp = ["train.backend=fsdp", "train.gradient_checkpointing=true"]
    ways = [[], *zero, fsdp, [*fsdp, "train.offload=true"]]
    sizes = [needs(facts, *way).gpu_bytes["trainer"] for way in ways]
    assert sizes == sorted(set(sizes), reverse=True)
    assert sizes[0] > 16 * 8 * GB and 2 * 8 * GB < needs(facts, "train.lora=true").gpu_bytes["trainer"] < 50 * GB


def test_what_waits_for_a_gpu_or_is_offloaded_counts_as_host_memory(facts):
    apart = ["train.backend=fsdp", "gpus={trainer: [0, 1, 2, 3], sampler: [4]}"]

    def more(*overrides):
        return (needs(facts, *apart, *overrides).host_bytes - needs(facts, *apart).host_bytes) / facts.policy.parameters

    assert more("train.offload=true") == pytest.approx(16)
    assert more("select.method=pairs", "train.loss=dpo") == pytest.approx(2, abs=0.05)
    assert more("select.method=pairs", "train.loss=dpo", "train.reference=previous") < 0.05
    assert 10 < more("gpus.sampler=[0]") < 14


@pytest.mark.parametrize(
    ("role", "settings", "spread"),
    [
        ("sampler", "generate.engine=vllm", "generate.vllm.tensor_parallel_size=4"),
        ("scorer", "score.rewards=[{kind: model, model: other}]", "gpus.scorer=[4, 5, 6, 7]"),
        ("scorer", "score.rewards=[{kind: judge, model: other, engine: vllm}]", "gpus.scorer=[4, 5, 6, 7]"),
        ("teacher", "teacher={model: other, engine: vllm}", "gpus.teacher=[4, 5, 6, 7]"),
    ],
)
def test_a_role_holds_its_model_or_its_part_of_it(facts, role, settings, spread):
    given = [settings, *["train.loss=distill"] * (role == "teacher")]
    whole, part = needs(facts, *given).gpu_bytes[role], needs(facts, *given, spread).gpu_bytes[role]
    assert whole > 16 * GB > part > 4 * GB


def test_what_runs_elsewhere_or_on_the_cpu_takes_no_gpu(facts):
    assert needs(facts, "generate={engine: vllm, vllm: {url: 'http://127.0.0.1:1'}}").gpu_bytes["sampler"] == 0
    on_cpu = replace(facts, device=Device("cpu", 4))
    assert not any(needs(on_cpu, "device=cpu", gpus=0).gpu_bytes.values())
    assert needs(on_cpu, gpus=0).gpu_bytes == needs(facts, gpus=1).gpu_bytes  # for a machine that is yet to be rented
    assert needs(on_cpu, gpus=0).host_bytes > 16 * 8 * GB


@pytest.mark.parametrize(
    ("overrides", "machine", "short", "named"),
    [
        ([], {}, "the trainer needs", "train.backend=fsdp, train.processes=8"),
        ([], {"gpus": 1}, "the trainer needs", "train.offload=true"),
        ([], {"gpus": 1, "host_bytes": 64 * GB}, "the trainer needs", "train.lora=true"),
        (["train={backend: fsdp, batch_size: 256, micro_batch_tokens: 16384}"], {}, "trainer", "batch_tokens=4096"),
        (["train.lora=true", "generate={engine: vllm, vllm: {gpu_memory_utilization: 0.3}}"], {}, "vLLM", "model-len"),
        (["train.backend=fsdp", "iterations=100"], {"store_bytes": 500 * GB}, "the store needs", "keep_checkpoints=2"),
    ],
)
def test_the_advice_for_a_small_machine_makes_the_run_fit(facts, overrides, machine, short, named):
    [warning] = warnings(facts, *overrides, **machine)
    assert short in warning and named in warning
    changes = re.split(r", (?=[\w.]+=)", warning.partition("It would fit with ")[2].removesuffix("."))
    assert not warnings(facts, *overrides, *changes, **machine)


def test_where_no_setting_helps_the_warning_says_what_does(facts):
    [warning] = warnings(facts, "train.backend=fsdp", scratch_bytes=GB)
    assert "Set TMPDIR" in warning
    assert not warnings(facts, "ray.address=auto", scratch_bytes=GB, gpus=0)  # a cluster's machines are not known


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [[], ["keep_checkpoints=1", "train.lora=true"]], ids=["all", "pruned"])
def test_the_store_of_a_real_run_is_within_a_quarter(bare, cli, recipe, overrides):
    overrides = ["iterations=3", "evaluate.gate=off", "select={min_reward: 0}", *overrides]
    estimate = json.loads(cli("check", recipe, "--json", *(f"--set={each}" for each in overrides)).out)["estimate"]
    run_recipe(recipe, overrides=overrides, store="store")
    stored = sum(path.stat().st_size for path in Path("store").rglob("*") if path.is_file())
    assert estimate["store_bytes"] == pytest.approx(stored, rel=0.25)


def test_check_warns_of_a_small_machine_and_still_passes(bare, cli, recipe, monkeypatch):
    monkeypatch.setattr(Capacity, "here", lambda _: Capacity([], 10**6, 10**12, None))
    out = cli("check", recipe).out
    assert "By estimate it needs" in out and "of memory, and there is 1.0 MB" in out and "may fail" in out


@pytest.mark.slow
def test_a_job_stores_the_sum_of_its_phases_even_of_one_whose_data_is_yet_to_be_made(bare, cli, recipe, tmp_path):
    classifier = models.random_model(auto_class=AutoModelForSequenceClassification, num_labels=1)
    scorer = models.save(classifier, tmp_path / "scorer")
    phases = [
        {"name": "a", "score": {"rewards": [{"kind": "model", "model": str(scorer)}]}},
        {"name": "b", "generate": {"by": "data"}, "data": {"sources": ["run:demo.a"]}, "evaluate": {"sources": []}},
    ]
    recipe.write_text(yaml.safe_dump(yaml.safe_load(recipe.read_text()) | {"phases": phases, "device": "auto"}))
    found = json.loads(cli("check", recipe, "--json").out)
    first, second = (each["estimate"] for each in found["phases"])
    assert first["gpu_bytes"]["scorer"] > 0 and "sampler" not in second["gpu_bytes"]
    assert found["estimate"]["store_bytes"] == first["store_bytes"] + second["store_bytes"]
    assert found["estimate"]["host_bytes"] == max(first["host_bytes"], second["host_bytes"])
