"""Machines that are described, and not real: only the choices are tested."""

from types import SimpleNamespace

from ratchet.estimate.shortages import Capacity, shortages
from ratchet.estimate.work import Data, Facts
from ratchet.init.draft import Draft
from ratchet.init.hardware import choose_engine, make_it_fit
from ratchet.init.sizes import choose_rate
from ratchet.models.machine import Device, Shape

SEVEN_BILLION = Shape(
    *(7_600_000_000, 28, 233_000_000, 0, 152_064, 3584, 3584, 512, 18_944, False, 32_768),
    *({f"layers.{layer}.q_proj": (3584, 3584) for layer in range(28)}, True, 10**7),
)
TASK = SimpleNamespace(is_sampled=True, kind="math")


def suited(gpus, gigabytes, has_vllm, *overrides):
    draft = Draft("rows.jsonl", ["model=m", "score.rewards=[{kind: math}]", *overrides])
    facts = Facts(Device("cuda", 2, gigabytes * 10**9), SEVEN_BILLION, {}, Data(100, 200, 5000, 500, 0))
    capacity = Capacity(list(map(str, range(gpus))), 10**12, 10**13, None)
    choose_engine(draft, TASK, facts, gpus, has_vllm)
    make_it_fit(draft, facts, capacity)
    choose_rate(draft, TASK, SEVEN_BILLION.parameters)
    return draft, list(shortages(draft.recipe, facts, capacity))


def test_eight_gpus_get_replicas_and_ranks():
    draft, short = suited(8, 80, True)
    generate, train = draft.recipe.generate, draft.recipe.train
    assert (generate.engine, generate.vllm.replicas, train.backend, train.processes) == ("vllm", 8, "fsdp", 8)
    assert (train.lora, short) == (None, [])


def test_a_model_too_large_for_one_gpu_is_made_to_fit_and_the_recipe_says_why():
    draft, short = suited(1, 48, False)
    assert (draft.recipe.generate.engine, short) == ("transformers", [])
    assert draft.recipe.train.lora or draft.recipe.train.offload
    assert any("by estimate the trainer needs" in why for _, why in draft.reasons)


def test_what_the_user_sets_stays():
    draft, _ = suited(8, 80, True, "generate.engine=transformers", "train.lora=true")
    assert (draft.recipe.generate.engine, draft.recipe.train.learning_rate) == ("transformers", 3e-5)
