import json
from pathlib import Path

import pytest

from ratchet import RatchetError, open_run
from ratchet.history.state import State
from ratchet.report.drop_counts import DropCounts
from ratchet.store.entries import Batched, Group
from ratchet.store.tables import TABLE_SPECS
from tests.report.stored import PROMPTS, store_run


def mixed(iteration, number, k):
    if number == 0:
        return {"unscored": "crash: \x1b[2Jboom"}
    if number == 1:
        return {"reward": 1.0, "rewards": {"math": 1.0, "judge": 0.0}, "reasoning": {"judge": ["<b>Fine\x07"]}}
    return {"reward": k / 4, "source": "other" if number == 2 else "sums"}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    store_run(sampled=mixed, entropy=(1, 1, None), prompt="[red]\x1b]0;x\x07\u202e\niteration 9", store=folder)
    return folder


@pytest.fixture
def found(cli, store):
    def run(*filters):
        return [
            json.loads(line) for line in cli("samples", "demo", "--store", store, "--json", *filters).out.splitlines()
        ]

    return run


def test_every_answer_has_one_outcome_and_filters_combine(found):
    assert len(found()) == 3 * PROMPTS * 4
    assert {row["outcome"] for row in found("--iteration", 3)} == {"pending"}
    assert len(found("--kept")) == 2 * (PROMPTS - 2) * 4
    dropped = {(row["draw"], row["reason"], row["trained_in"]) for row in found("--dropped")}
    assert dropped == {(0, "unscored", None), (1, "tied", None)}
    assert {row["prompt_id"] for row in found("--reason", "tied")} == {"sums:1", f"sums:{PROMPTS + 1}"}
    assert len(found("--source", "sums", "--iteration", 1)) == (PROMPTS - 1) * 4
    rows = found("--prompt-id", "sums:5", "--min-reward", 0.25, "--max-reward", 0.5)
    assert [(row["reward"], row["advantage"] > 0, row["trained_in"]) for row in rows] == [
        (0.25, False, 1),
        (0.5, True, 1),
    ]
    assert rows[0]["row"] == {}


def test_an_unscored_answer_is_not_one_with_a_low_reward(found):
    assert {row["reward"] for row in found("--max-reward", 0)} == {0}


def test_held_out_answers_are_shown_by_checkpoint(found):
    rows = found("--split", "eval", "--iteration", 0, "--min-reward", 1)
    assert [(row["response"], row["outcome"]) for row in rows] == [("Answer 0.0.0", None), ("Answer 0.1.0", None)]


def test_groups_that_a_cut_off_iteration_gave_up_are_not_taken_for_old_ones():
    journal = store_run(overrides=["select.refill={groups: 4}"], entropy=(1,))
    state = State().apply(journal.entries)
    [shard] = state.shards(1, "examples")
    shard.groups = [Group(iteration=1, draw=number, rows=4, weights_from=0) for number in shard.draws]
    state.apply([Batched(iteration=1, groups=[], waiting=[], dropped={"mostly_cut_off": shard.rows})])
    assert DropCounts(state).tally().dropped == {"mostly_cut_off": shard.rows}


def test_the_terminal_gets_a_screenful_with_control_characters_spelt_out(cli, store):
    shown = cli("samples", "demo", "--store", store)
    assert sum(line.startswith("iteration") for line in shown.out.splitlines()) == 20 and "--limit 0" in shown.err
    assert r"[red]\x1b]0;x\x07\u202e" in shown.out and r"unscored (crash: \x1b[2Jboom)" in shown.out
    assert "reward 1 (math 1, judge 0)" in shown.out and r"judge: <b>Fine\x07" in shown.out
    assert "kept, advantage -1.162, trained on in iteration 1" in shown.out
    for out in (shown.out, cli("samples", "demo", "--store", store, "--json").out):
        assert out.replace("\n", "").isprintable()
    nothing = cli("samples", "demo", "--store", store, "--reason", "cut_off")
    assert (nothing.out, nothing.err) == ("", "No response matches.\n")


def test_shards_are_read_only_as_they_are_needed_and_checked(cli):
    store_run(entropy=(1, 1))
    next(Path("runs/demo/iterations/0002/score").rglob("*.parquet")).write_bytes(b"damaged")
    assert cli("samples", "demo", "--json", "--limit", 50).out.count("\n") == 50
    assert "is damaged" in cli("samples", "demo", "--json", code=1).err
    with pytest.raises(RatchetError, match="is damaged"):
        open_run("demo").samples().read_all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--split evl", "Did you mean 'eval'?"),
        ("--split test", "the recipe has no evaluate.test"),
        ("--source sum", "Did you mean 'sums'?"),
        ("--reason cutoff", "Did you mean 'cut_off'?"),
        ("--iteration 0", "Add --split eval"),
        ("--iteration 4", "Choose from 1 to 3"),
        ("--iteration 3 --split eval", "These have: 0, 1, 2"),
        ("--min-reward 1 --max-reward 0", "No reward lies from 1 to 0"),
        ("--min-reward nan", "No reward lies"),
        ("--kept --dropped", "Give one of"),
        ("--kept --reason tied", "not both"),
        ("--kept --split eval", "neither kept nor dropped"),
    ],
)
def test_a_filter_that_cannot_match_is_refused(cli, store, arguments, message):
    assert message in cli("samples", "demo", "--store", store, *arguments.split(), code=2).err


def test_tables_without_the_columns_of_judges_and_pairs_are_read(cli, monkeypatch):
    with monkeypatch.context() as patch:
        for name in ("reasoning", "advantage", "beats"):
            patch.delitem(TABLE_SPECS["examples"].columns, name)
        store_run()
    rows = open_run("demo").samples(kept=True).read_all().to_pylist()
    assert rows and {(row["advantage"], len(row["beats"])) for row in rows} == {(None, 0)}
    assert "kept" in cli("samples", "demo", "--kept").out
