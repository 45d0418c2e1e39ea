"""Judges and reward models on real vLLM servers that Ratchet starts."""

import pytest

from ratchet import InputError
from ratchet.models.locate import locate_model
from ratchet.roles.trainer import Trainer
from tests.support import models, preferences, vllm
from tests.support.data import read_rows, sample, write_rows
from tests.support.rewards import OPENRLHF, build, value_model

pytestmark = pytest.mark.slow

SAMPLES = [sample(text) for text in ("Short", "A much longer answer than the others", "x" * 150, "Middling one")]


def values(reward):
    return [score.value for score in reward.score(SAMPLES)]


def test_a_reward_model_scores_on_vllm_as_it_does_in_a_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("RATCHET_VLLM", vllm.program())
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    value_model(tmp_path / "rm", "value_head", OPENRLHF | {"mean": 0.5, "std": 2.0})
    settings = {"kind": "model", "model": str(tmp_path / "rm")}
    expected = values(build(settings))
    expected[2] = None  # it fits the model, but not this server
    managed = build(settings | {"engine": "vllm", "vllm_args": "--max-model-len 128"})
    server, faults = managed._network._server, []
    try:
        assert values(managed) == pytest.approx(expected, abs=1e-4)
        managed.park()
        assert server.request("GET", "/is_sleeping") == {"is_sleeping": True}
        managed.prepare(True)
        with vllm.proxy("http://vllm", lambda *_: faults.pop() if faults else None, server._socket) as url:
            with pytest.raises(InputError, match="name it in the reward's served_model"):
                build(settings | {"url": url})
            attached = build(settings | {"url": url, "served_model": server.model})
            faults.append(503)
            assert values(attached) == pytest.approx(expected, abs=1e-4)
            assert not faults
            # As an ordinary classifier that pads with the end token, the same weights are read one token earlier.
            ordinary = settings | {"model": str(managed._network._view.path)}
            in_worker = values(build(ordinary))
            assert values(build(ordinary | {"url": url, "served_model": server.model})) == pytest.approx(
                [*in_worker[:2], None, in_worker[3]], abs=1e-4
            )
    finally:
        server.close()


def test_a_reward_model_that_was_trained_here_scores_alike_in_vllm_and_transformers(tmp_path, monkeypatch):
    """Its start pads with the end token, which ends every conversation."""
    monkeypatch.setenv("RATCHET_VLLM", vllm.program())
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    start = models.save(models.random_model(head_dim=32, tie_word_embeddings=True), tmp_path / "start")
    trainer = Trainer(preferences.recipe(learning_rate=0.01, epochs=5), locate_model(str(start)), tmp_path)
    for index in range(trainer.begin(preferences.SAMPLES, 0, 0).steps):
        trainer.step(index)
    trainer.save_model(out := tmp_path / "out")
    expected = pytest.approx(preferences.scores_of(out), abs=1e-4)
    managed = build({"kind": "model", "model": str(out), "engine": "vllm"})
    server = managed._network._server
    try:
        assert [score.value for score in managed.score(preferences.SAMPLES)] == expected
        asked = ({"messages": preferences.conversation(each)} for each in preferences.SAMPLES)
        assert [server.request("POST", "/classify", each)["data"][0]["probs"][0] for each in asked] == expected
    finally:
        server.close()


def test_a_real_model_judges_on_vllm(cli, monkeypatch):
    """So small a model seldom writes a readable verdict. Whatever it writes is kept, and is never taken for 0."""
    monkeypatch.setenv("RATCHET_VLLM", vllm.program())
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    write_rows("in.jsonl", [{"prompt": "What is 2 + 3?", "response": text, "answer": 5} for text in ("5", "7")])
    judge = "model: HuggingFaceTB/SmolLM2-135M-Instruct, engine: vllm, vllm_args: --max-model-len 512"
    rewards = f"[{{kind: judge, {judge}, votes: 2, max_new_tokens: 24}}]"
    shown = cli("score", "in.jsonl", "-o", "out.jsonl", f"--set=score={{max_unscored: 1, rewards: {rewards}}}")
    assert "vLLM for the reward 'judge' is ready" in shown.err
    rows = read_rows("out.jsonl")
    assert len({text for row in rows for text in row["reasoning"]["judge"]}) > 2
    for row in rows:
        assert len(row["reasoning"]["judge"]) == 2
        if row["reward"] is None:
            assert row["unscored"].partition(":")[0] in ("no_verdict", "verdict_cut_off", "out_of_scale")
        else:
            assert "</score>" in "".join(row["reasoning"]["judge"]).lower()
