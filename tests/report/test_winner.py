"""Among several runs, one wins only if the gate's test shows it better than all the others."""

from pathlib import Path

import pytest

from ratchet import open_run
from ratchet.report.run import rank_runs
from tests.report.stored import store_run
from tests.support.data import flip_a_bit

PROMPTS = 40


def right_on(name, count, checkpoints=1, **more):
    """A run whose start answers nothing, and whose checkpoints answer the first so many prompts."""

    def held_out(iteration, number):
        return {"reward": float(iteration > 0 and number < count)}

    return store_run(name, held_out=held_out, entropy=[1.0] * checkpoints, size=PROMPTS, **more)


def ranked(*names):
    return rank_runs({name: open_run(name) for name in names})


def test_a_leader_wins_only_if_it_is_proven_better_than_every_other():
    for name, count in {"low": 4, "high": 30, "near": 27, "twin": 30}.items():
        right_on(name, count)
    clear = ranked("low", "high")
    assert (clear.winner, clear.entrants[1].behind) == ("high", pytest.approx(26 / PROMPTS))
    assert clear.verdict.startswith("Winner: high.")
    close = ranked("low", "near", "high")
    assert close.winner is None
    assert [(each.label, each.proven) for each in close.entrants] == [("high", None), ("near", False), ("low", True)]
    assert "high leads, but is not proven better than near. If the lead holds, about" in close.verdict
    assert close.verdict.endswith("low is proven worse.")
    assert ranked("high", "twin").verdict == "No winner: high and twin tie."


def test_the_more_checkpoints_could_have_led_by_luck_the_more_a_win_takes():
    right_on("leader", 19)
    right_on("second", 10)
    right_on("far", 1, checkpoints=8, sampled=lambda _, __, k: {"reward": k % 2})
    assert ranked("leader", "second").winner == "leader"
    crowded = ranked("leader", "second", "far")
    assert (crowded.winner, crowded.checkpoints) == (None, 10)


def test_runs_that_were_evaluated_differently_have_no_winner_however_far_apart():
    right_on("low", 1)
    right_on("high", 40, overrides=["generate.max_new_tokens=64"])
    found = ranked("low", "high")
    assert (found.winner, found.method) == (None, "")
    assert found.verdict.endswith("They differ in evaluate.max_new_tokens.")


def test_prompts_are_paired_by_what_they_ask_and_not_by_their_place():
    def held_out(place, count):
        return lambda at, n: {"prompt": f"Pick {place(n)}", "reward": float(at > 0 and place(n) < count)}

    store_run("ahead", held_out=held_out(int, 20), entropy=[1.0], size=PROMPTS)
    store_run("reversed", held_out=held_out(lambda n: PROMPTS - 1 - n, 11), entropy=[1.0], size=PROMPTS)
    assert ranked("ahead", "reversed").winner == "ahead"  # paired by place, it would lose on 11 prompts


def test_a_run_without_sound_figures_is_left_out_and_named():
    right_on("low", 1)
    right_on("high", 30)
    damaged = right_on("damaged", 40)
    store_run("begun", held_out=None, entropy=[], ending=None)
    [shard] = [each for each in damaged.entries if getattr(each, "table", "") == "eval_scores" and each.iteration]
    flip_a_bit(Path("runs/damaged", shard.file.key))
    found = ranked("low", "high", "damaged", "begun")
    assert (found.winner, list(found.left_out)) == ("high", ["damaged", "begun"])
    assert "fewer than two" in ranked("high", "begun").verdict
