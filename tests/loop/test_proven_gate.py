"""`gate: proven` and guards in the real loop. Each checkpoint's rewards are scripted, by the prompt's number."""

from dataclasses import replace
from pathlib import Path

import pytest

from ratchet import RatchetError, open_run, rerun, run_recipe
from ratchet.history.gate import Gate
from ratchet.recipe.evaluate import Evaluate
from ratchet.store.journal import Journal
from tests.support import stand_in
from tests.support.data import write_rows

TASK, CHAT = 900, 100
SOURCES = "evaluate.sources=[task.jsonl, chat.jsonl]"
GUARD = "evaluate.guards=[{source: chat, max_drop: 0.02}]"


def right(share, chat=0.5):
    """The first of each hundred prompts are right, in this share."""
    return lambda source, number: float(number % 100 < 100 * (chat if source == "chat" else share))


def shuffled(gain):
    """A fifth of the prompts change."""
    return lambda _, number: float(10 - 50 * gain <= number % 100 < 60 + 50 * gain)


@pytest.fixture
def run(stand_in_recipe, monkeypatch):
    for name, count in {"task": TASK, "chat": CHAT}.items():
        write_rows(f"{name}.jsonl", [{"prompt": f"{name} {number}", "answer": "2"} for number in range(count)])

    def run(*checkpoints, overrides=(), name="demo", gate="proven", start=None):
        def reward(each):
            script = [start or right(0.5), *checkpoints][each.weights_from]
            return 1.0 if each.source == "train" else script(each.source, int(each.question.split()[1]))

        def scored(each):
            return replace(each, reward=reward(each), unscored="declined" if reward(each) is None else None)

        monkeypatch.setattr(stand_in.Scorer, "score", lambda _, samples, __: list(map(scored, samples)))
        settings = [SOURCES, f"evaluate.gate='{gate}'", f"iterations={len(checkpoints)}", "generate.shard_size=48"]
        status = run_recipe(stand_in_recipe, name=name, overrides=[*settings, *overrides]).status()
        return status, [each["gate"] for each in status["iterations"]]

    return run


@pytest.mark.slow
def test_only_a_proven_gain_is_promoted_and_only_what_may_count_is_scored_in_full(run):
    status, (lead, worse, same, gain) = run(shuffled(0.02), right(0.3), right(0.5), shuffled(0.1))
    assert [lead[key] for key in ("best", "proven", "accepted", "leads", "prompts")] == [False, False, True, True, 1000]
    assert 1000 < lead["more_prompts"] < 10_000
    assert not worse["accepted"] and worse["partial"] and worse["prompts"] <= 128
    assert same["accepted"] and same["partial"] and not same["leads"]
    assert gain["best"] and gain["proven"] and (status["best"], status["head"]) == (4, 4)
    figures = [status["baseline"], *(each["eval"] for each in status["iterations"])]
    assert [each["partial"] for each in figures] == [False, False, True, True, False]
    assert [each["prompts"] for each in figures] == [1000, 1000, worse["prompts"], same["prompts"], 1000]
    assert len(set(open_run("demo").table("eval_scores", 2)["source"].to_pylist())) == 2  # not the first rows


@pytest.mark.slow
def test_a_slow_slide_is_caught_since_each_candidate_meets_best_and_not_the_one_before(run):
    _, verdicts = run(*(shuffled(-0.02 * step) for step in range(1, 5)))
    assert verdicts[0]["accepted"] and not verdicts[-1]["accepted"]


@pytest.mark.slow
def test_a_higher_mean_resets_patience_and_is_kept_although_it_is_not_proven(run):
    checkpoints = right(0.5), shuffled(0.02), shuffled(0.02), right(0.5), right(0.5)
    status, verdicts = run(*checkpoints, overrides=["evaluate.patience=2", "keep_checkpoints=0"])
    assert (status["state"], status["best"], [each["leads"] for each in verdicts]) == ("stopped", 0, [0, 1, 0, 0])
    assert [each["pruned"] for each in status["iterations"]] == [True, False, True, False]


@pytest.mark.parametrize("gate", ["proven", "not_worse", "improve", "off"])
@pytest.mark.slow
def test_a_guard_rejects_whatever_is_gained_elsewhere_and_measures_from_the_start(run, gate):
    status, (first, second) = run(right(0.7, chat=0.48), right(0.9, chat=0.46), overrides=[GUARD], gate=gate)
    assert first["best"] and first["proven"] and not (second["accepted"] or second["best"] or second["proven"])
    assert second["broken_guards"] == [{"source": "chat", "drop": pytest.approx(0.04), "max_drop": 0.02}]
    assert status["iterations"][1]["eval"]["sources"]["chat"]["prompts"] == CHAT and status["head"] == 1


@pytest.mark.slow
def test_prompts_that_no_model_has_a_score_on_do_not_water_a_guard_down(run):
    def half_declined(script):
        return lambda source, number: None if source == "chat" and number % 2 else script(source, number)

    start, candidate = half_declined(right(0.5)), half_declined(right(0.9, chat=0.46))
    _, [verdict] = run(candidate, start=start, overrides=[GUARD])
    assert verdict["broken_guards"] == [{"source": "chat", "drop": pytest.approx(0.04), "max_drop": 0.02}]


