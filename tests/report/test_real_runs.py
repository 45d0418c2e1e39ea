"""What the journal is read to say, against what the trainer was really given."""

import json
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from ratchet import run_recipe
from ratchet.history.state import State
from ratchet.loop import batch
from ratchet.report.drop_counts import DropCounts
from ratchet.store.journal import Journal
from ratchet.store.location import open_store
from tests.support.data import ONLINE, read_rows, write_rows

pytestmark = pytest.mark.usefixtures("bare")


@pytest.fixture
def given(monkeypatch):
    """The samples that each iteration trained on."""
    batches, gather = {}, batch.gather

    def spy(driver, iteration):
        batches[iteration], inputs = gather(driver, iteration)
        return batches[iteration], inputs

    monkeypatch.setattr(batch, "gather", spy)
    return batches


def assert_lineage_is(run, checkpoint, given, iterations):
    wanted = defaultdict(set)
    for iteration in iterations:
        for sample in given[iteration]:
            wanted[sample.prompt_id].add(iteration)
    assert {row["prompt_id"]: set(row["trained_in"]) for row in run.source_rows(checkpoint).to_pylist()} == wanted
    steps = run.lineage(checkpoint)["training"]
    assert [step["iteration"] for step in steps] == iterations
    for step in steps:
        samples = given[step["iteration"]]
        assert step["examples"] + step["fixed"] == len(samples)
        assert set(step["sampled_by"]) == {sample.weights_from for sample in samples} - {None}


def test_an_online_run_accounts_for_every_answer_and_its_lineage_leaves_out_what_the_gate_undid(recipe, given):
    rows = read_rows("train.jsonl")
    write_rows("train.jsonl", [*rows[:15], {"prompt": "Pick " + "1" * 90, "answer": "2"}])
    overrides = [*ONLINE, "iterations=6", "checkpoint_every=2", "data.prompts_per_iteration=16"]
    overrides += ["generate.max_prompt_tokens=60", "evaluate.gate=improve", "train.learning_rate=0"]
    run = run_recipe(recipe, overrides=overrides)
    answers = run.samples().read_all().to_pylist()

    assert len(answers) == 4 * len(run.table("prompts"))
    trained = {(each.iteration, each.draw, each.k): index for index, samples in given.items() for each in samples}
    found = {(row["iteration"], row["draw"], row["k"]): row["trained_in"] for row in answers if row["trained_in"]}
    assert found == trained and any(key[0] < index for key, index in trained.items())

    recorded = Counter()
    for stages in (each["stages"] for each in run.status()["iterations"]):
        for counts in (stages["generate"], stages["select"], stages["train"]["buffer"]):
            recorded.update(counts["dropped"])
    assert Counter(row["reason"] for row in answers if row["reason"]) == recorded
    assert {"prompt_too_long", "tied", "too_old", "rejected_weights"} <= set(recorded)
    tally = DropCounts(State().apply(Journal(open_store("runs") / "demo").entries)).tally()
    assert (tally.total, tally.trained, tally.dropped) == (len(answers), len(trained), recorded)
    skipped = run.samples(reason="prompt_too_long").read_all().to_pylist()[0]
    assert (skipped["prompt"], skipped["source"], skipped["response"]) == ("Pick " + "1" * 90, "train", None)

    assert_lineage_is(run, 6, given, [6, 5])
    run.report("demo.html")
    assert "The gate undid the training of iterations 1-6." in Path("demo.html").read_text()


def test_pairs_fixed_examples_and_restarts_are_traced(cli, recipe, given):
    write_rows("fixed.jsonl", [{"prompt": f"Pick {n}", "chosen": "2", "rejected": "3"} for n in range(500, 505)])
    select = "select={method: pairs, accumulate: true, fixed: [fixed.jsonl], fixed_per_iteration: 2}"
    train = "train={loss: dpo, restart: true, learning_rate: 1e-5, batch_size: 8}"
    run = run_recipe(recipe, overrides=[select, train, "evaluate.gate=off"])

    assert_lineage_is(run, 2, given, [2, 1])
    lineage = json.loads(cli("lineage", "demo", "--iteration", 2, "--json").out)
    assert [(step["trained_from"], step["direct"]) for step in lineage["training"]] == [(0, True), (0, False)]
    assert "1 (only as a sampler)" in cli("lineage", "demo", "--iteration", 2).out
    fixed = [row for row in run.source_rows(2).to_pylist() if row["use"] == "fixed"]
    assert sorted(row["direct"] for row in fixed) == [False, False, True, True]
    assert lineage["sources"][1]["rows_used"] == 4

    kept = run.samples(kept=True, iteration=1).read_all().to_pylist()
    chosen = {(row["draw"], row["k"], other) for row in kept for other in row["beats"]}
    assert chosen and chosen == {(row["draw"], other, row["k"]) for row in kept for other in row["beaten_by"]}
    assert "kept, rejected for k 0, trained on in iteration 2" in cli("samples", "demo", "--split", "fixed").out

    run.export("start", iteration=0)
    card = Path("start/README.md").read_text()
    assert ", unchanged**" in card and "base_model" not in card and str(Path.cwd().parent) not in card


def test_examples_that_the_trainer_leaves_out_are_not_shown_as_trained_on(recipe):
    write_rows("train.jsonl", [{"prompt": f"Pick {text}", "answer": "2"} for text in ("100", "1" * 230)])
    write_rows("fixed.jsonl", [{"prompt": f"Pick {n}", "response": "2" * n} for n in (1, 300)])
    select = "select={method: conditional, keep_cut_off: true, accumulate: true, fixed: [fixed.jsonl]}"
    run = run_recipe(recipe, overrides=[select, "data.prompts_per_iteration=2", "evaluate.gate=off"])

    for split, fits, too_long in [("train", "train:0", "train:1"), ("fixed", "fixed:0", "fixed:1")]:
        rows = run.samples(split=split).read_all().to_pylist()
        found = {(row["prompt_id"], row["reason"], row["trained_in"]) for row in rows if row["response"]}
        assert found == {(fits, None, 1), (fits, None, 2), (too_long, "too_long", None)}
    tally = DropCounts(State().apply(Journal(open_store("runs") / "demo").entries)).tally()
    assert (tally.trained, tally.dropped) == (8, {"too_long": 4, "prompt_too_long": 4})
    assert run.source_rows(2)["prompt_id"].to_pylist() == ["train:0", "fixed:0"]
    counts = [step["examples"] + step["fixed"] for step in reversed(run.lineage(2)["training"])]
    assert counts == [each["stages"]["train"]["rows"] for each in run.status()["iterations"]] == [5, 9]
