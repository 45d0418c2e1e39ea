"""Runs with models from the Hugging Face hub."""

import pytest
from transformers import pipeline

from ratchet import run_recipe

pytestmark = pytest.mark.slow

RELEVANCE = "cross-encoder/ms-marco-MiniLM-L6-v2"


def test_an_iteration_with_a_real_model_and_a_real_reward_model(cli, prefect):
    overrides = [
        "iterations=1",
        "data.prompts_per_iteration=4",
        "evaluate.sources.0.limit=4",
        "evaluate.test=[]",
        "select={keep_cut_off: true}",
        "generate.max_new_tokens=16",
        f"score.rewards=[{{kind: model, model: {RELEVANCE}}}]",
    ]
    assert "<|im_start|>user" in cli("check", "quickstart", *(f"--set={each}" for each in overrides)).out
    run = run_recipe("quickstart", overrides=overrides)
    assert run.status()["iterations"][0]["stages"]["train"]["rows"] == 4
    classify = pipeline("text-classification", RELEVANCE, device="cpu", function_to_apply="none")
    for row in run.table("scores").to_pylist():
        expected = classify({"text": row["prompt"], "text_pair": row["response"]})
        assert row["reward"] == pytest.approx(expected["score"], abs=1e-4)
