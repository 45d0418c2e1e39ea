"""Passes over the data, through the real loop and store with no model."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ratchet
from ratchet import InputError
from ratchet.history.passes import MOST_ROWS, Passes
from tests.support.data import read_rows, settings, write_rows
from tests.support.runs import weights
from tests.support.stand_in import FROM_DATA


@given(st.integers(1, 200_000), st.integers(1, 512), st.integers(1, 3))
def test_iterations_end_with_each_pass_and_waste_no_step(rows, batch, epochs):
    passes = Passes(settings(train={"batch_size": batch, "epochs": epochs}), rows)
    sizes = list(passes.sizes())
    first = sizes[: len(sizes) // epochs]
    assert first * epochs == sizes and sum(first) == rows
    assert min(batch, rows) <= min(sizes) and max(sizes) < MOST_ROWS + batch
    assert passes.steps(sizes) == -(-rows // batch) * epochs


def run(recipe, *overrides, name="sft"):
    return ratchet.run_recipe(recipe, overrides=[*FROM_DATA, *overrides], name=name)


def trained_on(done):
    return done.table("examples")["prompt_id"].to_pylist()


@pytest.mark.slow
def test_each_pass_has_every_row_once_in_an_order_of_its_own(stand_in_recipe, tmp_path):
    write_rows(tmp_path / "more.jsonl", [{"prompt": "The same", "response": f"{each}"} for each in range(8)])
    both = ["data.sources=[train.jsonl, more.jsonl]", "train.epochs=3", "data.deduplicate=true"]
    order = trained_on(run(stand_in_recipe, *both))
    passes = [order[start : start + 13] for start in (0, 13, 26)]
    rows = [f"more:{each}" for each in range(8)] + [f"train:{each}" for each in range(5)]
    assert len(order) == 39 and all(sorted(each) == rows for each in passes)
    assert len(set(map(tuple, passes))) == 3
    assert trained_on(run(stand_in_recipe, *both, "seed=1", name="other")) != order


def test_a_row_is_a_duplicate_only_with_the_same_response(stand_in_recipe, tmp_path):
    write_rows(tmp_path / "train.jsonl", [{"prompt": "Hi", "response": each} for each in ("a b", "c", "a  b")])
    assert sorted(trained_on(run(stand_in_recipe, "data.deduplicate=true"))) == ["train:0", "train:1"]


def test_more_epochs_go_on_with_a_finished_run(stand_in_recipe):
    run(stand_in_recipe)
    longer, at_once = (run(stand_in_recipe, "train.epochs=2", name=name) for name in ("sft", "at-once"))
    assert weights(longer) == weights(at_once) and longer.status()["planned_iterations"] == 4


def test_a_rerun_with_other_sizes_finishes_the_pass_that_it_inherits(stand_in_recipe):
    run(stand_in_recipe, "train.epochs=2")
    branch = ratchet.rerun("sft", "2:blend", name="branch", overrides=["data.rows_per_iteration=1"])
    assert set(Counter(trained_on(branch)).values()) == {2}
    assert (branch.status()["state"], branch.status()["planned_iterations"]) == ("complete", 9)


def test_a_rerun_changes_what_is_measured_only_from_the_start(stand_in_recipe):
    run(stand_in_recipe)
    rewards = ["evaluate.rewards=[{kind: regex, pattern: right}]"]
    with pytest.raises(InputError, match="start from 1:blend"):
        ratchet.rerun("sft", "2:blend", name="late", overrides=rewards)
    baseline = ratchet.rerun("sft", "1:blend", name="early", overrides=rewards).status()["baseline"]
    assert baseline["loss"] is None and baseline["reward"] is not None
    with pytest.raises(InputError, match=r"Raise train\.epochs"):
        ratchet.rerun("sft", "3:blend", name="past")


@pytest.mark.parametrize("table", ["prompts", "samples", "scores", "examples", "eval_samples"])
def test_repair_makes_a_lost_table_again(stand_in_recipe, tmp_path, cli, table):
    before = run(stand_in_recipe).table(table).to_pylist()
    next((tmp_path / "runs/sft/iterations/0001").glob(f"*/{table}/*")).unlink()
    cli("repair", "sft")
    assert ratchet.open_run("sft").table(table).to_pylist() == before


def test_a_threshold_with_no_rewards_drops_no_row(stand_in_recipe):
    assert len(trained_on(run(stand_in_recipe, "select.min_reward=1", "score.normalize=true"))) == 5


def test_a_rerun_measures_the_start_again_if_held_out_responses_were_edited(stand_in_recipe, tmp_path):
    run(stand_in_recipe, "evaluate.sources=[]")
    write_rows(tmp_path / "train.jsonl", [row | {"response": "new"} for row in read_rows(tmp_path / "train.jsonl")])
    branch = ratchet.rerun("sft", "1:blend", name="branch")
    assert set(branch.table("eval_scores")["response"].to_pylist()) == {"new"}
