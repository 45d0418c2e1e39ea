"""The selectors for conditional SFT, DPO and GRPO, and normalised rewards."""

from statistics import fmean, stdev

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratchet.recipe.select import Select
from ratchet.select.normalize import Normalizer
from ratchet.select.stage import select
from tests.support.data import sample

PAIRINGS = ["best_worst", "random", "all"]


def group(*rewards, texts="abcdefghij", **fields):
    return [sample(texts[k], k=k, reward=reward, **fields) for k, reward in enumerate(rewards)]


def pairs(samples, seed=0, **options):
    return [(each.k, k) for each in select(samples, Select(method="pairs", **options), seed).kept for k in each.beats]


def advantages(samples, **options):
    return [each.advantage for each in select(samples, Select(method="groups", **options)).kept]


def test_the_best_is_paired_with_the_worst_and_a_failed_score_is_neither():
    assert pairs(group(0.9, None, 0.4)) == [(0, 2)]
    assert pairs(group(-2.5, -0.1, -7, -0.1, -7)) == [(1, 2)]


def test_every_right_answer_meets_every_wrong_one_and_is_kept_once():
    samples = group(1, 0, 1, 0, 0)
    assert pairs(samples, pairing="all") == [(0, 1), (0, 3), (0, 4), (2, 1), (2, 3), (2, 4)]
    assert len(select(samples, Select(method="pairs", pairing="all")).kept) == 5


def test_right_is_above_the_mean_or_at_least_the_minimum():
    assert pairs(group(0.9, 0.7, 0.1), pairing="all") == [(0, 2), (1, 2)]
    assert pairs(group(0.9, 0.7, 0.1), pairing="all", min_reward=0.8) == [(0, 1), (0, 2)]
    assert pairs(group(0.7, 0.1), min_reward=0.8) == []


def test_a_random_pair_follows_the_seed_and_can_be_any():
    found = [pairs(group(1, 0, 1, 0), seed, pairing="random") for seed in range(30)]
    assert {pair for [pair] in found} == {(0, 1), (0, 3), (2, 1), (2, 3)}
    assert found == [pairs(group(1, 0, 1, 0), seed, pairing="random") for seed in range(30)]


@pytest.mark.parametrize("pairing", PAIRINGS)
def test_ties_equal_texts_and_small_margins_give_no_pair(pairing):
    for samples in (group(1), group(0.1, 0.1, 0.1), group(0.1 + 0.2, 0.3), group(1, 0, texts=["a", "a "])):
        assert pairs(samples, pairing=pairing) == []
    assert pairs(group(0.3, 0.1), pairing=pairing, min_margin=0.2) == [(0, 1)]
    assert pairs(group(0.3, 0.1), pairing=pairing, min_margin=0.21) == []


def test_a_cut_off_answer_can_be_rejected_but_not_chosen():
    cut_off = [sample(f"z{k}", k=k, reward=reward, finish_reason="length") for k, reward in [(2, 5), (3, -5)]]
    assert pairs([*group(1, 0), *cut_off]) == [(0, 3)]
    assert pairs([*group(1, 0), *cut_off], keep_cut_off=True) == [(2, 3)]


def test_advantages_are_distances_from_the_mean_of_the_scored_answers():
    assert advantages(group(1, None, 0, 0, 0), scale_advantages=False) == [0.75, -0.25, -0.25, -0.25]
    assert advantages(group(1, 0, 0, 0)) == pytest.approx([each / 0.5001 for each in (0.75, -0.25, -0.25, -0.25)])


@pytest.mark.parametrize("rewards", [[1], [0, 0], [0.1] * 3, [1, None]])
def test_a_group_of_one_or_of_equal_rewards_is_dropped_and_gives_no_nan(rewards):
    outcome = select(group(*rewards), Select(method="groups"))
    assert not outcome.kept and outcome.drop_counts["tied"] == len(rewards) - rewards.count(None)


def test_the_reward_goes_into_the_last_user_turn_whose_text_stays_text():
    turns = [{"role": role, "content": "{reward} {0}"} for role in ("system", "user", "assistant", "user")]
    settings = Select(method="conditional", reward_template="[{reward}] {prompt}")
    [kept] = select(group(-0.001, prompt=turns, prompt_token_ids=[1], token_ids=[2]), settings).kept
    assert kept.prompt == [*turns[:3], {"role": "user", "content": "[0.00] {reward} {0}"}]
    assert (kept.prompt_token_ids, kept.token_ids) == (None, [2])


def test_normalized_rewards_have_mean_0_and_deviation_1_and_failures_stay_failures():
    samples = group(1e9 + 1, None, 1e9 + 2, 1e9 + 6)
    first, failed, *rest = (each.reward for each in map(Normalizer(samples), samples))
    assert (failed, fmean([first, *rest]), stdev([first, *rest])) == (None, pytest.approx(0), pytest.approx(1))
    for equal in (group(0.1, 0.1, 0.1), group(0.1 + 0.2, 0.3), group(3)):
        assert {each.reward for each in map(Normalizer(equal), equal)} == {0}


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.none() | st.integers(-2, 2), st.booleans()), max_size=8),
    st.sampled_from([{"method": "conditional"}, {"method": "groups"}, *({"pairing": each} for each in PAIRINGS)]),
)
def test_every_answer_is_kept_or_dropped_once_and_chosen_never_equals_rejected(answers, options):
    samples = [
        sample(text, k=k, reward=reward, finish_reason="stop" if finished else "length")
        for k, (text, reward, finished) in enumerate(answers)
    ]
    outcome = select(samples, Select(**{"method": "pairs"} | options))
    assert sorted(each.k for each in [*outcome.kept, *outcome.dropped]) == list(range(len(samples)))
    kept = {each.k: each for each in outcome.kept}
    for chosen, rejected in ((each, kept[k]) for each in outcome.kept for k in each.beats):
        assert chosen.response != rejected.response and chosen.reward > rejected.reward and chosen.finished
    assert sum(each.advantage or 0 for each in outcome.kept) == pytest.approx(0)
