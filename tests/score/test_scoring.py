from concurrent.futures import ThreadPoolExecutor

import pytest
from prefect import flow, task

from ratchet import InputError
from ratchet.score.regex import PatternMatcher
from tests.support.data import sample
from tests.support.rewards import python, scored


@pytest.mark.slow
def test_math_gives_the_same_verdicts_in_a_thread_and_in_a_prefect_task(prefect):
    def verdicts():
        samples = [sample(rf"\boxed{{{given}}}", answer=r"\frac{x}{2}") for given in ("0.5x", "x/3")]
        return [each.reward for each in scored(samples, {"kind": "math"})]

    with ThreadPoolExecutor() as threads:
        assert threads.submit(verdicts).result() == [1, 0]
    assert flow(lambda: task(verdicts).submit().result(), name="verdicts")() == [1, 0]


@pytest.mark.slow
def test_a_verifier_that_hangs_is_killed_and_the_next_row_is_scored():
    samples = [sample(rf"\boxed{{{given}}}", answer="2") for given in ("2", "(x+y+1)^{999}", "4/2")]
    results = scored(samples, {"kind": "math", "timeout": 4})
    assert [each.reward for each in results] == [1, None, 1]
    assert results[1].unscored.startswith("timeout")


def test_every_kind_of_failure_is_unscored_and_never_a_number():
    reward = python("import os\ndef reward(response):\n    return eval(response)")
    responses = ["0.9", "None", "float('nan')", "1/0", "'high'", "os._exit(3)", "0", "True"]
    results = scored([sample(response) for response in responses], reward)
    assert [each.reward for each in results] == [0.9, None, None, None, None, None, 0, 1]
    reasons = [each.unscored.partition(":")[0] for each in results if each.unscored]
    assert reasons == ["declined", "not_finite", "error", "not_a_number", "crash"]
    assert "ZeroDivisionError: division by zero (reward.py, line 3)" in results[3].unscored


def test_rewards_are_summed_by_weight_where_they_apply(inline):
    digits = {"kind": "regex", "pattern": r"\d", "weight": 0.25, "name": "digits", "sources": ["a", "b"]}
    reward = python("def reward(response): return None if response == '9' else 3", weight=-2, sources=["a"])
    samples = [sample("1", source="a"), sample("1", source="b"), sample("9", source="a"), sample("1", source="c")]
    assert [(each.reward, each.rewards, each.unscored) for each in scored(samples, digits, reward)] == [
        (-5.75, {"digits": 1, "python": 3}, None),
        (0.25, {"digits": 1}, None),
        (None, {"digits": 1, "python": None}, "declined"),
        (None, {}, "no_reward_applies"),
    ]


def test_regex_can_compare_its_last_match_with_the_reference(inline):
    responses = [("<a>B</a> no, <a>C</a>", "stop"), ("<a>C</a> no, <a>B</a>", "stop"), ("<a>C</a>", "length")]
    samples = [sample(text, answer="C", finish_reason=reason) for text, reason in responses]
    rule = {"kind": "regex", "pattern": "<a>(.*?)</a>"}
    assert [each.reward for each in scored(samples, rule | {"equals_answer": True})] == [1, 0, 0]
    assert [each.reward for each in scored(samples, rule)] == [1, 1, 0]


def test_a_function_is_passed_what_it_declares(inline):
    turns = [{"role": role, "content": text} for role, text in [("user", "A"), ("assistant", "B"), ("user", "C")]]
    reward = python(
        "async def reward(row, *, prompt, messages, answer, unused=1):\n"
        "    return (prompt, len(messages), answer, row) == ('C', 3, '0', {'level': 2})"
    )
    assert scored([sample(prompt=turns, answer="0", row={"level": 2})], reward)[0].reward == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def rewards(response): ...", "Did you mean 'rewards'"),
        ("def reward(completion): ...", "asks for 'completion'"),
        ("\nimport no_such_module", r"ModuleNotFoundError.*line 2"),
    ],
)
def test_a_function_that_cannot_work_is_refused(source, message):
    with pytest.raises(InputError, match=message):
        scored([sample()], python(source))


@pytest.mark.usefixtures("inline")
def test_equal_answers_to_a_prompt_are_scored_once_unless_the_reward_may_vary(monkeypatch):
    seen, score_one = [], PatternMatcher.score_one
    monkeypatch.setattr(PatternMatcher, "score_one", lambda self, each: seen.append(each.k) or score_one(self, each))
    differences = [{}, {}, {"response": "2"}, {"answer": "2"}, {"finish_reason": "length"}, {"prompt": "Other"}, {}]
    differences.append({"transcript": [{"role": "assistant", "content": "1"}]})  # a reward model reads it
    samples = [sample(**{"response": "1", "answer": "1", "k": k} | each) for k, each in enumerate(differences)]
    counter = python("from itertools import count\ncalls = count()\ndef reward():\n    return next(calls)")
    results = scored(samples, {"kind": "regex", "pattern": r"\d", "equals_answer": True}, counter)
    assert [list(each.rewards.values()) for each in results] == [
        [right, k] for k, right in enumerate([1, 1, 0, 0, 0, 1, 1, 1])
    ]
    assert seen == [0, 2, 3, 4, 5, 7]
