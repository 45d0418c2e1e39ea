from pathlib import Path

import pytest

from ratchet import InputError
from ratchet.recipe.rewards import RegexReward, check_cascades
from tests.support.data import sample, settings
from tests.support.endpoint import endpoint
from tests.support.rewards import scored

pytestmark = pytest.mark.usefixtures("inline")

RULE = {"kind": "regex", "name": "rule", "pattern": "right"}
LENGTH = {"kind": "length", "start": 10, "limit": 20}


def column(name, **options):
    """A reward that gives what a row holds under its name."""
    Path(f"{name}.py").write_text(f"def reward(row): return row['{name}']")
    return {"kind": "python", "name": name, "function": f"{name}.py:reward", **options}


def test_what_does_not_pass_is_never_sent_and_is_no_failure():
    with endpoint(lambda call: "<score>4</score>") as (judge, calls):
        judge |= {"only_if": "rule", "scale": [1, 5], "template": "{response}"}
        results = scored([sample("wrong"), sample("right")], RULE, judge)
    assert [call.text for call in calls] == ["right"]
    assert [(each.reward, each.rewards, each.unscored) for each in results] == [
        (1, {"rule": 0}, None),
        (5, {"rule": 1, "judge": 4}, None),
    ]


@pytest.mark.parametrize(("weight", "expected"), [(1, [-10, -2, -9, 31]), (-0.5, [-10, 2.5, 26, -9])])
def test_an_answer_that_passed_outranks_one_that_did_not_whatever_its_score(weight, expected):
    samples = [sample("wrong"), *(sample("right", row={"rm": value}) for value in (-3, -50, 30))]
    results = scored(samples, RULE, column("rm", only_if="rule", floor=-10, weight=weight))
    assert [each.reward for each in results] == expected
    assert results[2].rewards["rm"] == -50


def test_a_chain_stops_at_the_first_reward_that_is_not_passed():
    second = column("second", only_if="first", at_least=0.5, floor=-1)
    rewards = column("first", weight=0, sources=["s"]), second, RULE | {"only_if": "second", "at_least": -5}
    rows = [{"first": 0.5, "second": 2}, {"first": 0.4}, {"first": None}]
    samples = [*(sample("right", row=row) for row in rows), sample("right", source="other", row={"second": 3})]
    assert [(each.reward, each.rewards, each.unscored) for each in scored(samples, *rewards)] == [
        (3, {"first": 0.5, "second": 2, "rule": 1}, None),
        (-1, {"first": 0.4}, None),
        (None, {"first": None}, "declined"),
        (4, {"second": 3, "rule": 1}, None),
    ]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ({"kind": "model", "model": "org/rm", "only_if": "rule"}, "Set floor"),
        ({"kind": "math", "floor": 0}, "set only_if"),
        (LENGTH | {"start": 20}, "start should be below limit"),
    ],
)
def test_settings_that_cannot_work_are_refused(reward, message):
    with pytest.raises(InputError, match=message):
        settings(score={"rewards": [RULE, reward]})


@pytest.mark.parametrize(("name", "advice"), [("frist", "Choose from: first$"), ("last", "List that one first")])
def test_a_condition_names_an_earlier_reward(name, advice):
    conditions = {"first": None, "second": name, "last": "first"}
    with pytest.raises(ValueError, match=advice):
        check_cascades([RegexReward(**RULE | {"name": own, "only_if": other}) for own, other in conditions.items()])


def test_the_length_penalty_falls_from_its_start_to_its_limit():
    samples = [sample(token_ids=[5] * count, row={"num_tokens": 99}) for count in (1, 10, 14, 20, 50)]
    assert [each.reward for each in scored(samples, LENGTH | {"weight": 0.5})] == [0, 0, -0.2, -0.5, -0.5]


def test_in_a_cascade_a_short_wrong_answer_gains_nothing_over_a_long_right_one():
    samples = [sample("wrong", token_ids=[5]), sample("right", token_ids=[5] * 18)]
    results = scored(samples, RULE, LENGTH | {"weight": 2, "only_if": "rule"})
    assert [each.reward for each in results] == pytest.approx([-2, -0.6])


def test_a_row_without_token_ids_needs_a_count():
    counted = [sample(row={"num_tokens": count}) for count in (15, "15", 15.0)]
    assert [each.reward for each in scored(counted, LENGTH)] == [-0.5] * 3
    with pytest.raises(InputError, match=r"row 8 has neither token ids nor .* 'num_tokens'"):
        scored([sample(number=7)], LENGTH)
