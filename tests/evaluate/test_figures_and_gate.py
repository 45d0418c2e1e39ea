from math import comb
from statistics import fmean

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ratchet.evaluate.intervals import normal_interval, within_noise
from ratchet.evaluate.metrics import evaluate
from ratchet.recipe.evaluate import Evaluate
from tests.support.data import sample
from tests.support.gate import judge


def rewards(values, **fields):
    return [sample(number=number, reward=value, **fields) for number, value in enumerate(values)]


def test_an_unscored_answer_is_left_out_of_the_mean():
    figures = evaluate(rewards([0.9, None, 0.4]), Evaluate())
    assert (figures.reward, figures.unscored) == (pytest.approx(0.65), 1)


def test_intervals_are_wilsons_for_right_or_wrong_and_normal_otherwise():
    assert evaluate(rewards([1] * 8 + [0] * 2), Evaluate()).interval == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert evaluate(rewards([0] * 10), Evaluate()).interval == pytest.approx((0, 0.2775), abs=1e-4)
    assert evaluate(rewards([1, 2, 3]), Evaluate()).interval == pytest.approx((0.8684, 3.1316), abs=1e-4)


def test_figures_by_source():
    samples = [
        sample(number=0, source="a", reward=1, token_ids=[5, 1]),
        sample(number=1, source="b", reward=0, token_ids=[5] * 6, finish_reason="length"),
    ]
    figures = evaluate(samples, Evaluate())
    summary = [(each.reward, each.finished, each.length) for each in (figures, *figures.sources.values())]
    assert summary == [(0.5, 0.5, 4), (1, 1, 2), (0, 0, 6)]


def test_pass_at_k_and_majority_vote():
    answers = ["7789", "7888", "7788"]
    samples = [
        sample(f"Text {k}", number, k=k, final_answer=given, reward=float(given == "7"))
        for number, group in enumerate(answers)
        for k, given in enumerate(group)
    ]
    figures = evaluate(samples, Evaluate(pass_at=[1, 2, 4], majority=True))
    assert figures.pass_at == pytest.approx({"1": 5 / 12, "2": (5 / 6 + 1 / 2 + 5 / 6) / 3, "4": 1})
    assert figures.majority == pytest.approx((1 + 0 + 0.5) / 3)


BEST = [1] * 20 + [0] * 20


@pytest.mark.parametrize(
    ("candidate", "is_best", "accepted_by"),
    [
        ([1] * 21 + [0] * 19, True, {"improve", "not_worse", "off"}),
        (BEST[::-1], False, {"not_worse", "off"}),
        ([1] * 19 + [0] * 21, False, {"not_worse", "off"}),
        ([1] * 14 + [0] * 26, False, {"off"}),
    ],
    ids=["better", "equal", "worse within noise", "worse only when paired"],
)
def test_the_gates(candidate, is_best, accepted_by):
    for gate in ("improve", "not_worse", "off"):
        verdict = judge(rewards(candidate), rewards(BEST), 0, Evaluate(gate=gate))
        assert (verdict.best, verdict.accepted) == (is_best, gate in accepted_by)


@pytest.mark.parametrize(
    ("candidate", "best", "accepted"),
    [
        ([1] * 20 + [0] * 19 + [None], BEST, True),
        ([1] * 20 + [None] * 20, BEST, False),
        ([None] * 10, [1] * 10, False),
        ([None] * 9 + [0.6], [0.5] * 10, False),
    ],
)
def test_a_candidate_cannot_win_by_leaving_answers_unscored(candidate, best, accepted):
    verdict = judge(rewards(candidate), rewards(best), 0, Evaluate())
    assert (verdict.best, verdict.accepted) == (False, accepted)


@given(st.lists(st.tuples(*[st.none() | st.integers(-9, 9)] * 2), min_size=1, max_size=6))
@example([(-9, None), (-9, None), (6, 5), (6, 5)])
def test_a_new_best_always_has_a_higher_mean_than_the_old(pairs):
    candidate, best = (rewards([*values, 0]) for values in zip(*pairs, strict=True))
    if judge(candidate, best, 0, Evaluate()).best:
        assert evaluate(candidate, Evaluate()).reward > evaluate(best, Evaluate()).reward


def is_noise(gains):
    return within_noise(fmean(gains), normal_interval(gains), len(gains))


@pytest.mark.parametrize("ties", [0, 1, 60])
def test_right_or_wrong_gains_are_within_noise_if_the_exact_sign_test_says_so(ties):
    for moved in range(1, 26):
        for worse in range(moved // 2 + 1):
            chance = 2 * sum(comb(moved, each) for each in range(worse + 1)) / 2**moved
            if not 0.04 < chance < 0.05:
                assert is_noise([1] * (moved - worse) + [-1] * worse + [0] * ties) == (chance >= 0.05)


@given(st.lists(st.integers(-9, 9), min_size=1, max_size=12), st.sampled_from([1e-6, 1, -1e6]))
@example([1] * 5, 1)
@example([0] * 9, 1)
def test_a_gain_is_within_noise_on_any_scale_if_few_prompts_moved_or_its_interval_holds_zero(gains, scale):
    low, high = normal_interval(gains)
    if low <= 0 <= high or sum(map(bool, gains)) < 6:
        assert is_noise([gain * scale for gain in gains])
