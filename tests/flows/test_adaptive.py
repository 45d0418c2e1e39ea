"""Sampling in rounds, until each prompt has what the selector needs."""

from collections import Counter, defaultdict
from contextlib import suppress

import pytest

from ratchet import InputError, RatchetError, load_recipe, open_run, run_recipe
from tests.support.runs import stop_after_each_commit, weights

pytestmark = pytest.mark.usefixtures("bare")

ONCE = ["iterations=1", "generate.shard_size=8"]
GRPO = ["select={method: groups}", "train={loss: grpo, learning_rate: 3e-4, batch_size: 12}"]
DPO = ["select={method: pairs}", "train={loss: dpo, learning_rate: 3e-4, batch_size: 12}"]


def rewards_by_draw(run):
    groups = defaultdict(list)
    for row in run.samples(iteration=1).read_all().to_pylist():
        assert row["k"] == len(groups[row["draw"]])
        groups[row["draw"]].append(row["reward"])
    return groups


@pytest.mark.parametrize("method", [[], DPO, GRPO], ids=["best_of_n", "pairs", "groups"])
def test_a_prompt_gets_answers_until_the_selector_keeps_something(cli, recipe, method):
    run = run_recipe(recipe, overrides=[*ONCE, *method, "generate.n=8", "generate.adaptive={step: 1, max_answers: 6}"])
    groups, stages = rewards_by_draw(run), run.status()["iterations"][0]["stages"]
    enough = (lambda rewards: len(set(rewards)) == 2) if method else (lambda rewards: 1 in rewards)
    for rewards in groups.values():
        assert not enough(rewards[:-1]) and (enough(rewards) or len(rewards) == 6)
    assert len(groups) == 12 and len({len(each) for each in groups.values()}) > 2
    assert set(run.table("examples")["draw"].to_pylist()) == {draw for draw in groups if enough(groups[draw])}
    assert stages["generate"]["rows"] == stages["select"]["rows"] + sum(stages["select"]["dropped"].values())
    assert stages["score"]["groups"]["mixed"] == sum(len(set(each)) == 2 for each in groups.values()) / 12
    cli("verify", "demo")


def test_the_budget_goes_to_the_harder_prompts_and_their_answers_are_the_plain_ones(recipe):
    run = run_recipe(recipe, overrides=[*ONCE, *GRPO, "generate.n=3", "generate.adaptive=true"])
    sizes = [len(each) for each in rewards_by_draw(run).values()]
    assert (sum(sizes), min(sizes), max(sizes)) == (36, 2, 4)
    plain = run_recipe(recipe, name="plain", overrides=[*ONCE, *GRPO])
    mine, theirs = (
        {(row["draw"], row["k"], row["seed"], row["response"]) for row in each.table("samples").to_pylist()}
        for each in (run, plain)
    )
    assert mine < theirs


@pytest.mark.slow
def test_stopped_after_every_commit_it_samples_nothing_twice_and_ends_the_same(recipe, monkeypatch):
    small = ["data.prompts_per_iteration=5", "generate.shard_size=6", "select.refill={groups: 6}", "evaluate.test=[]"]
    overrides = [*ONCE, *GRPO, *small, "generate.adaptive={max_answers: 6}", "evaluate.sources.0.limit=2"]
    unbroken = run_recipe(recipe, name="unbroken", overrides=overrides)
    asked = stop_after_each_commit(monkeypatch)
    for _ in range(60):
        with suppress(RatchetError):
            run_recipe(recipe, overrides=overrides)
            break
    run = open_run("demo")
    assert (weights(run), run.table("scores")) == (weights(unbroken), unbroken.table("scores"))
    answers = Counter(run.table("samples")["draw"].to_pylist())
    assert {draw: 2 * times for (source, _, draw), times in asked.items() if source == "train"} == answers
    assert len(answers) > 5 and max(answers.values()) > 2


def test_a_rerun_scores_and_selects_from_all_rounds(cli, recipe):
    parent = run_recipe(recipe, overrides=[*ONCE, "generate.adaptive=true"])
    cli("rerun", "demo", "--from", "1:score", "--name", "again")
    assert open_run("again").table("examples") == parent.table("examples")
    assert max(parent.table("examples")["k"].to_pylist()) >= 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("score.normalize=true", "score.normalize needs them all"),
        ("select.min_reward=null", "set select.min_reward"),
        ("generate.n=1", "adaptive.step cannot be more than n"),
    ],
)
def test_settings_under_which_it_cannot_work_are_refused(recipe, override, message):
    with pytest.raises(InputError, match=message):
        load_recipe(recipe, ["generate.adaptive=true", override])
