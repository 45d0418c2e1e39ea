from hypothesis import given
from hypothesis import strategies as st

from ratchet.recipe.select import Select
from ratchet.select.stage import nothing_kept, select, too_many_cut_off
from tests.support.data import sample


def test_each_drop_has_its_reason():
    answers = [("a", 0.6), ("b", None), ("c", 0.9), ("c ", 0.9), ("d", 0.1), ("e", 0.6)]
    group = [sample(text, k=k, reward=reward) for k, (text, reward) in enumerate(answers)]
    outcome = select([*group, sample("f", k=6, reward=1, finish_reason="length")], Select(top_k=2, min_reward=0.5))
    assert [each.k for each in outcome.kept] == [0, 2]
    reasons = {1: "unscored", 3: "duplicate", 4: "below_min_reward", 5: "not_top_k", 6: "cut_off"}
    assert {drop.k: drop.reason for drop in outcome.dropped} == reasons


def test_an_unscored_answer_does_not_beat_negative_rewards():
    [kept] = select([sample("a", reward=None), sample("b", reward=-3), sample("c", reward=-2)], Select()).kept
    assert kept.response == "c"


def test_two_draws_of_one_prompt_are_two_groups():
    assert len(select([sample(reward=1, draw=0), sample(reward=1, draw=1)], Select()).kept) == 2


def test_cut_off_answers_and_duplicates_can_be_kept():
    group = [sample(reward=1, finish_reason="length", k=k) for k in range(2)]
    assert select(group, Select(top_k=2, keep_cut_off=True, keep_duplicates=True)).kept == group


@given(st.lists(st.tuples(st.sampled_from("abc"), st.none() | st.integers(-2, 2), st.booleans())), st.integers(1, 3))
def test_every_answer_is_kept_or_dropped_once(answers, top_k):
    group = [
        sample(text, k=k, reward=reward, finish_reason="stop" if finished else "length")
        for k, (text, reward, finished) in enumerate(answers)
    ]
    outcome = select(group, Select(top_k=top_k, min_reward=0))
    assert sorted(each.k for each in [*outcome.kept, *outcome.dropped]) == list(range(len(group)))
    assert len(outcome.kept) == min(top_k, len({s.response for s in group if s.finished and s.reward in (0, 1, 2)}))


def test_a_useless_selection_names_the_setting_to_change():
    assert "generate.max_new_tokens" in too_many_cut_off(100, 98, Select())
    assert too_many_cut_off(150, 98, Select()) is too_many_cut_off(100, 98, Select(keep_cut_off=True)) is None
    assert "select.min_reward" in nothing_kept({"below_min_reward": 9, "cut_off": 1})