@pytest.mark.slow
def test_the_starting_model_is_held_to_max_unscored_as_a_whole_and_not_in_its_first_wave(run):
    first_wave = Gate(Evaluate(gate="proven"), [""] * (TASK + CHAT), seed=0).waves[0]

    def start(source, number):
        return None if source == "task" and number in first_wave else right(0.5)(source, number)

    status, _ = run(right(0.5), start=start, overrides=["seed=0"])
    assert status["baseline"]["unscored"] == sum(first_wave < TASK) > len(first_wave) / 2


@pytest.mark.slow
def test_a_few_unscored_responses_that_happen_to_come_first_reject_nobody(run):
    first_wave = Gate(Evaluate(gate="proven"), [""] * (TASK + CHAT), seed=0).waves[0]
    ours = [number for number in first_wave if number < TASK and number % 100 >= 50][:5]
    theirs = [number for number in range(TASK) if number not in first_wave][:5]

    def without(numbers):
        return lambda source, number: None if source == "task" and number in numbers else right(0.5)(source, number)

    _, [verdict] = run(without(ours), start=without(theirs), overrides=["seed=0"])
    assert verdict["accepted"] and not verdict["more_unscored"]


@pytest.mark.slow
def test_a_rerun_at_a_lower_risk_keeps_no_best_that_is_proven_only_at_the_higher(run):
    _, [verdict, _] = run(shuffled(0.04), right(0.3), overrides=["evaluate.risk=0.5"])
    strict = rerun("demo", "2:blend", name="strict", overrides=["evaluate.risk=0.001", "iterations=2"])
    assert verdict["best"] and strict.status()["iterations"][1]["gate"]["against"] == 0


@pytest.mark.slow
def test_a_released_gate_chooses_as_before_and_says_what_is_proven(run):
    _, verdicts = run(shuffled(0.02), shuffled(0.12), right(0.3), gate="not_worse")
    assert [(each["best"], each["proven"]) for each in verdicts] == [(True, False), (True, True), (False, False)]
    assert {each["prompts"] for each in verdicts} == {1000}
    branch = rerun("demo", "2:blend", name="strict", overrides=["evaluate.gate=proven", "iterations=2"]).status()
    assert branch["iterations"][1]["gate"]["against"] == 0  # the inherited best was never proven


@pytest.mark.slow
def test_many_small_gains_cannot_hide_a_few_large_losses_behind_the_clipping(run):
    def lopsided(source, number):
        return right(0.5)(source, number) + (-20 if number % 100 == 0 else 0.21)

    unbounded = ["score.rewards=[{kind: python, function: 'r.py:reward'}]"]
    Path("r.py").write_text("def reward(response): return 0")
    _, [verdict] = run(lopsided, overrides=unbounded)
    assert verdict["gain"] > 0 and verdict["clip"] == 1.5 and not verdict["proven"]
    assert verdict["more_prompts"] > 100_000  # for the interval of the unclipped gains to rise above zero


@pytest.mark.slow
def test_stopped_in_the_middle_of_a_wave_it_reaches_the_same_verdict_at_another_shard_size(run, monkeypatch):
    def stop_in_the_third_wave(journal, entry, writer, append=Journal.append):
        append(journal, entry, writer)
        if entry.kind == "shard" and (entry.iteration, entry.table, entry.start) == (1, "eval_samples", 128):
            raise RatchetError("Stopped.")

    _, unbroken = run(shuffled(-0.06), name="unbroken")
    with monkeypatch.context() as patch, pytest.raises(RatchetError, match="Stopped"):
        patch.setattr(Journal, "append", stop_in_the_third_wave)
        run(shuffled(-0.06))
    _, resumed = run(shuffled(-0.06), overrides=["generate.shard_size=500"])
    assert resumed == unbroken and 128 < resumed[0]["prompts"] < 1000
    draws = open_run("demo").table("eval_samples", 1)["draw"].to_pylist()
    assert len(draws) == len(set(draws)) == resumed[0]["prompts"]


def test_every_checkpoint_answers_with_the_same_seeds_but_in_a_run_of_an_earlier_release(recipe, bare, monkeypatch):
    def seeds(name):
        run = run_recipe(recipe, name=name, overrides=["iterations=1", "evaluate.n=2"])
        return [run.table("eval_samples", iteration)["seed"].to_pylist() for iteration in (0, 1)]

    start, first = seeds("new")
    assert start == first and len(set(start)) == len(start)
    append = Journal.append
    monkeypatch.setattr(Journal, "append", lambda own, entry, writer: append(own, _as_released(entry), writer))
    old_start, old_first = seeds("old")
    assert old_start == start and set(old_first).isdisjoint(start)


def _as_released(entry):
    if entry.kind == "opened":
        entry.same_seeds = False
    return entry
