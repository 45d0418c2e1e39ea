"""Reward models as runs, on a tiny model."""

import pytest
import yaml

from ratchet import RatchetError, open_run, run_recipe
from tests.support import preferences
from tests.support.data import read_rows, sample, write_rows
from tests.support.runs import stop_after_each_commit, weights

pytestmark = [pytest.mark.usefixtures("bare"), pytest.mark.slow]


@pytest.fixture
def pairs(tmp_path):
    rows = [{"prompt": f"Pick {n}", "chosen": "2", "rejected": "13"[n % 2]} for n in range(500, 548)]
    return write_rows(tmp_path / "pairs.jsonl", rows)


def test_the_shipped_recipe_trains_one_whose_scores_teach_the_next_phase(cli, recipe, tiny_model, pairs):
    overrides = [
        f"model={tiny_model}",
        "device=cpu",
        f"phases.rm.data.sources=[{pairs}]",
        "phases.rm.train.learning_rate=3e-3",
        "phases.rm.train.epochs=3",
        f"phases.policy.data={{sources: [{recipe.parent}/train.jsonl], prompts_per_iteration: 12}}",
        "phases.policy.score.rewards=[{kind: model, model: 'run:reward-model.rm'}]",
        "phases.policy.select={}",
        "phases.policy.generate={n: 8, max_new_tokens: 6}",
        "phases.policy.train={learning_rate: 3e-3, batch_size: 2}",
        f"phases.policy.evaluate.sources=[{recipe.parent}/valid.jsonl]",
    ]
    run_recipe("reward-model", overrides=overrides)
    rm, policy = (open_run(f"reward-model.{phase}") for phase in ("rm", "policy"))
    status = rm.status()
    assert (status["baseline"]["accuracy"], status["iterations"][status["best"] - 1]["eval"]["accuracy"]) == (0.5, 1)
    status = policy.status()
    assert (status["baseline"]["reward"], status["iterations"][status["best"] - 1]["eval"]["reward"]) == (0, 1)

    cli("export", "reward-model.rm", "--to", "out")
    scored = policy.table("scores", 1).to_pylist()[:8]
    samples = [sample(row["response"], prompt=row["prompt"]) for row in scored]
    assert [row["reward"] for row in scored] == pytest.approx(preferences.scores_of("out", samples), abs=1e-5)
    _, metadata, card = (recipe.parent / "out/README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(metadata)["pipeline_tag"] == "text-classification"
    assert "This is a reward model" in card and "AutoModelForSequenceClassification" in card


def test_stopped_after_each_snapshot_it_ends_with_the_unbroken_runs_weights(tiny_model, pairs, monkeypatch):
    write_rows(pairs, read_rows(pairs)[:12])
    recipe = yaml.safe_dump(
        {
            "model": str(tiny_model),
            "device": "cpu",
            "data": {"sources": [str(pairs)], "rows_per_iteration": 4},
            "generate": {"by": "data"},
            "train": {"loss": "reward", "schedule": "cosine", "batch_size": 2, "snapshot_minutes": 0},
            "evaluate": {"hold_out": 0.34},
        }
    )
    unbroken = run_recipe(recipe, name="unbroken")
    stop_after_each_commit(monkeypatch)
    for _ in range(50):
        try:
            resumed = run_recipe(recipe, name="resumed")
            break
        except RatchetError as error:
            assert str(error) == "Stopped."
    assert weights(resumed) == weights(unbroken) and len(set(weights(unbroken))) == 2
    assert resumed.table("steps")["learning_rate"].to_pylist() == pytest.approx([1e-5, 8.536e-6, 5e-6, 1.464e-6], 1e-3)
