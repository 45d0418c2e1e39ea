"""Rewards that were written for other trainers, in a whole run."""

import json
from pathlib import Path
from statistics import fmean

import pytest

from ratchet import InputError, run_recipe
from ratchet.workers.worker import Worker
from tests.support.data import write_rows

pytestmark = pytest.mark.slow

SOURCE = """
async def brevity(completions, completion_ids, level, **kwargs):
    assert all(each[0]["role"] == "assistant" for each in completions)
    return [1 / len(ids) if each else None for ids, each in zip(completion_ids, level)]

def compute_score(data_source, solution_str, ground_truth, extra_info=None, prize=1):
    right = data_source == "picks" and solution_str in ground_truth["any_of"]
    return {"score": prize * right, "acc": right, "index": extra_info["index"], "pred": solution_str}
"""


def rows(numbers):
    for number in numbers:
        yield {
            "prompt": [{"role": "user", "content": f"Pick {number}"}],
            "level": number % 2,
            "data_source": "picks",
            "reward_model": {"style": "rule", "ground_truth": {"any_of": ["1", "2"]}},
            "extra_info": {"index": number},
        }


def test_a_trl_and_a_verl_reward_score_a_run_that_resumes_at_another_concurrency(recipe, bare, monkeypatch):
    monkeypatch.setattr("ratchet.runtime.reward_worker.Worker", Worker)  # only a real one ends its forks
    Path("mine.py").write_text(SOURCE)
    job = [
        f"data.sources=[{write_rows(Path('picks.jsonl').absolute(), rows(range(100, 124)))}]",
        f"evaluate.sources=[{write_rows(Path('held.jsonl').absolute(), rows(range(200, 206)))}]",
        *(f"{section}.sources.0.columns.answer=false" for section in ("data", "evaluate")),  # it is a dict
        "score.rewards.0={kind: python, name: verl, function: 'mine.py:compute_score', args: {prize: 2}}",
        "score.rewards.1={kind: python, name: trl, function: 'mine.py:brevity', weight: 0.5}",
    ]
    run_recipe(recipe, overrides=[*job, "iterations=1"])
    with pytest.raises(InputError, match=r"score\.rewards\.0\.args: was"):
        run_recipe(recipe, overrides=[*job, "score.rewards.0.args.prize=3"])
    run = run_recipe(recipe, overrides=[*job, "score.rewards.0.concurrency=3", "score.rewards.1.concurrency=8"])
    assert run.status()["state"] == "complete"
    for iteration in run.status()["iterations"]:
        scores, expected = run.table("scores", iteration["index"]).to_pylist(), []
        for row in scores:
            right, number = row["response"] in ("1", "2"), int(row["prompt"].split()[1])
            brevity = 1 / row["num_tokens"] if number % 2 else None
            expected.append({"verl": 2 * right, "trl": brevity, "verl/acc": right, "verl/index": number})
            assert row["reward"] == 2 * right + 0.5 * (brevity or 0)
        assert [json.loads(row["rewards"]) for row in scores] == expected
        means = {name: fmean(each[name] for each in expected if each[name] is not None) for name in expected[0]}
        assert iteration["stages"]["score"]["rewards"] == pytest.approx(means) and 0 < means["verl/acc"] < 1
        assert iteration["stages"]["train"]["rows"] > 0
