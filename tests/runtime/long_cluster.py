"""vLLM, DeepSpeed and a reward model on two nodes. Too long for CI, so pytest collects this file only by name."""

import pytest
from transformers import AutoModelForSequenceClassification

import ratchet
from ratchet.store.journal import Journal
from tests.runtime.test_cluster import nodes  # noqa: F401
from tests.support import models, vllm

pytestmark = pytest.mark.slow


def test_an_online_run_takes_turns_on_two_nodes_and_outlives_one_between_checkpoints(
    nodes,  # noqa: F811
    recipe,
    s3,
    prefect,
    monkeypatch,
    capfd,
    tmp_path,
):
    judge = models.random_model(auto_class=AutoModelForSequenceClassification, initializer_range=0.3, num_labels=1)
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    job = [
        *("device=auto", "iterations=3", "checkpoint_every=3", "evaluate.gate=off", "select={method: groups}"),
        *("generate.engine=vllm", f"generate.vllm={{command: {vllm.program()}, replicas: 2}}"),
        f"score.rewards=[{{kind: model, model: {models.save(judge, tmp_path / 'judge')}}}]",
        "train={loss: grpo, grpo: {kl_weight: 0.01}, learning_rate: 1e-3, batch_size: 24, backend: deepspeed}",
        f"ray={{address: '{nodes.address}', variables: [OMP_NUM_THREADS, VLLM_CPU_KVCACHE_SPACE]}}",
    ]
    append = Journal.append

    def commit_and_replace_a_node(journal, entry, writer):
        append(journal, entry, writer)
        if entry.kind == "updated" and entry.iteration == 1:
            nodes.kill("second")
            nodes.add("third", gpus=1, cpus=1)

    monkeypatch.setattr(Journal, "append", commit_and_replace_a_node)
    run = ratchet.run_recipe(ratchet.load_recipe(recipe, job), store=s3)

    assert run.status()["state"] == "complete" and not nodes.workers()
    assert "Training again on the examples of iteration 1" in capfd.readouterr().err
    for iteration in (1, 2, 3):
        scores = run.table("scores", iteration).to_pylist()
        assert len({(each["draw"], each["k"]) for each in scores}) == len(scores) == 48
        assert {each["weights_from"] for each in scores} == {iteration - 1}
        assert None not in {each["reward"] for each in scores}
